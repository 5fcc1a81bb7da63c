"""What stands in for a block that is not called."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch.utils._pytree import TreeSpec, tree_flatten

Slot = tuple[Hashable, ...]  # an argument's position or name, then indices into it
Inputs = dict[Slot, torch.Tensor]


def tensors_in(args: Iterable[object], kwargs: Mapping[str, object]) -> Inputs:
    def walk(slot: Slot, value: object) -> Iterator[tuple[Slot, torch.Tensor]]:
        if isinstance(value, torch.Tensor):
            yield slot, value
        elif isinstance(value, (tuple, list)):
            for index, item in enumerate(value):
                yield from walk((*slot, index), item)

    return dict(found for key, value in (*enumerate(args), *kwargs.items()) for found in walk((key,), value))


@dataclass(frozen=True)
class Outline:
    """A block's result, as the input that each output carries on. An output of None has no slot."""

    structure: TreeSpec
    slots: tuple[Slot | None, ...]

    @classmethod
    def of(cls, result: object, inputs: Inputs, before: Inputs | None = None) -> Outline | None:
        """Given the inputs' values `before` the call, it tells inputs of one shape apart: Qwen-Image swaps its two."""
        leaves, structure = tree_flatten(result)
        slots: list[Slot | None] = []
        for leaf in leaves:
            if leaf is None:
                slots.append(None)
                continue
            if not isinstance(leaf, torch.Tensor):
                return None
            fits = [slot for slot, value in inputs.items() if value is leaf]
            if not fits and leaf.is_floating_point():
                fits = [slot for slot, x in inputs.items() if x.shape == leaf.shape and x.is_floating_point()]
            if not fits:
                return None
            if len(fits) > 1 and before is not None and leaf.is_floating_point():
                distances = torch.stack([(leaf - before[slot]).abs().mean(dtype=torch.float32) for slot in fits])
                fits = [fits[int(distances.argmin())]]
            slots.append(next((slot for slot in fits if slot not in slots), fits[0]))
        return cls(structure, tuple(slots))

    def carried(self, inputs: Inputs) -> list[torch.Tensor | None]:
        return [None if slot is None else inputs[slot] for slot in self.slots]
