"""Which tokens each rank has."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator

import torch


class Tokens:
    """Runs of tokens, such as the text and the image, each divided equally among the parts.

    A run that does not divide is filled with copies of its last token. Attention leaves those out of its keys, so they
    change nothing, and every rank has the same shapes: one graph, even collectives, and no empty stream.
    """

    def __init__(self, runs: tuple[int, ...], parts: int) -> None:
        self.runs, self.parts, self.total = runs, parts, sum(runs)
        self.shares = [-(-run // parts) for run in runs]
        self._starts = list(itertools.accumulate(runs, initial=0))
        places = [torch.arange(parts * share).view(parts, share) for share in self.shares]
        each = list(zip(places, runs, self._starts, strict=False))
        self.positions = torch.cat([start + place.clamp(max=run - 1) for place, run, start in each], 1)  # [parts, own]
        self.real = torch.cat([place < run for place, run, _ in each], 1)

    def before(self, part: int, position: int) -> int:
        """How many of the part's tokens come before this position."""
        return int((self.positions[part] < position).sum())

    def pieces(self, part: int) -> Iterator[tuple[slice, slice]]:
        """The part's real tokens in each run: where they are in the whole, and in the part."""
        own = 0
        for run, share, start in zip(self.runs, self.shares, self._starts, strict=False):
            count = max(0, min(share, run - part * share))
            yield slice(start + part * share, start + part * share + count), slice(own, own + count)
            own += share


@functools.lru_cache(maxsize=64)
def tokens_of(runs: tuple[int, ...], parts: int) -> Tokens:
    return Tokens(runs, parts)
