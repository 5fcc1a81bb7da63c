"""Which layers keep 8-bit activations in a model that has 4-bit ones.

Blocks that are stored alike share a compiled graph. So a layer is spared either in every block of its list, or together
with its whole block, and a class of block needs two graphs at the most.
"""

from __future__ import annotations

import collections
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from ..families import BLOCK_LISTS

SHARE = 0.1  # of the multiply-adds, at most, keep 8 bits unless 4 would ruin a layer
RUINOUS = 0.3  # relative error of a layer's output. 4-bit activations with no outliers give about 0.1
_WORTH_IT = 1.5  # times the model's mean harm for each multiply-add


class Risk(NamedTuple):
    shape: tuple[int, ...]
    error: float  # of its output, from 4-bit activations
    influence: float  # see `influences`
    work: float  # its multiply-adds in calibration

    @property
    def harm(self) -> float:
        return self.influence * self.error**2


def sensitive_layers(risks: Mapping[str, Risk]) -> set[str]:
    """Those with the most harm for their work."""
    units: dict[Hashable, set[str]] = collections.defaultdict(set)
    for name, risk in risks.items():
        block, role = _place(name)
        units[block].add(name)
        units[role, risk.shape].add(name)

    def work(names: set[str]) -> float:
        return sum(risks[name].work for name in sorted(names))

    def density(names: set[str]) -> float:
        return sum(risks[name].harm for name in sorted(names)) / work(names)

    def cheapest(names: set[str]) -> set[str]:
        """The role or the blocks that hold these layers, which have one role."""
        role = next(iter(names))
        blocks = set().union(*(units[_place(name)[0]] for name in names))
        return min(units[_place(role)[1], risks[role].shape] - chosen, blocks - chosen, key=work)

    chosen: set[str] = set()
    ruined = {name for name, risk in risks.items() if risk.error > RUINOUS}
    for unit in (unit for key, unit in units.items() if isinstance(key, tuple)):
        chosen |= cheapest(needy) if (needy := unit & ruined - chosen) else set()
    room = SHARE * work(set(risks))
    while rest := set(risks) - chosen:
        affordable = [left for unit in units.values() if (left := unit - chosen) and work(chosen | left) <= room]
        if not affordable or density(best := max(affordable, key=density)) < _WORTH_IT * density(rest):
            break
        chosen |= best
    return chosen


def _place(name: str) -> tuple[str, tuple[str, ...]]:
    """A layer's block, and its role: the name of the block's list, and its own name inside the block."""
    parts = name.split(".")
    indices = [at for at, part in enumerate(parts) if part.isdigit()]
    listed = [at for at in indices if at and parts[at - 1] in BLOCK_LISTS]
    at = listed[-1] if listed else indices[0] if indices else len(parts) - 1
    return ".".join(parts[: at + 1]), (*parts[max(at - 1, 0) : at], *parts[at + 1 :])
