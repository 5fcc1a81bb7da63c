"""The settings of the step cache."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ..errors import QuenchError
from ..quant.options import flag, one_of, whole_number, with_defaults
from .coefficients import COEFFICIENTS

METHODS = ("auto", "teacache", "first_block")
COEFFICIENT_SETS = ("auto", *COEFFICIENTS)


@dataclass(frozen=True)
class StepCacheOptions:
    method: str = "auto"
    threshold: float = 0.2
    use_ret_steps: bool = False
    max_skips: int = 3
    extrapolate: bool = True
    coefficients: str = "auto"

    @classmethod
    def parse(cls, **options: object) -> StepCacheOptions:
        given = with_defaults(cls, options)
        threshold = given["threshold"]
        if isinstance(threshold, bool) or not isinstance(threshold, (int, float)) or not 0 <= threshold < math.inf:
            raise QuenchError(f"threshold: {threshold!r} is not allowed. Use 0 (off) or a number such as 0.2.")
        return cls(
            method=one_of("method", given["method"], METHODS),
            threshold=float(threshold),
            use_ret_steps=flag("use_ret_steps", given["use_ret_steps"]),
            max_skips=whole_number("max_skips", given["max_skips"], 1, "1 or more steps in a row"),
            extrapolate=flag("extrapolate", given["extrapolate"]),
            coefficients=one_of("coefficients", given["coefficients"], COEFFICIENT_SETS),
        )
