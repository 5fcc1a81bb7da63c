"""Turn the calls of blocks into a program for each worker, and their answers into whole tensors."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..compile.flatten import Shape, Unsupported, flatten
from ..errors import QuenchError
from ..families.record import Anatomy, Arguments
from .pending import Pending, real, waits, with_batch
from .program import AddTo, Answer, Join, Parcel, Pointwise, Program, RunBlock, Spread
from .tokens import Tokens, tokens_of


@dataclass
class Share:
    """Some tokens of some samples, for the ranks of one tp group."""

    replica: int
    part: int
    samples: slice
    program: Program


Cut = Callable[[torch.Tensor, Share], torch.Tensor]


class Recorder:
    """Serves one call of the model. If it is `wary`, a patch may change a tensor in place between two blocks."""

    def __init__(
        self, replicas: Sequence[int], parts: int, send: Callable[[list[Share]], list[Answer]], wary: bool
    ) -> None:
        self._replicas, self._parts, self._send, self._wary = replicas, parts, send, wary
        self._numbers = itertools.count()
        self.forget()

    def forget(self) -> None:
        self._batch = 0
        self._shares: list[Share] = []
        self._known: dict[Hashable, tuple[int, torch.Tensor, torch.Tensor | None]] = {}
        self._shapes: dict[Shape, Shape] = {}
        self._spread: dict[Hashable, int] = {}
        self._results: weakref.WeakValueDictionary[int, Pending] = weakref.WeakValueDictionary()

    def block(self, name: str, anatomy: Anatomy, arguments: Arguments) -> Pending | tuple[Pending, ...]:
        arguments = anatomy.opened(arguments, self._parts > 1)
        if anatomy.unbatched:
            arguments |= {key: with_batch(arguments[key]) for key in anatomy.streams}
        streams = self._streams(anatomy, arguments)
        runs = {key: x.runs if waits(x) else (x.shape[1],) for key, x in streams.items()}
        joint = tokens_of(sum(runs.values(), ()), self._parts)
        own = {key: tokens_of(each, self._parts) for key, each in runs.items()}
        shapes, reads = [], []
        for key, value in arguments.items():
            if key in streams and waits(streams[key]):
                shapes.append((key, (torch.Tensor,)))
                reads.append(streams[key].number)
                continue
            tensors: list[torch.Tensor] = []
            try:
                shapes.append((key, flatten(streams.get(key, value), tensors, key)))
            except Unsupported as why:
                what = str(why).partition(", which")[0]
                raise QuenchError(
                    f"{name}'s argument {what}, which cannot travel to workers. Remove its node or Quench Parallel."
                ) from why
            tokens, dim = own.get(key) or own.get({**anatomy.follows, **anatomy.frames}.get(key, "")), 1
            if key == anatomy.rotation[0]:
                tokens, dim = joint, anatomy.rotation[1]
            reads += [self._argument(f"{name}'s {key}", x, tokens, dim, key in anatomy.frames) for x in tensors]
        results = [self._result(streams[key], runs[key]) for key in anatomy.results]
        numbers = tuple(result.number for result in results)
        for share in self._shares:
            spans = {
                key: flatten(_own_spans(arguments[key], own[stream], share.part), [])
                for key, stream in anatomy.spans.items()
                if arguments.get(key) is not None
            }
            shape = (dict, *((key, spans.get(key, each)) for key, each in shapes))
            shape = self._shapes.setdefault(shape, shape)  # so that a program's pickle has it once
            share.program.steps.append(RunBlock(numbers, tuple(reads), name, shape, tuple(runs.values())))
        if anatomy.unbatched:
            results = [result.only_sample() for result in results]
        return results[0] if len(results) == 1 else tuple(results)

    def add(self, whole: Pending, span: range, addend: torch.Tensor) -> None:
        tokens = tokens_of(whole.runs, self._parts)

        def own(share: Share) -> slice:
            return slice(tokens.before(share.part, span.start), tokens.before(share.part, span.stop))

        def cut(x: torch.Tensor, share: Share) -> torch.Tensor:
            return _rows(x, 1, tokens.positions[share.part, own(share)] - span.start)

        number = addend.number if isinstance(addend, Pending) else self._input(addend, (whole.runs, span), cut)
        for share in self._shares:
            share.program.steps.append(AddTo((), (whole.number, number), own(share)))

    def join(self, streams: Sequence[Pending]) -> Pending:
        result = self._result(streams[0], sum((stream.runs for stream in streams), ()))
        for share in self._shares:
            share.program.steps.append(Join((result.number,), tuple(stream.number for stream in streams)))
        return result

    def pointwise(self, function: str, x: Pending, args: tuple[float, ...], kwargs: dict[str, float]) -> Pending:
        result = self._result(x, x.runs)
        for share in self._shares:
            share.program.steps.append(Pointwise((result.number,), (x.number,), function, args, kwargs))
        return result

    def flush(self) -> None:
        """Fetches only the results that something still refers to."""
        shares, results = self._shares, dict(self._results)
        self.forget()
        if not results:
            return
        for share in shares:
            share.program.wanted = tuple(results)
        answers = self._send(shares)
        for number, result in results.items():
            value = torch.empty(result.shape, dtype=result.dtype, device=result.device)
            for share, answer in zip(shares, answers, strict=True):
                local = answer.outputs[number].view().to(value.device)
                for where, own in tokens_of(result.runs, self._parts).pieces(share.part):
                    value[share.samples, where] = local[:, own]
            result.value = value

    def _streams(self, anatomy: Anatomy, arguments: Arguments) -> Arguments:
        """Also makes the other arguments real, first, as that may run what the streams wait for."""
        for key, value in arguments.items():
            if isinstance(value, Pending) and (key not in anatomy.streams or not waits(value)):
                arguments[key] = real(value)
        batch = arguments[anatomy.streams[0]].shape[0]
        if batch != self._batch:
            self.flush()
            self._batch, count = batch, min(batch, len(self._replicas))
            edges = [-(-batch * index // count) for index in range(count + 1)]
            self._shares = [
                Share(replica, part, slice(*samples), Program())
                for replica, samples in zip(self._replicas, itertools.pairwise(edges), strict=False)
                for part in range(self._parts)
            ]
        return {key: x if waits(x := arguments[key]) else real(x) for key in anatomy.streams}

    def _argument(self, name: str, tensor: torch.Tensor, tokens: Tokens | None, dim: int, by_frame: bool) -> int:
        if tokens is None or self._parts == 1 or tensor.shape[dim] == 1 or (by_frame and tensor.ndim < 4):
            return self._input(tensor)
        if tensor.shape[dim] == tokens.total:
            return self._input(tensor, (tokens.runs, dim), lambda x, share: _rows(x, dim, tokens.positions[share.part]))
        if not by_frame:
            raise QuenchError(
                f"{name} covers {tensor.shape[dim]} of {tokens.total} tokens, so it cannot be divided with them. "
                "Remove the node that changes it, or use only cfg_size, dp_size and tp_size."
            )
        if (key := (whole := self._input(tensor), tokens.runs)) not in self._spread:
            self._spread[key], repeats = next(self._numbers), -(-tokens.total // tensor.shape[dim])
            for share in self._shares:
                frames = Parcel.of(tokens.positions[share.part] // repeats)
                share.program.steps.append(Spread((self._spread[key],), (whole,), frames))
        return self._spread[key]

    def _input(self, tensor: torch.Tensor, way: Hashable = None, cut: Cut | None = None) -> int:
        """Copies it now, and once for all the blocks that take it. `way` names the `cut`."""
        number, _, copy = self._known.get((id(tensor), way), (None, None, None))
        if number is None or (copy is not None and not torch.equal(copy, tensor)):
            number = next(self._numbers)
            self._known[id(tensor), way] = number, tensor, tensor.clone() if self._wary else None
            for share in self._shares:
                if cut is not None:
                    parcel = Parcel.of(cut(self._samples(tensor, share.samples), share))
                elif share.part == 0:  # the replica's other parts get the same copy
                    parcel = Parcel.of(self._samples(tensor, share.samples), copy=True)
                share.program.inputs[number] = parcel
        return number

    def _samples(self, tensor: torch.Tensor, samples: slice) -> torch.Tensor:
        count = len(tensor) if tensor.ndim > 1 else 0
        if count == 2 * self._batch:  # the embeddings of the timestep, then those of timestep zero
            return tensor.unflatten(0, (2, -1))[:, samples].flatten(0, 1)
        return tensor[samples] if count == self._batch else tensor

    def _result(self, like: torch.Tensor, runs: tuple[int, ...]) -> Pending:
        result = Pending(like, sum(runs))
        result.recorder, result.number, result.runs = self, next(self._numbers), runs
        self._results[result.number] = result
        return result


def _rows(x: torch.Tensor, dim: int, index: torch.Tensor) -> torch.Tensor:
    return x.index_select(dim, index.to(x.device))


def _own_spans(spans: int | Sequence[tuple[Any, ...]], tokens: Tokens, part: int) -> int | list[tuple[object, ...]]:
    before = functools.partial(tokens.before, part)
    if isinstance(spans, int):
        return before(spans)
    return [(before(start), before(tokens.total if stop is None else stop), *rest) for start, stop, *rest in spans]
