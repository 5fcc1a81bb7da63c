"""The C kernels as functions of tensors. They take raw pointers, so every shape and type is checked here first."""

from __future__ import annotations

import concurrent.futures
import ctypes
import functools
import math
from collections.abc import Callable
from ctypes import c_double, c_int64, c_uint, c_void_p
from typing import TypeVar

import torch

from ..encodings import Encoding, value_range, value_table
from ..floats import E4M3
from ..operands import LowRank, Rows, RowScaled
from ..packing import row_bytes
from ..reference import Geometry
from ..spec import Matrix

Tensor = torch.Tensor

DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
_CPU = torch.device("cpu")
_INT8, _OFFSET, _UNSIGNED, _FP8, _TABLE, _FP4, _GRID = range(7)

# The arguments before the number of threads: p for a pointer, i an integer, w a weight and r a result.
_SIGNATURES = {
    "quantize_rows": "piiiiipppp",
    "quantize_pixels": "piiiipp",
    "decode": "wpi",
    "row_scaled": "wppp",
    "gemv": "wrpii",
    "gemm": "wrpppi",
    "scale_sums": "pppppppiiii",
}

T = TypeVar("T")


def _fields(kind: type[T], names: str) -> list[tuple[str, type[T]]]:
    return [(name, kind) for name in names.split()]


class _Weight(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "codes scale zero values outer scale_values"),
        *_fields(c_int64, "rows columns row_bytes group groups bits kind scale_dtype span direct"),
        *_fields(c_int64, "flip mantissa exponent_bias last_finite"),
        *_fields(c_double, "low high"),
    )


class _Result(ctypes.Structure):
    _fields_ = (*_fields(c_void_p, "out bias left up"), *_fields(c_int64, "rank dtype"))


def reads(kind: Encoding, scale_dtype: torch.dtype) -> bool:
    return kind.bits <= 8 and kind.kind != "codebook" and (scale_dtype in DTYPES or kind.kind == "grid")


def serves(matrix: Matrix) -> bool:
    """Whether the kernels can read this weight."""
    same = matrix.zero is None or matrix.zero.dtype == matrix.scale.dtype
    return reads(matrix.encoding, matrix.scale.dtype) and same and matrix.rows > 0


def _address(tensor: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype) -> int | None:
    if tensor is None:
        return None
    if tensor.shape != shape or tensor.dtype != dtype or not tensor.is_cpu or not tensor.is_contiguous():
        found = f"{tensor.dtype} {tuple(tensor.shape)} with strides {tensor.stride()} on {tensor.device}"
        raise RuntimeError(f"A CPU kernel needs a contiguous {dtype} {shape} tensor on the CPU, but got {found}.")
    return tensor.data_ptr()


def _rows_address(x: Tensor, columns: int) -> int:
    if x.shape[1] != columns or not x.is_cpu or (x.stride(1) != 1 and columns > 1):
        found = f"{tuple(x.shape)} with strides {x.stride()} on {x.device}"
        raise RuntimeError(f"A CPU kernel needs contiguous rows of {columns} on the CPU, but got {found}.")
    return x.data_ptr()


@functools.cache
def _meaning(kind: Encoding) -> tuple[Tensor, int, tuple[float, ...]]:
    """The value of each code, the C kind, and the last fields of a weight."""
    values, layout = value_table(kind.name, _CPU), (0, 0, 0)
    if kind.kind == "fp8":
        mantissa = 3 if "e4m3" in kind.name else 2
        layout = (mantissa, 1 - round(math.log2(values[1 << mantissa])), int(values[:128].argmax()))
    other = _FP4 if kind.signed and kind.bits == 4 else _TABLE
    kinds = {"int": _OFFSET if kind.offset else _INT8, "uint": _UNSIGNED, "fp8": _FP8, "grid": _GRID}
    return values, kinds.get(kind.kind, other), (kind.flip, *layout, *value_range(kind.name))


def _weight(matrix: Matrix, taps: int = 1, zero_optional: bool = False) -> _Weight:
    kind, columns, codes, scale, zero, outer, levels = matrix
    (rows, groups), size = scale.shape, row_bytes(columns, kind.bits)
    stray = kind.signed if zero is not None else kind.has_zero_point and not zero_optional
    stray |= not (outer is None) == (levels is None) == (kind.kind != "grid")
    if columns % groups or (groups > 1 and groups % taps) or stray:
        raise RuntimeError(f"The scales {tuple(scale.shape)} do not fit a {kind.name} weight of {columns} columns.")
    values, code, rest = _meaning(kind)
    if levels is not None and kind.looks_up:
        values = levels if kind.bits == 4 else torch.cat([levels, levels])  # the kernels load 16
        _address(values, (16,), torch.float32)
    planes = [_address(plane, (rows, groups), scale.dtype) for plane in (scale, zero)]
    planes += [values.data_ptr(), _address(outer, (rows, 1), torch.float32)]
    planes.append(value_table(E4M3, _CPU).data_ptr() if scale.dtype == torch.uint8 else None)
    shape = (rows, columns, size, columns // groups, groups)
    form = (kind.bits, code, DTYPES.get(scale.dtype, 0), columns // taps, kind.integer and groups <= taps)
    weight = _Weight(_address(codes, (rows, size), torch.uint8), *planes, *shape, *form, *rest)
    weight.alive = values
    return weight


def _result(out: Tensor, bias: Tensor | None, low_rank: LowRank | None) -> _Result:
    (rows, columns), (left, up) = out.shape[:2], low_rank or (None, None)
    rank = 0 if left is None else left.shape[1]
    factors = _address(left, (rows, rank), out.dtype), _address(up, (columns, rank), out.dtype)
    return _Result(out.data_ptr(), _address(bias, (columns,), out.dtype), *factors, rank, DTYPES[out.dtype])


def _empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=_CPU)


def torch_launcher() -> Callable[..., object] | None:
    """The function that starts a team in torch's own OpenMP runtime; None if it has none that can be reached."""
    try:
        return ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (OSError, AttributeError):
        return None


@ctypes.CFUNCTYPE(None, ctypes.CFUNCTYPE(None, c_void_p), c_void_p, c_uint, c_uint)
def python_launcher(work: Callable[[int], None], data: int, threads: int, flags: int) -> None:
    """The same on Python's threads, which run side by side because ctypes releases the GIL."""
    with concurrent.futures.ThreadPoolExecutor(threads) as pool:
        for _ in range(threads):
            pool.submit(work, data)


class Kernels:
    """One loaded library. Inputs are not empty, and weights are ones that it `serves`."""

    def __init__(self, library: ctypes.CDLL) -> None:
        launcher = torch_launcher()
        self.threads = "torch's OpenMP threads" if launcher else "Python threads"
        library.quench_start.restype = ctypes.c_char_p
        self.variant: str = library.quench_start(launcher or python_launcher).decode()
        self._functions = {name: getattr(library, f"quench_{name}") for name in _SIGNATURES}
        types = {"p": c_void_p, "i": c_int64, "w": ctypes.POINTER(_Weight), "r": ctypes.POINTER(_Result)}
        for name, letters in _SIGNATURES.items():
            self._functions[name].argtypes = [types[letter] for letter in letters + "i"]

    def _call(self, name: str, *arguments: object) -> None:
        if self._functions[name](*arguments, torch.get_num_threads()):
            raise MemoryError(f"No memory is left for the scratch buffers of the CPU kernel {name}.")

    def quantize_rows(self, x: Tensor, hadamard: int, smooth: Tensor | None = None) -> Rows:
        count, columns = x.shape
        if hadamard and (columns % hadamard or abs(hadamard).bit_count() != 1):
            raise RuntimeError(f"Rows of {columns} cannot be rotated in blocks of {abs(hadamard)}.")
        rows = Rows(_empty(count, columns, dtype=torch.int8), _empty(count), _empty(count))
        source = _rows_address(x, columns), DTYPES[x.dtype], count, columns, x.stride(0)
        factors = _address(smooth, (columns,), torch.float32)
        self._call("quantize_rows", *source, hadamard, factors, *(part.data_ptr() for part in rows))
        return rows

    def decode(self, matrix: Matrix, dtype: torch.dtype) -> Tensor:
        out = _empty(matrix.rows, matrix.columns, dtype=dtype)
        weight = _weight(matrix, zero_optional=True)  # coded scales are unsigned and have none
        self._call("decode", weight, out.data_ptr(), DTYPES[dtype])
        return out

    def row_scaled(self, matrix: Matrix) -> RowScaled:
        weight = _weight(matrix)
        codes, scale, zero = (
            _empty(matrix.rows, matrix.columns, dtype=torch.int8),
            _empty(matrix.rows),
            _empty(matrix.rows),
        )
        self._call("row_scaled", weight, codes.data_ptr(), scale.data_ptr(), zero.data_ptr())
        return RowScaled(codes, scale, zero if weight.direct and weight.zero else None)

    def gemv(self, x: Tensor, matrix: Matrix, bias: Tensor | None, low_rank: LowRank | None) -> Tensor:
        out = _empty(len(x), matrix.rows, dtype=x.dtype)
        source = _rows_address(x, matrix.columns), len(x), x.stride(0)
        self._call("gemv", _weight(matrix), _result(out, bias, low_rank), *source)
        return out

    def gemm(
        self, rows: Rows, matrix: Matrix, bias: Tensor | None, low_rank: LowRank | None, dtype: torch.dtype
    ) -> Tensor:
        count = len(rows.codes)
        out = _empty(count, matrix.rows, dtype=dtype)
        source = (
            _address(rows.codes, (count, matrix.columns), torch.int8),
            _address(rows.scale, (count,), torch.float32),
        )
        self._call("gemm", _weight(matrix), _result(out, bias, low_rank), None, *source, count)
        return out

    def conv(self, x: Tensor, matrix: Matrix, bias: Tensor | None, geometry: Geometry) -> Tensor:
        (images, channels, *size), taps = x.shape, math.prod(geometry.kernel)
        if channels % 8 or channels * taps != matrix.columns or geometry.groups != 1 or not 1 <= len(size) <= 3:
            raise RuntimeError(f"Input {tuple(x.shape)} does not fit an int8 convolution of {matrix.columns} columns.")
        codes, scale = self._quantize_pixels(x)
        out = _empty(images, matrix.rows, *geometry.output_size(tuple(size)), dtype=x.dtype)
        sizes = zip((size, out.shape[2:], *geometry[:4]), (1, 1, 1, 1, 0, 1), strict=True)
        window = (c_int64 * 18)(*(n for given, unit in sizes for n in (unit, unit, *given)[-3:]))
        source = codes.data_ptr(), scale.data_ptr(), out.numel() // matrix.rows
        self._call("gemm", _weight(matrix, taps), _result(out, bias, None), window, *source)
        return out

    def _quantize_pixels(self, x: Tensor) -> tuple[Tensor, Tensor]:
        images, channels, area = len(x), x.shape[1], math.prod(x.shape[2:])
        if (pixels := x.movedim(1, -1)).is_contiguous():
            return self.quantize_rows(pixels.view(-1, channels), 0)[:2]
        x, codes, scale = x.contiguous(), _empty(images * area, channels, dtype=torch.int8), _empty(images * area)
        source = _address(x, x.shape, x.dtype), DTYPES[x.dtype], images, channels, area
        self._call("quantize_pixels", *source, codes.data_ptr(), scale.data_ptr())
        return codes, scale

    def scale_sums(self, out: Tensor, sums: Tensor, rows: Rows, weight: RowScaled, bias: Tensor | None) -> None:
        """Scale int32 `sums` into `out`, which may be a part of a wider result. Bias is fp32."""
        count, columns = out.shape
        by_row = [_address(part, (count,), torch.float32) for part in rows[1:]]
        by_column = [_address(part, (columns,), torch.float32) for part in (*weight[1:], bias)]
        target = _rows_address(out, columns), count, columns, out.stride(0), DTYPES[out.dtype]
        self._call("scale_sums", _address(sums, out.shape, torch.int32), *by_row, *by_column, *target)
