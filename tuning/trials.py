"""What is known of a candidate that has been tried, and how that is shown."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypedDict

import torch

from .settings import INPUT, Setting

MAX_ERRORS = {"balanced": 0.03, "fastest": 0.1, "smallest": 0.1, "closest": 0.01}
TOO_ROUGH = "its error is over max_error"
LEAST_GAIN = 0.03  # of the time, however steady the clock seems

Prediction = Sequence[torch.Tensor]  # one for each stream


def prediction_error(found: Sequence[Prediction], expected: Sequence[Prediction]) -> float:
    """The relative error of the worst stream, as an RMS over the noise levels. Levels yet to run count as exact."""
    squares = [
        [
            ((a - b).double().square().sum() / b.double().square().sum().clamp_min(1e-30)).item()
            for a, b in zip(*pair, strict=True)
        ]
        for pair in zip(found, expected, strict=False)
    ]
    totals = [sum(stream) for stream in zip(*squares, strict=True)]
    return math.nan if any(map(math.isnan, totals)) else math.sqrt(max(totals, default=0.0) / len(expected))


class TrialRow(TypedDict):
    """A trial as it is stored, and as the frontend's chart reads it."""

    name: str
    settings: dict[str, str]
    input: bool
    chosen: bool
    ms: float | None
    speedup: float | None
    steps: int
    error: float | None
    compile_seconds: float
    quantize_seconds: float
    pays_after_steps: int | None
    weight_bytes: int | None
    reason: str | None


@dataclass
class Trial:
    setting: Setting
    seconds: list[float] = field(default_factory=list)  # of steady steps
    error: float | None = None
    compile_seconds: float = 0.0  # what its first steps took beyond steady ones: compiling, tuning and capturing
    quantize_seconds: float = 0.0
    weight_bytes: int | None = None
    reason: str = ""  # why it is out

    @property
    def time(self) -> float:
        return statistics.median(self.seconds) if self.seconds else math.inf

    def beats(self, other: Trial, noise: float) -> bool:
        """By 2.5 standard errors of the two medians, as the best of several is a little lucky."""
        error = 1.25 * noise * math.sqrt(1 / len(self.seconds) + 1 / len(other.seconds))
        return self.time < other.time * (1 - max(LEAST_GAIN, 2.5 * error))

    def row(self, reference: Trial, chosen: Trial) -> TrialRow:
        gain, wait = reference.time - self.time, self.compile_seconds + self.quantize_seconds
        return {
            "name": str(self.setting),
            "settings": self.setting._asdict(),
            "input": self.setting == INPUT,
            "chosen": self is chosen,
            "ms": 1000 * self.time if self.seconds else None,
            "speedup": reference.time / self.time if self.seconds else None,
            "steps": len(self.seconds),
            "error": self.error,
            "compile_seconds": self.compile_seconds,
            "quantize_seconds": self.quantize_seconds,
            "pays_after_steps": math.ceil(wait / gain) if gain > 0 and not self.reason else None,
            "weight_bytes": self.weight_bytes,
            "reason": self.reason or None,
        }


def noise_of(trials: Iterable[Trial]) -> float:
    """The deviation of a step's time, as a share of it. One trial has too few steps to tell."""
    return statistics.median(statistics.stdev(each.seconds) / each.time for each in trials if len(each.seconds) > 1)


def table(rows: Sequence[TrialRow]) -> str:
    """Every line starts with a bar. The frontend draws those as a table, below its chart."""

    def shown(value: float | None, form: str) -> str:
        return "" if value is None else form.format(value)

    lines = [("", "Settings", "ms a step", "Speed", "Error", "Compiling", "Pays after", "")]
    for number, row in enumerate(rows, 1):
        lines.append((
            str(number),
            row["name"],
            shown(row["ms"], "{:,.0f}" if (row["ms"] or 0) >= 100 else "{:.1f}"),
            shown(row["speedup"], "{:.2f}x"),
            shown(row["error"], "{:.1%}"),
            shown(row["compile_seconds"] if row["compile_seconds"] >= 0.5 else None, "{:.0f} s"),
            shown(row["pays_after_steps"], "{:,} steps"),
            "chosen" if row["chosen"] else (row["reason"] or "").replace("|", "/"),
        ))  # fmt: skip
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)][:-1]
    return "\n".join("| " + " | ".join(map(str.ljust, line, [*widths, 0])).rstrip() for line in lines)
