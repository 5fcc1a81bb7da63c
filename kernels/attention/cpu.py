"""Quench's attention on a CPU: attention.c as a function of tensors."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from pathlib import Path

import torch

from ...errors import QuenchError
from ..cpu import build
from ..cpu.native import DTYPES, python_launcher, torch_launcher
from .kernel import AttentionKernel, Declined, Inputs, Tensor, dense_rows, length_refusal

SOURCE = Path(__file__).with_name("attention.c")
FEW_TOKENS = 16
_WIDEST = 1 << 14  # beyond it, rounding errors could lengthen a vector of codes past the room left for them


class _View(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("strides", ctypes.c_int64 * 3))


class _Problem(ctypes.Structure):
    _fields_ = (
        *((name, _View) for name in ("q", "k", "v", "mask")),
        ("out", ctypes.c_void_p),
        ("sizes", ctypes.c_int64 * 8),
        ("scale", ctypes.c_double),
    )


class CpuAttention(AttentionKernel):
    bound = 5e-3  # the rounding of a result to bfloat16, and a little more

    def __init__(self, compiler: Sequence[str], flags: Sequence[str] = ()) -> None:
        library = build.load(compiler, flags, SOURCE)
        library.quench_start.restype = ctypes.c_char_p
        self.name = f"int16_cpu_{library.quench_start(torch_launcher() or python_launcher).decode()}"
        self._attend = library.quench_attend
        self._attend.argtypes = [ctypes.POINTER(_Problem), ctypes.c_int64]

    def refusal(self, x: Inputs) -> str | None:
        if x.q.dtype not in DTYPES:
            return f"it does not take {str(x.q.dtype).removeprefix('torch.')}"
        if x.q.shape[3] > _WIDEST:
            return f"it takes heads up to {_WIDEST} wide, not {x.q.shape[3]}"
        return length_refusal(x, FEW_TOKENS)

    def __call__(self, x: Inputs) -> Tensor:
        q, k, v, mask = *map(dense_rows, x[:3]), x.additive_mask()
        (batches, heads, queries, width), (_, key_heads, keys, value_width) = q.shape, v.shape
        out = q.new_empty((batches, queries, heads, value_width))
        views = [_View() if t is None else _View(t.data_ptr(), t.stride()[:3]) for t in (q, k, v, mask)]
        sizes = batches, heads, key_heads, queries, keys, width, value_width, DTYPES[q.dtype]
        if self._attend(_Problem(*views, out.data_ptr(), sizes, x.scale), torch.get_num_threads()):
            raise MemoryError("No memory is left for the rounded keys and values of the CPU attention kernel.")
        return out


def create(device: torch.device) -> CpuAttention:
    causes = []
    for compiler in build.compilers():
        try:
            return CpuAttention(compiler)
        except QuenchError as error:
            causes.append(str(error))
    raise Declined(f"its CPU kernel is not built: {build.explained(causes)}")
