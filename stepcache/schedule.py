"""Which steps are skipped. A step is a row of calls at one noise level, and its first conditioning decides for all.

So the verdict does not depend on how the calls are batched, and guidance never subtracts an estimate from an exact
result, which would multiply the estimate's error.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence

import torch

from .coefficients import Polynomial, rescaled
from .options import StepCacheOptions

_RETAINED_STEPS = 5
_INDICATOR_SIZE = 1 << 22  # a mean over more values is no better, and a video's would take a gigabyte


class Schedule:
    """With a polynomial, changes from step to step add up. Without, the change is that since the last step run."""

    def __init__(self, settings: StepCacheOptions, polynomial: Polynomial | None, last_sigma: float) -> None:
        self.settings, self.polynomial, self.last_sigma = settings, polynomial, last_sigma
        self.sigma = math.nan
        self.steps = 0
        self.skipped: list[int] = []
        self.verdict: bool | None = None  # whether this step is skipped
        self._falling = False
        self._leader: Hashable = None
        self._references: list[torch.Tensor] = []
        self._total, self._streak = 0.0, 0

    def advance(self, sigma: float) -> None:
        self._falling = sigma < self.sigma
        self.sigma, self.verdict = sigma, None
        self.steps += 1

    def decide(self, leader: Hashable, streams: Sequence[torch.Tensor], read: Callable[[torch.Tensor], float]) -> None:
        """The stream that changed most decides. `read` brings that to the CPU, unless the step must run anyway."""
        indicators, references = [_thinned(stream) for stream in streams if stream.numel()], self._references
        alike = [each.shape for each in indicators] == [each.shape for each in references]
        total = math.inf
        if references and leader == self._leader and alike and self._free():
            pairs = zip(indicators, references, strict=True)
            change = read(torch.stack([(new - old).abs().mean() / old.abs().mean() for new, old in pairs]).max())
            if self.polynomial is not None:
                total = self._total + rescaled(self.polynomial, change)
            elif change > 0:  # a block that never changes does not see the step
                total = change
        self.verdict = total < self.settings.threshold
        if self.verdict:
            self.skipped.append(self.steps - 1)
        self._total, self._streak = (total, self._streak + 1) if self.verdict else (0.0, 0)
        if self.polynomial is not None or not self.verdict:
            self._leader, self._references = leader, indicators

    def revoke(self) -> None:
        """The rest of this step runs after all."""
        if self.verdict:
            self.skipped.pop()
            self.verdict, self._total = False, 0.0

    def _free(self) -> bool:
        warm = self.steps > (_RETAINED_STEPS if self.settings.use_ret_steps else 1)
        last = self.sigma <= self.last_sigma * (1 + 1e-4)  # some samplers get there by way of a logarithm
        return warm and not last and self._falling and self._streak < self.settings.max_skips


def _thinned(indicator: torch.Tensor) -> torch.Tensor:
    rows = indicator.reshape(-1, indicator.shape[-1])
    stride = -(-indicator.numel() // _INDICATOR_SIZE) | 1  # odd, so that it does not keep to columns of the picture
    return rows[::stride].to(torch.float32, copy=True)
