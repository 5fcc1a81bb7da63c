"""Record the launches of an op's call, and issue them again for other tensors of the same layout.

A call that consists of our own launches and allocations alone then costs little more than those. Unlike a CUDA graph,
a recording holds no memory and no address.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ..operands import Outcome
from .launch import Ready, allocate, watcher
from .probe import lost_context, out_of_memory

if TYPE_CHECKING:
    from torch._ops import OpOverload

Tensor = torch.Tensor
_MOST = 4096  # layouts that are remembered, as each size of image or prompt has its own
_ALIGNMENT = 256


class _Recorder(TorchDispatchMode):
    """Follows each tensor that a launch is given back to an argument of the call or to an allocation."""

    def __init__(self, arguments: Sequence[Tensor]) -> None:
        super().__init__()
        self.roots = list(arguments)  # and then the allocations
        self.known = {id(tensor): (tensor, index) for index, tensor in enumerate(arguments)}
        self.launches: list[tuple[Ready, tuple[int, ...], list[tuple[int, int] | None], tuple[int, ...]]] = []
        self.whole = len(self.known) == len(arguments)  # whether the launches are all that the call did

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # it never runs under the compiler, which need not be imported for it

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: tuple[Any, ...] = (), kwargs: dict[str, object] | None = None
    ) -> object:
        result = op(*args, **(kwargs or {}))
        source = self.known.get(id(args[0])) if op.is_view and isinstance(result, Tensor) else None
        # `reshape` and `contiguous` count as views, and may copy.
        if source and result.untyped_storage().data_ptr() == args[0].untyped_storage().data_ptr():
            self.known[id(result)] = result, source[1]
        else:
            self.whole = False
        return result

    def allocated(self, tensor: Tensor) -> None:
        self.known[id(tensor)] = tensor, len(self.roots)
        self.roots.append(tensor)

    def launched(
        self, ready: Ready | None, grid: tuple[int, ...], tensors: Sequence[Tensor | None], sizes: tuple[int, ...]
    ) -> None:
        if ready is None or any(id(tensor) not in self.known for tensor in tensors if tensor is not None):
            self.whole = False
        else:
            self.launches.append((ready, grid, [None if t is None else self.place(t) for t in tensors], sizes))

    def place(self, tensor: Tensor) -> tuple[int, int]:
        """Its root, and how many bytes into that it starts."""
        root = self.known[id(tensor)][1]
        return root, tensor.data_ptr() - self.roots[root].data_ptr()


class _Recording:
    def __init__(self, recorder: _Recorder, arguments: int, outcome: Outcome) -> None:
        self.kernels, self.device = outcome.kernels, torch._C._cuda_getDevice()
        self.allocations = [(tuple(out.shape), out.stride(), out.dtype) for out in outcome.results]
        # Where each root is in a replay: among the arguments, among the results, or in one buffer after those.
        homes = {root: (root, 0) for root in range(arguments)}
        homes |= {recorder.place(out)[0]: (arguments + index, 0) for index, out in enumerate(outcome.results)}
        scratch, size = arguments + len(outcome.results), 0
        for root, tensor in enumerate(recorder.roots):
            if root not in homes:
                homes[root], size = (scratch, size), size + (tensor.nbytes // _ALIGNMENT + 1) * _ALIGNMENT
        self.results = len(self.allocations)
        self.allocations += [((size,), (1,), torch.uint8)] if size else []
        places = list(dict.fromkeys(place for launch in recorder.launches for place in launch[2] if place))
        self.pointers = [(homes[root][0], homes[root][1] + offset) for root, offset in places]
        self.launches = [
            (run, grid, head, operator.itemgetter(*[places.index(p) if p else -1 for p in own]), (*sizes, *tail))
            for (run, head, tail), grid, own, sizes in recorder.launches
        ]

    def replay(self, arguments: Sequence[Tensor]) -> Outcome | None:
        """None if the kernels were not built for these addresses, or another device is current."""
        bases = [tensor.data_ptr() for tensor in arguments]
        if functools.reduce(operator.or_, bases) & 15 or torch._C._cuda_getDevice() != self.device:
            return None
        stream = torch._C._cuda_getCurrentRawStream(self.device)
        made = [allocate(*allocation) for allocation in self.allocations]
        bases += [tensor.data_ptr() for tensor in made]
        pointers: list[int | None] = [bases[base] + offset for base, offset in self.pointers]
        pointers.append(None)
        for run, grid, head, pick, tail in self.launches:
            run(*grid, stream, *head, *pick(pointers), *tail)
        return Outcome(made[: self.results], self.kernels)


class Recordings:
    """The first call of a layout may build and tune kernels, so the second is recorded."""

    def __init__(self) -> None:
        self._found: dict[Hashable, _Recording | bool] = {}  # else whether to record the next call

    def run(
        self, layout: Hashable, arguments: Sequence[Tensor], call: Callable[..., Outcome], *given: object
    ) -> Outcome:
        """`call(*given)`. `layout` must hold all that decides what it does, and `arguments` every tensor it reads."""
        found = self._found.get(layout)
        if found is None:
            if len(self._found) >= _MOST:
                self._found.clear()
            self._found[layout] = True
        elif found is True:
            return self._record(layout, arguments, functools.partial(call, *given))
        elif found:
            try:
                if outcome := found.replay(arguments):
                    return outcome
            except Exception as error:
                if out_of_memory(error) or lost_context(error):
                    raise
                del self._found[layout]  # the call itself finds another kernel
        return call(*given)

    def _record(self, layout: Hashable, arguments: Sequence[Tensor], call: Callable[[], Outcome]) -> Outcome:
        self._found[layout], recorder = False, _Recorder(arguments)
        token = watcher.set(recorder)
        try:
            with recorder:
                outcome = call()
        finally:
            watcher.reset(token)
        if recorder.whole and all(id(out) in recorder.known for out in outcome.results):
            roots = [recorder.place(out)[0] for out in outcome.results]
            filled = all(
                recorder.roots[root].nbytes == out.nbytes for root, out in zip(roots, outcome.results, strict=True)
            )
            if filled and len(set(roots)) == len(roots) and min(roots) >= len(arguments):
                self._found[layout] = _Recording(recorder, len(arguments), outcome)
        return outcome
