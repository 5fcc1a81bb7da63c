"""Time contenders against each other in interleaved rounds, and print the outcome as a Markdown table."""

from __future__ import annotations

import math
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypedDict, TypeVar

import torch
from torch import nn

from ...kernels.trace import Trace, recording

_T = TypeVar("_T")
Clock = Callable[[], float]

_SHORTEST = 0.02  # seconds of one sample; quicker calls are repeated


class Contender(NamedTuple):
    name: str
    make: Callable[[], nn.Module]
    dtype: torch.dtype  # of its inputs
    compiled: bool = False  # so that its first call says nothing about its speed
    estimate: float = 0.0  # seconds for one call, from a small trial


class TimingLimits(NamedTuple):
    rounds: int
    seconds: float  # for each contender: it leaves the race when they are spent, and stays out if one call needs more
    deadline: float = math.inf  # on time.monotonic: past it nobody is prepared, and no second round begins
    clock: Clock = time.perf_counter


@dataclass
class Timing:
    """One contender's outcome. Without samples, `note` says why."""

    name: str
    samples: list[float] = field(default_factory=list)  # seconds for each call
    bytes: int = 0
    error: float | None = None  # relative, against float32
    kernels: list[str] = field(default_factory=list)
    note: str = ""
    failed: bool = False

    @property
    def seconds(self) -> float | None:
        return statistics.median(self.samples) if self.samples else None


class _Shares(TypedDict, total=False):
    share_of_ceiling: float | None


class RaceRow(_Shares):
    name: str
    ms: float | None
    speedup: float | None
    speedup_over_fp32: float | None
    bytes_ratio: float | None
    error: float | None
    rounds: int
    kernels: list[str]
    note: str
    failed: bool


class Benchmark(TypedDict):
    kind: str
    title: str
    results: list[RaceRow]


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    actual, expected = actual.cpu().double(), expected.cpu().double()
    return ((actual - expected).norm() / expected.norm()).item()


def stored_bytes(module: nn.Module) -> int:
    def size(tensor: torch.Tensor) -> int:
        if hasattr(tensor, "__tensor_flatten__"):  # a subclass, which reports the size of the float tensor it replaces
            return sum(size(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])
        return tensor.nbytes

    return sum(size(tensor) for tensor in (*module.parameters(), *module.buffers()))


def timed(call: Callable[[], _T], device: torch.device, clock: Clock, repeats: int = 1) -> tuple[float, _T]:
    """Seconds for each call, with the last result."""
    wait = (lambda: None) if device.type == "cpu" else (lambda: torch.accelerator.synchronize(device))
    wait()
    start = clock()
    for _ in range(repeats):
        result = call()
    wait()
    return max(clock() - start, 1e-6) / repeats, result


@torch.no_grad()
def race(
    contenders: Sequence[Contender], inputs: Sequence[torch.Tensor], expected: torch.Tensor, limits: TimingLimits
) -> list[Timing]:
    """Each round calls every contender once, so that a change in the machine's load touches all alike.

    The first contender is the baseline. It may overrun its time, as every ratio needs it.
    """
    device, entries, running = inputs[0].device, [], []
    for contender in contenders:
        entries.append(entry := Timing(contender.name))
        allowed = limits.seconds * (3 if contender is contenders[0] else 0.5 if contender.compiled else 1)
        if contender.estimate > allowed:
            entry.note = f"too slow to run: about {contender.estimate:.0f} s by a small trial"
        elif time.monotonic() > limits.deadline:
            entry.note = "not run: out of time"
        else:
            print(f"  preparing {contender.name}", file=sys.stderr, flush=True)
            try:
                running.append((entry, *_prepare(entry, contender, inputs, expected, limits)))
            except Exception as error:  # one that cannot run here must not cost the others their figures
                entry.note = f"failed: {type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
                entry.failed = True
    for _ in range(limits.rounds):
        for entry, call, repeats in running:
            needed = (sum(entry.samples) + max(entry.samples, default=0)) * repeats
            if not entry.samples or (needed <= limits.seconds and time.monotonic() < limits.deadline):
                entry.samples.append(timed(call, device, limits.clock, repeats)[0])
    return entries


def _prepare(
    entry: Timing, contender: Contender, inputs: Sequence[torch.Tensor], expected: torch.Tensor, limits: TimingLimits
) -> tuple[Callable[[], torch.Tensor], int]:
    """Build and warm up. Returns the call, and how many of them make a sample."""
    module, device = contender.make(), inputs[0].device
    given = [x.to(contender.dtype) for x in inputs]
    trace: Trace = {}
    with recording(trace):
        seconds, out = timed(lambda: module(*given), device, limits.clock)
    entry.bytes, entry.error = stored_bytes(module), relative_error(out, expected)
    entry.kernels = sorted({kernel for kernel, _ in trace.values()})
    if seconds > limits.seconds / 2 and not contender.compiled and device.type == "cpu":
        entry.samples.append(seconds)  # warming up is a small part of so long a call
    elif seconds < 1 or device.type != "cpu":
        seconds = timed(lambda: module(*given), device, limits.clock)[0]
    return lambda: module(*given), math.ceil(_SHORTEST / seconds)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    cells = [header, *([cell.replace("|", "/") for cell in row] for row in rows)]
    widths = [max(len(row[column]) for row in cells) for column in range(len(header))]
    lines = [" | ".join(map(str.ljust, row, widths)) for row in (cells[0], ["-" * n for n in widths], *cells[1:])]
    return "\n".join(f"| {line} |" for line in lines)


def summarize(entries: Sequence[Timing], layers: int = 1) -> list[RaceRow]:
    """Plain data for each of the `layers` that a call runs. The first entry is the baseline."""
    base, wide = entries[0], next((entry for entry in entries if entry.name == "fp32"), Timing(""))

    def ratio(above: float | None, below: float | None) -> float | None:
        return above / below if above and below else None

    return [
        {
            "name": entry.name,
            "ms": ratio(entry.seconds, layers / 1000),
            "speedup": ratio(base.seconds, entry.seconds),
            "speedup_over_fp32": ratio(wide.seconds, entry.seconds),
            "bytes_ratio": ratio(entry.bytes, base.bytes or wide.bytes / 2),
            "error": entry.error if entry.error is None or math.isfinite(entry.error) else None,
            "rounds": len(entry.samples),
            "kernels": entry.kernels,
            "note": entry.note or ("" if math.isfinite(entry.error or 0) else "its result is not finite"),
            "failed": entry.failed or not math.isfinite(entry.error or 0),
        }
        for entry in entries
    ]


def race_table(rows: Sequence[Mapping[str, Any]]) -> str:
    """For what `summarize` gave."""
    columns = {
        "ms": ("ms", "{:.4g}"),
        "speedup": (f"against {rows[0]['name']}", "{:.2f}x"),
        "speedup_over_fp32": ("against fp32", "{:.2f}x"),
        "speedup_over_host_int8": ("against ComfyUI int8", "{:.2f}x"),
        "weight_gb": ("weights, GB", "{:.2f}"),
        "peak_gb": ("peak, GB", "{:.2f}"),
        "share_of_ceiling": ("of ceiling", "{:.0%}"),
        "bytes_ratio": ("bytes", "{:.3f}"),
        "error": ("error", "{:.2%}"),
        "rounds": ("rounds", "{}"),
    }
    shown = {key: column for key, column in columns.items() if any(row.get(key) for row in rows)}

    def cell(key: str, value: float | None) -> str:
        return "" if value is None else f"{value:.0f}" if key == "ms" and value >= 1000 else shown[key][1].format(value)

    return table(
        ["", *(title for title, _ in shown.values()), "kernels, or note"],
        (
            [row["name"], *(cell(key, row.get(key)) for key in shown), row["note"] or ", ".join(row["kernels"])]
            for row in rows
        ),
    )
