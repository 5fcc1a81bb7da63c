"""The published algorithms as data: how each stores a weight, and what it does with activations."""

from __future__ import annotations

from typing import NamedTuple

from .floats import E2M1, E4M3


class Algorithm(NamedTuple):
    dtype: str  # of the codes
    group: int  # columns that share a scale; -1 for a whole row
    activations: tuple[str, ...]  # the first that the device has an instruction for; with none of them, float
    smoothing: str = ""  # how calibration scales the input channels


BY_BLOCKS = ("fp8_block", "nvfp4")  # activations whose scales change along a row, as those of the weight do

# Saved workflows and files hold these names: only ever append.
TABLE = {
    "FP8": Algorithm(E4M3, -1, ("fp8",)),
    "FP8_BLOCK_SCALES": Algorithm(E4M3, 128, ("fp8_block",)),
    "NVFP4": Algorithm(E2M1, 16, ("nvfp4",)),
    "W4A16_AWQ": Algorithm("uint4", 128, (), "awq"),
    "W4A8_AWQ": Algorithm("uint4", 128, ("fp8", "int8"), "awq"),
    "W8A8_SQ_PER_CHANNEL": Algorithm("int8", -1, ("int8",), "smoothquant"),
}
