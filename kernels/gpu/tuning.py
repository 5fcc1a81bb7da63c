"""Choose among kernels that give the same result: check each, time those that pass, and remember the order."""

from __future__ import annotations

import functools
import hashlib
import math
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch

from ..store import remembered
from .card import selected
from .probe import brief, lost_context, out_of_memory, warn_once

if TYPE_CHECKING:
    from typing_extensions import Unpack

    TuningKey = tuple[str, Unpack[tuple[object, ...]]]

T = TypeVar("T")

# Two row counts stand for all, and both are timed at once, so no later input tunes anything.
BUCKET_ROWS = (512, 4096)
_SHORT = 1024
_STRIKES = 3  # one failure may be the input's fault, but a kernel that cannot build must not try at every call


def bucket(rows: int) -> int:
    return int(rows > _SHORT)


class KernelTrial(NamedTuple):
    """Made-up inputs. The caller's own could be all zeros, hold a NaN, or be too large to run twice."""

    arguments: tuple[object, ...]
    agrees: Callable[[Any], bool]  # whether a result for `arguments` is right
    timed: Callable[[int], tuple[object, ...]] | None = None  # arguments with about this many rows


class Undecided(Exception):
    """No verdict that deserves storing."""


def capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def best_times(device: torch.device, calls: Sequence[Callable[[], object]]) -> list[float]:
    """Seconds for each call, launch included: the best of interleaved rounds, as clocks ramp and others intrude."""
    best = [math.inf] * len(calls)
    for _ in range(4):
        for index, call in enumerate(calls):
            repeats = max(1, min(20, int(2e-3 / best[index])))
            _wait(device)
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            _wait(device)
            best[index] = min(best[index], (time.perf_counter() - start) / repeats)
    return best


def _wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


@functools.cache
def _source_digest() -> str:
    """An update by `git pull` changes the kernels and not the version."""
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]


class Tuner:
    def __init__(self, device: torch.device, machine: str) -> None:
        self.device = device
        self.machine = machine  # the card and the versions
        self._orders: dict[TuningKey, list[list[str]]] = {}  # for each bucket, the names, fastest first
        self._failures: dict[TuningKey, str] = {}
        self._strikes: dict[tuple[TuningKey, str], int] = {}  # failures in a row
        self._warned: set[object] = set()  # kernels and keys
        self._index = device.index if device.type == "cuda" else None

    def run(
        self,
        key: TuningKey,
        candidates: Mapping[str, Callable[..., T]],
        trial: Callable[[], KernelTrial],
        arguments: tuple[object, ...],
        rows: int = 0,
    ) -> tuple[str, T] | None:
        """The name and result of the best candidate, or None if none works; `failure` then says why.

        `key` starts with the op's name and holds whatever selects other code. Candidates come safest first.
        """
        if self._index is not None and self._index != torch._C._cuda_getDevice():
            with selected(self.device):
                return self.run(key, candidates, trial, arguments, rows)
        orders = self._orders.get(key) or self._decide(key, candidates, trial)
        for name in orders[rows > _SHORT]:
            try:
                result = candidates[name](*arguments)
            except Exception as error:  # cuBLAS, for one, refuses some row counts only
                if capturing(self.device):
                    raise
                self._failed(key, name, error)
                self._warn(name, key)
                self._strikes[key, name] = self._strikes.get((key, name), 0) + 1
                if self._strikes[key, name] >= _STRIKES:
                    orders[bucket(rows)] = [other for other in orders[bucket(rows)] if other != name]
            else:
                if self._strikes:
                    self._strikes.pop((key, name), None)
                return name, result
        if key in self._failures and key not in self._warned:
            self._warn(key[0], key)
        return None

    def _failed(self, key: TuningKey, name: str, error: Exception) -> None:
        """Raises an error that is no verdict on a kernel, or after which no other could run."""
        if out_of_memory(error) or lost_context(error):
            raise error
        self._failures[key] = f"{name} failed ({brief(error)})"

    def _warn(self, name: str, key: TuningKey) -> None:
        """Once for a kernel, however many of its variants and layers fail."""
        kernel = name.split(":")[0]
        if kernel not in self._warned:
            warn_once(f"Quench goes on with another kernel on {self.device}: {self.failure(key)}.")
        self._warned |= {kernel, key}

    def failure(self, key: TuningKey) -> str:
        return self._failures.get(key, "no kernel fits")

    def _decide(
        self, key: TuningKey, candidates: Mapping[str, Callable[..., object]], trial: Callable[[], KernelTrial]
    ) -> list[list[str]]:
        usable = list(candidates)

        def valid(orders: Any) -> bool:
            known = all(isinstance(order, list) and order and set(order) <= set(candidates) for order in orders)
            return known and len(orders) == len(BUCKET_ROWS)

        def measure() -> list[list[str]]:
            if capturing(self.device):
                raise Undecided
            sample = trial()
            for name, kernel in candidates.items():
                if not self._passes(key, name, functools.partial(_check, kernel, sample)):
                    usable.remove(name)
                    if not any(other.split(":")[0] == name.split(":")[0] for other in usable):  # a tile may not fit
                        self._warn(name, key)
            orders = [self._by_speed(key, {name: candidates[name] for name in usable}, sample, n) for n in BUCKET_ROWS]
            if not all(orders):
                raise Undecided  # the cause may be a full disk, or something that the user will mend
            return orders

        try:
            orders = remembered(f"gpu {self.machine} {_source_digest()} {key} {usable}", measure, valid)
        except Exception as error:
            if lost_context(error):
                raise
            if not isinstance(error, Undecided) and not out_of_memory(error):  # the trial itself cannot run here
                self._failures[key] = f"it could not be checked ({brief(error)})"
                usable.clear()
            orders = [usable for _ in BUCKET_ROWS]
            if capturing(self.device):
                return orders
        self._orders[key] = orders
        return orders

    def _by_speed(
        self, key: TuningKey, kernels: Mapping[str, Callable[..., object]], sample: KernelTrial, rows: int
    ) -> list[str]:
        if len(kernels) < 2 or sample.timed is None:
            return list(kernels)
        arguments = sample.timed(rows)
        calls = {name: functools.partial(kernel, *arguments) for name, kernel in kernels.items()}
        calls = {name: call for name, call in calls.items() if self._passes(key, name, call)}
        return [name for _, name in sorted(zip(best_times(self.device, list(calls.values())), calls, strict=True))]

    def _passes(self, key: TuningKey, name: str, call: Callable[[], object]) -> bool:
        try:
            call()
        except Exception as error:
            self._failed(key, name, error)
            return False
        return True


def _check(kernel: Callable[..., object], sample: KernelTrial) -> None:
    if not sample.agrees(kernel(*sample.arguments)):
        raise ArithmeticError("its result differs from the reference")
