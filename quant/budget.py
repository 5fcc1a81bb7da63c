"""Spend a number of bytes on layers so that the sum of their errors is least."""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ..errors import QuenchError
from ..kernels.spec import Spec
from .formats import GRID_TYPES

GB = 10**9
TYPES = (*(f"int{bits}" for bits in range(8, 1, -1)), *(f"uint{bits}" for bits in range(8, 0, -1)))
_DOUBT = 0.5  # what a layer loses counts this much more than what another gains
_ALIGNMENT = 16  # of a plane in the host's buffer


class Way(NamedTuple):
    """One way to keep a layer."""

    nbytes: int
    cost: float  # its squared error: those of different layers add up
    spec: Spec | None  # None leaves the layer as it is


def held_bytes(specs: Iterable[Spec]) -> int:
    """What packed segments take at most, with their planes aligned."""
    sizes = (math.prod(shape) * dtype.itemsize for spec in specs for shape, dtype in spec.planes.values())
    return sum(-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes)


def budget_bytes(budget_gb: float, smallest: int, fixed: int) -> int:
    """The budget in bytes, unless it is under `smallest`, of which `fixed` belong to layers that have no choice."""
    if (budget := math.floor(budget_gb * GB + 1e-3)) >= smallest:  # 0.29 * GB is just under a whole number
        return budget
    raise QuenchError(
        f"budget_gb: {budget_gb:g} GB cannot hold this model. The smallest possible budget is {_rounded_up(smallest)} "
        f"GB, with most weights in 1 bit, and a usable picture needs far more. Of that, {_rounded_up(fixed)} GB are "
        "layers that stay in float, are skipped or have an override: `overrides` can give those a smaller type."
    )


def _rounded_up(nbytes: int) -> str:
    """In GB, to two decimals or three digits, so that it can be typed back in."""
    decimals = max(2, min(9, 12 - len(str(nbytes))))
    return f"{-(-nbytes // 10 ** (9 - decimals)) / 10**decimals:.{decimals}f}"


def spend(ways: Mapping[str, Sequence[Way]], room: int) -> dict[str, Way]:
    """A way for each layer, in at most `room` bytes, which must hold the smallest of each.

    The costs are estimates. So the best single type that fits is the plan to beat, and a layer gets less than that only
    where the bytes are clearly worth more elsewhere.
    """
    smallest = {name: min(choices, key=lambda way: way[:2]) for name, choices in ways.items()}
    offered = {way.spec.dtype for choices in ways.values() for way in choices if way.spec}
    types = (*TYPES, *(dtype for dtype in GRID_TYPES if dtype in offered))
    singles = [{name: _of_type(choices, dtype) for name, choices in ways.items()} for dtype in types]
    anchor = min((plan for plan in (smallest, *singles) if sum(way.nbytes for way in plan.values()) <= room), key=_cost)

    def wary(name: str, way: Way) -> Way:
        return way._replace(cost=way.cost + _DOUBT * max(0.0, way.cost - anchor[name].cost))

    offers = {name: [wary(name, way) for way in choices] for name, choices in ways.items()}
    starts = anchor, {name: wary(name, way) for name, way in smallest.items()}
    return min((_improve(offers, start, room) for start in starts), key=_cost)


def _cost(plan: Mapping[str, Way]) -> float:
    return sum(way.cost for way in plan.values())


def _of_type(choices: Sequence[Way], dtype: str) -> Way:
    ranks = {GRID_TYPES.get(dtype): 1, dtype: 0}
    return min(choices, key=lambda way: (ranks.get(way.spec.dtype, 2) if way.spec else 2, way.cost))


def _improve(ways: Mapping[str, Sequence[Way]], start: Mapping[str, Way], room: int) -> dict[str, Way]:
    """Again and again, make the change that saves the most error for each byte, of those that still fit."""
    chosen, offers = dict(start), list[tuple[float, str, int]]()
    left = room - sum(way.nbytes for way in chosen.values())

    def offer(name: str) -> None:
        now = chosen[name]
        better = [
            ((way.cost - now.cost) / max(way.nbytes - now.nbytes, 1), name, index)
            for index, way in enumerate(ways[name])
            if way.cost < now.cost and way.nbytes - now.nbytes <= left
        ]
        if better:
            heapq.heappush(offers, min(better))

    for name in ways:
        offer(name)
    while offers:
        _, name, index = heapq.heappop(offers)
        if (price := ways[name][index].nbytes - chosen[name].nbytes) <= left:
            chosen[name], left = ways[name][index], left - price
        offer(name)
    return chosen
