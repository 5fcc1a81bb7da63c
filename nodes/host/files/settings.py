"""The numbers that describe a model. Its tensors contradict a wrong size, but not a wrong `theta` or `shift`."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any

MAX_SIZE = 2**20  # of a whole number: a width, a depth, or the length of a table that the host computes
MAX_NUMBER = 1e12

# By the words of a name, so that a family that the host adds is covered.
_FREQUENCY = re.compile(r"theta|period|(^|_)base$")
_POSITIVE = re.compile(r"(patch(_size|_spatial|_temporal)?(_t)?|theta|shift|multiplier|timesteps|sigma_(min|max|data))")
_NOT_NEGATIVE = re.compile(r"(^|_)(eps|dims?|lens|size|ratio|scale|theta)($|_)")


def check_settings(settings: Mapping[str, object]) -> None:
    """Raises ValueError, for the caller to name the file."""
    for name, value in settings.items():
        _check(str(name), value)


def _check(name: str, value: object) -> None:
    if isinstance(value, Mapping):
        check_settings(value)
    elif isinstance(value, (list, tuple)):
        for item in value:
            _check(name, item)
    elif wanted := _wanted(name, value):
        raise ValueError(f"{name} = {value!r:.40}, where it must be {wanted}")


def _wanted(name: str, value: Any) -> str | None:
    number = isinstance(value, (int, float))
    if isinstance(value, float) and not math.isfinite(value):
        return "finite"
    if _POSITIVE.fullmatch(name.removeprefix("rope_").removeprefix("audio_")) and not (number and value > 0):
        return None if value is None and name in ("patch_size_t", "audio_shift") else "a number above 0"
    if not number:
        return None
    if value < 0 and _NOT_NEGATIVE.search(name) and not (name.endswith("size") and value == -1):  # for no limit
        return "0 or more"
    limit = MAX_SIZE if isinstance(value, int) and not _FREQUENCY.search(name) else MAX_NUMBER
    return f"within the limit of {limit:,.0f}" if abs(value) > limit else None
