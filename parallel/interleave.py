"""Run several passes through one model side by side: while one waits for its workers, the next starts its own."""

from __future__ import annotations

import contextlib
import contextvars
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeVar

from torch import nn

from ..compile.runner import INNER

_SWAPPED = ("forward", "quench_kernel", INNER)  # what a call puts on the modules for its length

Swaps = list[tuple[dict[str, object], str, object]]
T = TypeVar("T")


class Replica(NamedTuple):
    index: int  # type: ignore[assignment]
    give_way: Callable[[], None]


current_replica: contextvars.ContextVar[Replica | None] = contextvars.ContextVar("quench_replica", default=None)


class _Abandoned(BaseException):
    """Another pass has failed."""


class Interleaver:
    """Each pass has a thread, but only one runs at a time and in a fixed order, so results never depend on timing."""

    def __init__(self, network: nn.Module, surroundings: Callable[[], AbstractContextManager[object]]) -> None:
        """`surroundings` gives a new thread the settings that torch keeps for each."""
        self._states, self._surroundings = [vars(module) for module in network.modules()], surroundings
        self._changed = threading.Condition()
        self._queue: list[int] = []
        self._errors: list[BaseException] = []

    def run(self, passes: Sequence[Callable[[], T]]) -> list[T]:
        self._queue, self._plain = list(range(len(passes))), self._swaps()
        results: list[Any] = [None] * len(passes)

        def take_part(index: int) -> None:
            current_replica.set(Replica(index, lambda: self._give_way(index)))
            try:
                self._await(index)
                self._check()
                with self._surroundings() if index else contextlib.nullcontext():
                    results[index] = passes[index]()
            except BaseException as error:
                self._errors.append(error)
            finally:
                with self._changed:
                    self._queue.remove(index)
                    self._changed.notify_all()

        threads = [
            threading.Thread(target=contextvars.copy_context().run, args=(take_part, index), daemon=True)
            for index in self._queue[1:]
        ]
        for thread in threads:
            thread.start()
        contextvars.copy_context().run(take_part, 0)
        for thread in threads:
            thread.join()
        if self._errors:
            raise self._errors[0]
        return results

    def _give_way(self, index: int) -> None:
        own = self._swaps()
        self._replace(own, self._plain)
        with self._changed:
            self._queue.append(self._queue.pop(0))
            self._changed.notify_all()
        self._await(index)
        self._replace(self._plain, own)
        self._check()

    def _await(self, index: int) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._queue[0] == index)

    def _check(self) -> None:
        if self._errors:
            raise _Abandoned

    def _swaps(self) -> Swaps:
        return [(state, name, state[name]) for state in self._states for name in _SWAPPED if name in state]

    @staticmethod
    def _replace(old: Swaps, new: Swaps) -> None:
        for state, name, _ in old:
            del state[name]
        for state, name, value in new:
            state[name] = value
