"""What the blocks added for one conditioning, on the last steps that ran."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field

import torch

Place = tuple[str, int, int]  # a stage's last block, which of its calls, and which of its outputs
_MAX_EXTRAPOLATION = 2.0  # how far a line is followed, in distances between its two points


@dataclass
class CachedStep:
    sigma: float
    residuals: dict[Place, torch.Tensor]
    unread: torch.Tensor | None  # whether all are finite, on the device until a step needs to know


@dataclass
class Memory:
    entries: list[CachedStep] = field(default_factory=list)
    ends: dict[str, str] = field(default_factory=dict)  # the last block that each stage called
    company: Hashable = None  # the batch it came from, if the model does not keep samples apart in dimension 0

    def add(self, sigma: float, residuals: dict[Place, torch.Tensor]) -> None:
        sums = [residual.sum(dtype=torch.float32) for residual in residuals.values()]
        finite = torch.stack([each.to(sums[0].device) for each in sums]).isfinite().all()
        shapes = _shapes(residuals)
        alike = [entry for entry in self.entries if entry.sigma > sigma and _shapes(entry.residuals) == shapes]
        self.entries = [*alike, CachedStep(sigma, residuals, finite)]

    def keep(self, count: int) -> None:
        del self.entries[: max(len(self.entries) - count, 0)]

    def estimate(self, place: Place, sigma: float) -> torch.Tensor | None:
        """On the line through the last two residuals, if there are two."""
        old, new = self.entries[0], self.entries[-1]
        if place not in new.residuals or old is new:
            return new.residuals.get(place)
        distance = min((new.sigma - sigma) / (old.sigma - new.sigma), _MAX_EXTRAPOLATION)
        return torch.lerp(new.residuals[place], old.residuals[place], -distance)


def read_with_checks(value: torch.Tensor, memories: list[Memory]) -> float:
    """One wait for the device gives `value`, and empties each memory that holds a NaN or an infinity."""
    unread = [(memory, entry, entry.unread) for memory in memories for entry in memory.entries]
    checks = [(memory, entry, flag.to(value)) for memory, entry, flag in unread if flag is not None]
    result, *flags = torch.stack([value, *(flag for _, _, flag in checks)]).tolist()
    for (memory, entry, _), finite in zip(checks, flags, strict=True):
        entry.unread = None
        if not finite:
            memory.keep(0)
    return result


def _shapes(residuals: dict[Place, torch.Tensor]) -> dict[Place, tuple[torch.Size, torch.dtype]]:
    return {place: (residual.shape, residual.dtype) for place, residual in residuals.items()}
