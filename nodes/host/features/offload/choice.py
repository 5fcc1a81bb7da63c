"""Which blocks stay on the device."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from .....errors import QuenchError


class OffloadLimits(NamedTuple):
    """Zero sets no limit of that kind. With neither, every block is streamed."""

    blocks: int = 0
    gb: float = 0.0
    room: int | None = None  # in place of those: as many as fit in these bytes beside the two buffers, or none


def resident_blocks(sizes: Mapping[str, int], fixed: int, limits: OffloadLimits) -> list[str]:
    """`fixed` are the bytes that stay in any case."""
    if limits.room is not None:
        return _most(sizes, len(sizes), max(0, limits.room - fixed - 2 * max(sizes.values())))
    room = round(limits.gb * 1e9) - fixed if limits.gb else math.inf
    if room < 0:
        raise QuenchError(
            f"resident_gb: {limits.gb:g} GB is less than the layers outside the blocks and the LoRAs, which always "
            f"stay on the device. Set it to {math.ceil(fixed / 1e7) / 100:g} or more, or to 0 to stream every block."
        )
    return _most(sizes, min(limits.blocks or (len(sizes) if limits.gb else 0), len(sizes)), room)


def _most(sizes: Mapping[str, int], most: int, room: float) -> list[str]:
    choices = (_spread(list(sizes), count) for count in range(most, -1, -1))
    return next(names for names in choices if sum(sizes[name] for name in names) <= room)


def _spread(names: list[str], count: int) -> list[str]:
    """Evenly, so that transfers go on while resident blocks run. The first stays: nothing would hide its transfer."""
    return [names[index * len(names) // count] for index in range(count)]
