"""The state of one sampling run."""

from __future__ import annotations

import collections
import dataclasses
import math
import threading
from collections.abc import Callable, Hashable, Sequence

import torch

from ..errors import QuenchError
from .memory import Memory, read_with_checks
from .passes import BlockStack, Diverged, Indicator, Pass
from .schedule import Schedule

_DRY_RUN_ERROR = 0.05  # far above bf16's rounding
Proceed = Callable[[], torch.Tensor]


class _Latest(threading.local):
    """The memories of a thread's latest call. Under Quench Parallel, two threads' calls overlap."""

    def __init__(self) -> None:
        self.keys: list[Hashable] = []


class CacheRun:
    def __init__(self, stack: BlockStack, schedule: Schedule, out_of_memory: Callable[[Exception], bool]) -> None:
        self.stack, self.schedule, self._out_of_memory = stack, schedule, out_of_memory
        self.calls = self.calls_skipped = 0
        self.refusal: str | None = None  # why this model's blocks cannot be skipped
        self._memories: dict[Hashable, Memory] = {}
        self._calls: collections.Counter[Hashable] = collections.Counter()
        self._latest = _Latest()
        self._verified = False

    def call(
        self,
        proceed: Proceed,
        x: torch.Tensor,
        sigma: float,
        parts: Sequence[Hashable],
        indicator: Indicator | None,
        repeated: bool = False,
    ) -> torch.Tensor:
        """`parts` name the conditioning of each equal part of the batch. `repeated` retries the call before."""
        if repeated:
            self._withdraw()
        self._enter(sigma, parts)
        try:
            try:
                out, done = self._pass(proceed, len(x), indicator)
            except Diverged:
                self._withdraw()
                self._enter(sigma, parts)
                out, done = self._pass(proceed, len(x), indicator)
            if not self._verified and not any(done.skips) and all(memory.entries for memory in done.memories):
                self._dry_run(done, proceed, x, out)
        except BaseException:
            self._withdraw()
            raise
        self.calls += 1
        self.calls_skipped += done.skipping
        return out

    def _enter(self, sigma: float, parts: Sequence[Hashable]) -> None:
        """A conditioning that comes twice in a step, as for tiles or Heun's method, has a memory for each turn."""
        if sigma != self.schedule.sigma:
            self._memories = {(p, n): self._memories[p, n] for p, calls in self._calls.items() for n in range(calls)}
            self._calls.clear()
            self.schedule.advance(sigma)
        self._latest.keys = []
        for part in parts:
            self._latest.keys.append((part, self._calls[part]))
            self._memories.setdefault(self._latest.keys[-1], Memory())
            self._calls[part] += 1

    def _withdraw(self) -> None:
        """Trust nothing of the latest call."""
        for key in self._latest.keys:
            del self._memories[key]
            self._calls[key[0]] -= 1  # type: ignore[index]
        self._latest.keys = []
        self.schedule.revoke()

    def _pass(self, proceed: Proceed, batch: int, indicator: Indicator | None) -> tuple[torch.Tensor, Pass]:
        schedule, keys = self.schedule, tuple(self._latest.keys)
        memories = [self._memories[key] for key in keys]

        def usable(memory: Memory) -> bool:
            return bool(memory.entries) and memory.company in (None, keys)

        def read(change: torch.Tensor) -> float:
            value = read_with_checks(change, list(self._memories.values()))
            return value if usable(memories[0]) else math.inf

        def decide(measure: Callable[[], list[torch.Tensor]]) -> list[bool]:
            if schedule.verdict is None:
                schedule.decide(keys[0], [stream.tensor_split(len(keys))[0] for stream in measure()], read)
            skips = [bool(schedule.verdict) and usable(memory) for memory in memories]
            for memory, skip in zip(memories, skips, strict=True):
                if not skip:  # now, so that the room is free while the blocks run
                    memory.keep(schedule.settings.extrapolate and usable(memory))
            return skips

        done = Pass(self.stack, memories, schedule.sigma, indicator, decide)
        out = done.run(proceed)
        apart = all(len(residual) == batch for residual in done.residuals.values())
        for index, memory in enumerate(memories):
            if done.skips and done.skips[index]:
                continue
            if done.residuals and done.complete:
                own = {place: residual.tensor_split(len(keys))[index] for place, residual in done.residuals.items()}
                memory.add(schedule.sigma, own)
            else:
                memory.keep(0)
            memory.ends, memory.company = done.ends, None if apart else keys
        return out, done

    def _dry_run(self, done: Pass, proceed: Proceed, x: torch.Tensor, expected: torch.Tensor) -> None:
        """Skipping the call that has just run must repeat its result. It does not if a model taps inner blocks."""
        again = dataclasses.replace(done, decide=lambda _: [True] * len(done.memories))
        try:
            with torch.random.fork_rng([x.device] if x.is_cuda else []):  # a patch may draw numbers, as ToMe does
                error = float((again.run(proceed) - expected).norm() / (expected - x).norm())
        except QuenchError:  # such as a worker that died, which says nothing of the model
            raise
        except Exception as failure:  # whatever a model raises when it misses something that its blocks leave behind
            if isinstance(failure, Diverged) or self._out_of_memory(failure):
                return  # no verdict: the next call that runs is tried
            self.refusal = f"this model fails without its blocks ({type(failure).__name__}: {failure})"
        else:
            self._verified = math.isfinite(error)
            if self._verified and error > _DRY_RUN_ERROR:
                self.refusal = "this model, or a patch on it, uses more of its blocks than their final result"
        if self.refusal:
            self._memories.clear()
