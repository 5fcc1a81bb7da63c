"""The formats that have names, as records: how each stores a weight, what it runs with, and what others' files call it.

Planes and their decoding follow from a record's `dtype` (encodings.py) and `scale_dtype` (CODED_SCALES).
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from .encodings import W4A4
from .floats import E2M1, E4M3, E5M2, E8M0

ROW = -1  # as a number of columns: all of them
FOUR_BITS = {W4A4: "int4", E2M1: "nvfp4"}  # the 4-bit activations that a weight of each encoding can meet
BY_BLOCKS = ("fp8_block", *FOUR_BITS.values())  # activations that are quantized in the weight's own groups


class Outer(NamedTuple):
    """The floats by which coded scales are multiplied."""

    columns: int  # of the weight, that share one
    dtype: torch.dtype


# Scales and zero points that are stored as codes, by their encoding.
CODED_SCALES: dict[str, Outer | None] = {
    E4M3: Outer(ROW, torch.float32),
    E8M0: None,  # a power of two
    **dict.fromkeys(("uint4", "uint6", "int6", "int8"), Outer(256, torch.float16)),
}


class Format(NamedTuple):
    name: str
    dtype: str  # the encoding of the codes
    group: int  # columns that share a scale
    scale_dtype: str = "float32"
    block: int = 1  # rows that share their scales
    # Under `auto`, the first that the device has an instruction for; with none of them, float. A spec names such a
    # format as its `algorithm`. With None, timing decides, as for plain types.
    activations: tuple[str, ...] | None = None
    needs: str = ""  # another instruction, without which activations stay float
    smoothing: str = ""  # how calibration scales the input channels
    multiple: int = 1  # of which the input channels must be one
    fallback: str = ""  # the plain type for layers that it cannot hold, if that is not `dtype`
    rank: int = 0  # of the low-rank term that it always has, by default. Its `down` meets the input as that arrives
    twin: str = ""  # the format that takes its place on a device that has the twin's own activations
    published: bool = False  # a choice of the `algorithm` setting
    comfy: str = ""  # its `format` in ComfyUI's files
    gguf: str = ""  # its GGML type


# Saved workflows and files hold these names, and workflows the order of the published ones: only ever append.
_RECORDS = (
    Format("FP8", E4M3, ROW, activations=("fp8",), published=True, comfy=E4M3),
    Format("FP8_BLOCK_SCALES", E4M3, 128, block=128, activations=("fp8_block",), multiple=16, published=True),
    Format("NVFP4", E2M1, 16, E4M3, 1, ("nvfp4",), multiple=16, fallback="uint4", published=True, comfy="nvfp4"),
    Format("W4A16_AWQ", "uint4", 128, activations=(), smoothing="awq", published=True),
    Format("W4A8_AWQ", "uint4", 128, activations=("fp8", "int8"), smoothing="awq", published=True),
    Format("W8A8_SQ_PER_CHANNEL", "int8", ROW, activations=("int8",), smoothing="smoothquant", published=True),
    Format(
        "W4A4_SVD", W4A4, 64, "bfloat16", 1, ("int4", "int8"), smoothing="balance", multiple=64, fallback="w4a8",
        rank=32, twin="W4A4_SVD_NVFP4", published=True,
    ),
    Format(
        "W4A4_SVD_NVFP4", E2M1, 16, E4M3, 1, ("nvfp4", "int8"), smoothing="balance", multiple=64, fallback="w4a8",
        rank=32,
    ),
    Format("FP8_E5M2", E5M2, ROW, activations=("fp8",), comfy=E5M2),
    # ComfyUI rounds its activations on Blackwell alone.
    Format("MXFP8", E4M3, 32, E8M0, activations=("fp8",), needs="nvfp4", multiple=32, comfy="mxfp8"),
    Format("int8", "int8", ROW, comfy="int8_tensorwise"),
    Format("int4", "int4", ROW, comfy="convrot_w4a4"),
    Format(W4A4, W4A4, ROW, multiple=64, comfy="convrot_w4a4"),
    Format("w3a8", "w3a8", 16, E4M3, multiple=64, comfy="w3a8_int8"),
    Format("w4a8", "w4a8", 16, E4M3, multiple=16, comfy="asym_w4a8_int8"),
    Format("w5a8", "w5a8", 16, E4M3, multiple=64, comfy="w5a8_int8"),
    Format("w6a8", "w6a8", 16, E4M3, multiple=32, comfy="w6a8_int8"),
    Format("Q8_0", "int8", 32, "float16", multiple=32, gguf="Q8_0"),
    Format("Q4_0", "int4", 32, "float16", multiple=32, gguf="Q4_0"),
    Format("Q4_1", "uint4", 32, "float16", multiple=32, gguf="Q4_1"),
    Format("Q5_0", "int5", 32, "float16", multiple=32, gguf="Q5_0"),
    Format("Q5_1", "uint5", 32, "float16", multiple=32, gguf="Q5_1"),
    Format("Q2_K", "uint2", 16, "uint4", multiple=256, gguf="Q2_K"),
    Format("Q3_K", "int3", 16, "int6", multiple=256, gguf="Q3_K"),
    Format("Q4_K", "uint4", 32, "uint6", multiple=256, gguf="Q4_K"),
    Format("Q5_K", "uint5", 32, "uint6", multiple=256, gguf="Q5_K"),
    Format("Q6_K", "int6", 16, "int8", multiple=256, gguf="Q6_K"),
)  # fmt: skip
FORMATS = {record.name: record for record in _RECORDS}
