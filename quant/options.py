"""The settings of quantizing, checked in one place for the nodes, the Python API and the command line."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from ..errors import QuenchError, did_you_mean
from ..kernels.dispatch import MATMULS
from .algorithms import algorithm_name, needs_calibration, uncalibrated
from .fitting.segment import EFFORTS
from .formats import weight_type
from .patterns import split_patterns

if TYPE_CHECKING:
    from .calibration import Calibration

FILE_FORMATS = ("auto", "comfyui", "quench")
LORA_MODES = ("auto", "merge", "side_branch")
MAX_GB = 10**9


def one_of(field: str, value: object, choices: Sequence[str]) -> str:
    text = str(value).strip().lower()
    if text not in choices:
        raise QuenchError(f"{field}: unknown value {value!r}. Choose one of {', '.join(choices)}.")
    return text


def flag(field: str, value: object) -> bool:
    return one_of(field, value, ("true", "false", "on", "off", "1", "0")) in ("true", "on", "1")


def whole_number(field: str, value: object, lowest: int, meaning: str, highest: int = 2**63 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not lowest <= value <= highest:
        raise QuenchError(f"{field}: {value!r:.40} is not allowed. Use {meaning}.")
    return value


def with_defaults(cls: type, given: Mapping[str, object]) -> dict[str, Any]:
    """A dataclass's defaults under the given values. None counts as left out."""
    defaults = {field.name: field.default for field in dataclasses.fields(cls)}
    for name in given.keys() - defaults.keys():
        hint = did_you_mean(name, defaults)
        raise QuenchError(f"Unknown option {name!r}.{hint} The options are {', '.join(defaults)}.")
    return defaults | {name: value for name, value in given.items() if value is not None}


@dataclass(frozen=True)
class QuantOptions:
    weights_dtype: str = "int8"
    matmul: str = "auto"
    group_size: int = 0
    svd_rank: int = 0
    hadamard: bool = True
    quant_conv: bool = True
    skip: tuple[str, ...] = ()
    overrides: tuple[tuple[str, str], ...] = ()  # pattern and type; the first match wins
    lora: str = "auto"
    fit: str = "auto"
    algorithm: str = "none"
    budget_gb: float = 0.0
    calibration: Calibration | None = None
    rotates_all: ClassVar[bool] = False  # see OptionsOf02

    @classmethod
    def parse(cls, **options: object) -> QuantOptions:
        given = with_defaults(cls, options)
        parsed = cls(
            weights_dtype=weight_type(given["weights_dtype"]),
            matmul=one_of("matmul", given["matmul"], MATMULS),
            group_size=whole_number("group_size", given["group_size"], -1, "0 (automatic), -1 (per row) or a size"),
            svd_rank=whole_number("svd_rank", given["svd_rank"], 0, "0 (off) or a rank such as 32"),
            hadamard=flag("hadamard", given["hadamard"]),
            quant_conv=flag("quant_conv", given["quant_conv"]),
            skip=split_patterns(given["skip"], "skip"),
            overrides=_overrides(given["overrides"]),
            lora=one_of("lora", given["lora"], LORA_MODES),
            fit=one_of("fit", given["fit"], EFFORTS),
            algorithm=algorithm_name(given["algorithm"]),
            budget_gb=gigabytes("budget_gb", given["budget_gb"]),
            calibration=_calibration(given["calibration"]),
        )
        if needs_calibration(parsed.algorithm) and parsed.calibration is None and not parsed.budget_gb:
            raise uncalibrated(parsed.algorithm)
        return parsed

    def without_calibration(self) -> QuantOptions:
        """For what outlives the quantizing, as the statistics can take gigabytes."""
        return dataclasses.replace(self, calibration=None)


class OptionsOf02(QuantOptions):
    """As version 0.2 understood them, for its state dicts: `hadamard` rotates every layer, and there are no grids."""

    rotates_all = True


def gigabytes(field: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, (int, float)) or not 0 <= value <= MAX_GB:
        raise QuenchError(
            f"{field}: {value!r:.40} is not allowed. Use 0 (off) or a size in GB, such as 7.5, up to {MAX_GB:,}."
        )
    return float(value)


def _calibration(value: object) -> Calibration | None:
    if value is None:
        return None
    from .calibration import Calibration  # its files need the checkpoint code, which needs these options

    if isinstance(value, (str, os.PathLike)):
        return Calibration.load(value)
    if not isinstance(value, Calibration):
        raise QuenchError(
            f"calibration: expected what Quench Calibrate or `gather` gives, or the path of a saved one, but got "
            f"{type(value).__name__}."
        )
    return value


def _overrides(value: str | Mapping[str, str] | Iterable[Any]) -> tuple[tuple[str, str], ...]:
    if isinstance(value, Mapping):
        value = value.items()
    if isinstance(value, Iterable) and not isinstance(value, str):
        value = [f"{entry[0]}: {entry[1]}" if isinstance(entry, (tuple, list)) else entry for entry in value]
    found = []
    for entry in split_patterns(value, "overrides"):
        pattern, _, dtype = (part.strip().strip("\"'") for part in entry.partition(":"))
        if not pattern or not dtype:
            raise QuenchError(f"overrides: cannot read {entry!r}. Write one `pattern: type` per line, as `attn: int8`.")
        found.append((pattern, weight_type(dtype, f"overrides ({pattern})")))
    return tuple(found)
