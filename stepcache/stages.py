"""The block lists worth skipping, and what stands in for a block that is not called."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import TreeSpec, tree_flatten

from ..compile.blocks import find_blocks
from ..families import TRUNKS

Slot = tuple[Any, ...]  # an argument's position or name, then indices into it
Inputs = dict[Slot, torch.Tensor]
_SMALLEST_SHARE = 0.1


def find_stages(network: nn.Module) -> dict[str, dict[str, nn.Module]]:
    """Lists of blocks. Refiners and other small lists always run: many see only the prompt, and so no change."""
    lists: dict[str, dict[str, nn.Module]] = collections.defaultdict(dict)
    for name, block in find_blocks(network).items():
        lists[name.rpartition(".")[0]][name] = block
    sizes = {path: sum(p.numel() for b in blocks.values() for p in b.parameters()) for path, blocks in lists.items()}
    smallest = _SMALLEST_SHARE * max(sizes.values(), default=0)
    return {
        path: blocks
        for path, blocks in lists.items()
        if path.partition(".")[0] in TRUNKS or (sizes[path] >= smallest and "refiner" not in path)
    }


def tensors_in(args: Iterable[Any], kwargs: dict[str, Any]) -> Inputs:
    def walk(slot: Slot, value: Any) -> Iterator[tuple[Slot, torch.Tensor]]:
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
    def of(cls, result: Any, inputs: Inputs, before: Inputs | None = None) -> Outline | None:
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
