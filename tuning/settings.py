"""What a candidate is, and which candidates suit a model and a machine."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

from ..errors import QuenchError
from ..goals import FP8, KEPT, OFF, TYPES, Machine, Model, decide, offload_for

W4A4 = "W4A4_SVD"
GRAPHS, BLOCKS, BOTH = "graphs", "blocks", "blocks+graphs"
VALUES = {
    "weights": (KEPT, *TYPES, W4A4),
    "matmul": (KEPT, OFF, "auto"),
    "compile": (OFF, BLOCKS, BOTH, GRAPHS),
    "attention": (KEPT, "auto"),
    "offload": (OFF, BLOCKS),
}
_ROUGHNESS = {KEPT: 0, "int8": 1, FP8: 2, "w6a8": 2, "uint5": 3, "w4a8": 4, W4A4: 5}


class Setting(NamedTuple):
    """The defaults leave the input MODEL as it is. So does `off` for what an earlier node has set."""

    weights: str = KEPT
    matmul: str = KEPT
    compile: str = OFF
    attention: str = KEPT
    offload: str = OFF

    @classmethod
    def parse(cls, text: str) -> Setting:
        """The inverse of `str`, as users paste it: with its label, quotes, commas or another case."""
        found, text = {}, re.sub(r"^\W*pin(ned)?\s*:", "", text, flags=re.IGNORECASE)
        for word in re.findall(r"[\w+=]+", re.sub(r"\s*[=:]\s*", "=", text)):
            name, _, given = word.lower().partition("=")
            if name == "input" and not given:
                continue
            if name not in VALUES:
                raise QuenchError(
                    f"pin: cannot read {word!r:.60}. Write settings such as `weights=int8 compile=blocks`."
                )
            if (value := next((each for each in VALUES[name] if each.lower() == given), None)) is None:
                raise QuenchError(f"pin: {name} cannot be {given!r:.60}. Choose one of {', '.join(VALUES[name])}.")
            found[name] = value
        setting = cls(**found)
        return setting._replace(matmul="auto") if setting.weights != setting.matmul == KEPT else setting

    def __str__(self) -> str:
        changed = (f"{name}={value}" for name, value in self._asdict().items() if value != self._field_defaults[name])
        return " ".join(changed) or "input"

    @property
    def storage(self) -> tuple[str, str]:
        """Settings with the same one share their weights."""
        return self.weights, self.matmul

    def is_as_rough_as(self, other: Setting) -> bool:
        """Whether it rounds all that `other` rounds, and so will not have less error."""
        return (
            _ROUGHNESS[self.weights] >= _ROUGHNESS[other.weights]
            and (self.matmul == other.matmul or self.matmul == "auto" or other.storage == INPUT.storage)
            and other.attention in (KEPT, self.attention)
        )


INPUT = Setting()


class Space(NamedTuple):
    """In each part the likeliest gain comes first."""

    first: Setting
    storages: Mapping[tuple[str, str], str]  # each with the offload that its size calls for
    changes: tuple[tuple[str, str], ...]  # that need no other weights: a field and its value
    last_changes: tuple[tuple[str, str], ...]  # the same, but so seldom a gain that other weights come first
    left_out: Mapping[Setting, str]  # and why

    @property
    def streams(self) -> bool:
        """Whether some of the weights would not fit."""
        return BLOCKS in self.storages.values()


def space_for(goal: str, machine: Machine, model: Model) -> Space:
    table, free = decide(goal, machine, model), set(VALUES) - model.settled
    storages = dict.fromkeys(_storages(goal, machine, model, table.weights.value, table.matmul.value), OFF)
    for storage in storages if "offload" in free else ():
        size = model.sizes.get("w4a8" if storage[0] == W4A4 else storage[0], model.size)
        storages[storage] = offload_for(machine, model, size).value
    whole = "compile" in free and model.blocks and not model.foreign
    compiles = whole and machine.kind in ("cpu", "cuda") and not machine.no_compiler
    graphs = whole and machine.kind == "cuda" and model.known_blocks
    changes = [
        *[("compile", BLOCKS)] * compiles,
        *[("attention", "auto")] * ("attention" in free),
        *[("compile", GRAPHS)] * (graphs and not compiles),
        *[("offload", OFF)] * (BLOCKS in storages.values()),
    ]
    last = (*[("compile", BOTH)] * (graphs and compiles), *[("compile", OFF)] * compiles)
    storage = next(iter(storages))
    first = Setting(*storage, BLOCKS if compiles and machine.kind == "cuda" else OFF, KEPT, storages[storage])
    wanted = goal == "fastest" and "weights" in free and (W4A4, "auto") not in storages
    why = machine.no_four_bits or "it starts from float weights"
    return Space(first, storages, tuple(changes), last, {Setting(W4A4, "auto"): f"not tried: {why}"} if wanted else {})


def _storages(goal: str, machine: Machine, model: Model, weights: str, matmul: str) -> list[tuple[str, str]]:
    """Fewer bits are no faster than 8 while those fit, as they run on the same matmul."""
    if "weights" in model.settled or not model.sizes:
        return [INPUT.storage]
    floats, eight = model.bits >= 12, KEPT if model.packed else "int8"
    size = model.sizes.get(eight, model.size)
    streams = machine.room is not None and size > machine.room
    found = [(weights, "auto" if matmul == KEPT else matmul)] if weights != KEPT or model.packed else []
    found += [(eight, "auto"), INPUT.storage]
    found += [(dtype, "auto") for dtype in ("w6a8", "w4a8") if model.bits >= 8 and (streams or goal == "smallest")]
    found += [(FP8, "auto")] * (not model.packed and not machine.no_fp8) + [(eight, OFF)]
    return found + [(W4A4, "auto")] * (goal == "fastest" and floats and not machine.no_four_bits)
