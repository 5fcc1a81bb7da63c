"""The environment switches that SDNQ users know."""

from __future__ import annotations

import os

TRITON_MM = "SDNQ_USE_TRITON_MM"
TENSORWISE_FP8_MM = "SDNQ_USE_TENSORWISE_FP8_MM"
CONTIGUOUS_MM = "SDNQ_USE_CONTIGUOUS_MM"
ALL = (TRITON_MM, TENSORWISE_FP8_MM, CONTIGUOUS_MM)


def switch(name: str) -> bool | None:
    """None when the variable is unset or empty, so that the device's default holds."""
    value = os.environ.get(name, "").strip().lower()
    return value not in ("0", "false", "no") if value else None
