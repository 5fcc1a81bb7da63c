"""One call of the network, seen from its blocks.

A stage's residual is its last block's output less an anchor: its first block's input or, where that block is the probe
and always runs, its output. On a skipped step the blocks hand their inputs on, and the last answers with the new anchor
plus the residual. That drops what was added between the blocks on this step, as the residual holds it already.
"""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeGuard, TypeVar

import torch
from torch import nn
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from ..compile.arguments import by_name
from ..compile.swap import wrapped
from ..families import block_record
from ..families.record import Arguments
from .memory import Memory, Place
from .stages import Inputs, Outline, tensors_in

Indicator = Callable[[nn.Module, tuple[object, ...], Arguments], torch.Tensor]  # of the first block and its arguments
T = TypeVar("T")


class Diverged(Exception):
    """This call's blocks or shapes are not those of the call that was stored."""


@dataclass
class BlockStack:
    stages: dict[str, dict[str, nn.Module]]
    streams: int = 1  # of the latent, such as video and audio
    outlines: dict[Hashable, Outline | None] = field(default_factory=dict)  # by block and way of calling it


@dataclass
class Pass:
    stack: BlockStack
    memories: Sequence[Memory]  # one for each equal part of the batch
    sigma: float
    indicator: Indicator | None  # None for the first block's residual
    decide: Callable[[Callable[[], list[torch.Tensor]]], list[bool]]  # from each stream, which parts are skipped

    def __post_init__(self) -> None:
        self.skips: list[bool] = []
        self.residuals: dict[Place, torch.Tensor] = {}
        self.served: set[Place] = set()
        self.ends: dict[str, str] = {}
        self._expected = next((memory.ends for memory in self.memories if memory.ends), {})
        self._starts: dict[str, str] = {}
        self._anchors: dict[str, list[Any]] = {}
        self._calls: collections.Counter[str] = collections.Counter()

    @property
    def skipping(self) -> bool:
        return bool(self.skips) and all(self.skips)

    @property
    def complete(self) -> bool:
        """Whether every stage ended on the block that was expected to end it."""
        return all(name == self._end_of(stage) for stage, name in self.ends.items())

    def run(self, proceed: Callable[[], torch.Tensor]) -> torch.Tensor:
        try:
            with self._watching():
                out = proceed()
        finally:
            self._anchors.clear()
        for memory, skip in zip(self.memories, self.skips, strict=False):
            if skip and (self.ends != memory.ends or self.served != memory.entries[-1].residuals.keys()):
                raise Diverged
        return out

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as wrappers:
            for stage, blocks in self.stack.stages.items():
                for name, block in blocks.items():
                    wrappers.enter_context(wrapped(block, functools.partial(self._block, stage, name)))
            yield

    def _end_of(self, stage: str) -> str:
        return self._expected.get(stage) or next(reversed(self.stack.stages[stage]))

    def _block(
        self, stage: str, name: str, forward: Callable[..., object], /, *args: object, **kwargs: object
    ) -> object:
        inputs, run = tensors_in(args, kwargs), functools.partial(forward, *args, **kwargs)
        self.ends[stage] = name
        self._calls[name] += 1
        if not self.skips and self.indicator is None:
            result = self._probe(stage, name, inputs, run, _packed(self.stack.stages[stage][name], args, kwargs))
        else:
            if not self.skips and (indicator := self.indicator) is not None:
                self.skips = self.decide(lambda: [indicator(self.stack.stages[stage][name], args, kwargs)])
            if self._starts.setdefault(stage, name) == name:
                result = self._open(stage, name, inputs, run)
            else:
                result = self._inner(name, inputs, run)
        return self._close(stage, name, result) if name == self._end_of(stage) else result

    def _probe(self, stage: str, name: str, inputs: Inputs, run: Callable[[], object], packed: list[slice]) -> object:
        self._starts[stage] = name
        result, carried = self._run_first(name, inputs, run)
        outputs = self._anchors[stage] = _copy(tree_flatten(result)[0])

        def residuals() -> list[torch.Tensor]:
            """Of the latent's streams, which blocks take before the text."""
            outline, order = self.stack.outlines.get((name, *inputs)), list(inputs)
            floats = [index for index, output in enumerate(outputs) if _is_float(output)]
            if outline is None:
                return [outputs[index] for index in floats[: self.stack.streams]]
            floats.sort(key=lambda index: order.index(outline.slots[index] or ()))
            found = [_residual(outputs[index], carried[index]) for index in floats[: self.stack.streams]]
            return [found[0][tokens] for tokens in packed] or found

        self.skips = self.decide(residuals)
        return result

    def _open(self, stage: str, name: str, inputs: Inputs, run: Callable[[], object]) -> object:
        if self.skipping and (outline := self.stack.outlines.get((name, *inputs))):
            self._anchors[stage] = outline.carried(inputs)
            return tree_unflatten(_copy(self._anchors[stage]), outline.structure)  # ControlNets add in place
        result, self._anchors[stage] = self._run_first(name, inputs, run)
        return result

    def _run_first(self, name: str, inputs: Inputs, run: Callable[[], object]) -> tuple[object, list[Any]]:
        """Also returns the input that each output carries on, as it was: blocks write into their inputs."""
        key, outlines = (name, *inputs), self.stack.outlines
        if key in outlines:
            outline = outlines[key]
            carried = _copy(outline.carried(inputs)) if outline else []
            return run(), carried
        before = _copy(inputs)
        result = run()
        outline = outlines[key] = Outline.of(result, inputs, before)
        return result, outline.carried(before) if outline else []

    def _inner(self, name: str, inputs: Inputs, run: Callable[[], object]) -> object:
        key, outlines = (name, *inputs), self.stack.outlines
        if self.skipping and (outline := outlines.get(key)):
            return tree_unflatten(outline.carried(inputs), outline.structure)
        result = run()
        if key not in outlines:
            outlines[key] = Outline.of(result, inputs)
        return result

    def _close(self, stage: str, name: str, result: object) -> object:
        outputs, structure = tree_flatten(result)
        anchors = dict(enumerate(self._anchors[stage]))
        for index, output in enumerate(outputs):
            if not _is_float(output):
                continue
            place, anchor = (name, self._calls[name], index), anchors.get(index)
            if not _is_float(anchor) or anchor.shape != output.shape:
                anchor = output.new_zeros(()).expand_as(output)
            if not self.skipping:
                self.residuals[place] = _residual(output, anchor)
            if any(self.skips):
                outputs[index] = self._estimate(place, anchor, output)
        return tree_unflatten(outputs, structure)

    def _estimate(self, place: Place, anchor: torch.Tensor, output: torch.Tensor) -> torch.Tensor:
        """A part that is skipped gets its estimate even if its batch ran, so that batching changes nothing."""
        count = len(self.memories)
        parts = list(output.tensor_split(count))
        for index, base in enumerate(anchor.tensor_split(count)):
            if self.skips[index]:
                residual = self.memories[index].estimate(place, self.sigma)
                if residual is None or residual.shape != base.shape:
                    raise Diverged
                parts[index] = _output(residual, base)
        self.served.add(place)
        return parts[0] if count == 1 else torch.cat(parts)


def _packed(block: nn.Module, args: tuple[object, ...], kwargs: Arguments) -> list[slice]:
    record = block_record(block)
    return record.packed(by_name(block, args, kwargs)[1]) if record and record.packed else []


def _residual(output: torch.Tensor, anchor: torch.Tensor) -> torch.Tensor:
    """Halved in float16: some models run at the very end of its range, and a difference spans twice that."""
    if output.dtype == anchor.dtype == torch.float16:
        return torch.sub(output / 2, anchor, alpha=0.5)
    return output - anchor


def _output(residual: torch.Tensor, anchor: torch.Tensor) -> torch.Tensor:
    if residual.dtype == torch.float16:
        return torch.add(residual, anchor, alpha=0.5).mul_(2).clamp_(-65504, 65504)
    return residual + anchor


def _is_float(value: object) -> TypeGuard[torch.Tensor]:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.ndim > 0


def _copy(values: T) -> T:
    return tree_map_only(torch.Tensor, torch.clone, values)
