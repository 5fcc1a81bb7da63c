"""How many workers each mode takes, and which rank does what."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import NamedTuple

from ..errors import QuenchError
from ..quant.options import with_defaults

MOST = 64


@dataclass(frozen=True)
class Sizes:
    cfg_size: int = 1
    ulysses_size: int = 1
    ring_size: int = 1
    tp_size: int = 1
    fsdp_size: int = 1
    dp_size: int = 1

    @classmethod
    def parse(cls, **options: object) -> Sizes:
        given = with_defaults(cls, options)
        for name, size in given.items():
            if type(size) is not int or not 1 <= size <= MOST:
                raise QuenchError(f"{name}: got {size!r}. Give a whole number from 1 to {MOST}.")
        if given["cfg_size"] > 2:
            raise QuenchError("cfg_size: a step has two passes. Set it to 1 or 2, and give other devices another mode.")
        return cls(**given)

    @property
    def workers(self) -> int:
        return math.prod(dataclasses.astuple(self))

    def __str__(self) -> str:
        return " x ".join(f"{name} {size}" for name, size in dataclasses.asdict(self).items() if size > 1)

    def grid(self, heads: int) -> Mesh:
        """Ranks that share weights under fsdp share the tokens too, or they would all do the same work."""
        if heads % (self.ulysses_size * self.tp_size):
            names = dataclasses.replace(Sizes(), ulysses_size=self.ulysses_size, tp_size=self.tp_size)
            raise QuenchError(
                f"{names} does not divide this model's {heads} attention heads. Choose sizes that do, and give "
                "other devices to ring_size, which takes any number."
            )
        ulysses = self.ulysses_size * math.gcd(self.fsdp_size, heads // (self.ulysses_size * self.tp_size))
        ring = self.ring_size * self.fsdp_size * self.ulysses_size // ulysses
        return Mesh(self.cfg_size * self.dp_size, ring, ulysses, self.tp_size, self.fsdp_size)


class Mesh(NamedTuple):
    """Ranks count through replicas, then ring, ulysses and tp: the modes that talk most have neighbouring devices."""

    replicas: int  # each runs its own samples, and talks to no other
    ring: int
    ulysses: int
    tp: int
    fsdp: int  # neighbouring token parts that share one copy of the weights

    @property
    def parts(self) -> int:
        """Of the tokens."""
        return self.ring * self.ulysses

    @property
    def workers(self) -> int:
        return self.replicas * self.parts * self.tp

    def ranks(self, replica: int, part: int) -> range:
        """Those that get the same tokens."""
        first = (replica * self.parts + part) * self.tp
        return range(first, first + self.tp)
