# mypy: allow-untyped-defs
"""One kernel for every `Prologue`: the steps are a constant, so the compiler unrolls them into straight code."""

import functools
import math
from collections.abc import Callable, Sequence

import torch
import triton
import triton.language as tl

from ..operands import InputFormat, Made
from ..prologue import MOST_INPUTS, MOST_KEPT, Prologue
from .launch import Launch, empty
from .quantize import magnitude, new_rows, power_of_two, rotated, rotation, round_codes, scale_for, target

Tensor = torch.Tensor


@triton.jit
def _step(
    NAME: tl.constexpr, A: tl.constexpr, B: tl.constexpr, C: tl.constexpr, D: tl.constexpr,
    values, inputs, heads, column, COLUMNS: tl.constexpr,
):  # fmt: skip
    """[1, BLOCK_K] or [1, 1]. Outside the columns that a value is for, it may be anything."""
    if NAME == "load":
        if C == 1:
            value = tl.load(inputs[A] + tl.zeros((1, 1), tl.int32)).to(tl.float32)
        else:
            inside = (column >= B) & (column < B + C)
            value = tl.load(inputs[A] + (column - B), inside, 0.0).to(tl.float32)
    elif NAME == "heads":
        own = column - B
        inside = (own >= 0) & (own < C)
        own = column + (D - B % D)  # never negative, and one head too far
        at = (own // D - (B // D + 1)).to(tl.int64) * heads[A] + own % D
        value = tl.load(inputs[A] + at, inside, 0.0).to(tl.float32)
    elif NAME == "constant":
        value = tl.full((1, 1), A, tl.float32)
    elif NAME == "add":
        value = values[A] + values[B]
    elif NAME == "sub":
        value = values[A] - values[B]
    elif NAME == "mul":
        value = values[A] * values[B]
    elif NAME == "div":
        value = values[A] / values[B]
    elif NAME == "cat":
        value = tl.where(column < D, values[A], values[B])
    elif NAME == "mean":
        value = tl.sum(tl.where(column < COLUMNS, values[A], 0.0), 1, keep_dims=True) * (1.0 / COLUMNS)
    elif NAME == "exp":
        value = tl.exp(values[A])
    elif NAME == "tanh":  # its absolute error is one fp32 rounding
        value = 1.0 - 2.0 / (tl.exp(2.0 * values[A]) + 1.0)
    elif NAME == "erf":
        value = tl.erf(values[A])
    elif NAME == "sigmoid":
        value = 1.0 / (1.0 + tl.exp(-values[A]))
    elif NAME == "rsqrt":
        value = tl.rsqrt(values[A])
    else:
        tl.static_assert(NAME == "relu")
        value = tl.where(values[A] < 0, 0.0, values[A])  # a maximum would drop a NaN
    return value


@triton.jit
def _store(out, value, row, column, wanted, COLUMNS: tl.constexpr):
    tl.store(out + row * COLUMNS + column, value.to(out.dtype.element_ty), (column < COLUMNS) & wanted)


@triton.jit(do_not_specialize=["floats", "count"])
def fused_quantize_kernel(
    x0, x1, x2, x3, x4, x5, x6, x7, kept0, kept1, out, codes, scales, totals, floats, count,
    b0, b1, b2, b3, b4, b5, b6, b7, r0, r1, r2, r3, r4, r5, r6, r7, h0, h1, h2, h3, h4, h5, h6, h7,
    STEPS: tl.constexpr, LENGTH: tl.constexpr, RESULT: tl.constexpr, KEPT: tl.constexpr, COLUMNS: tl.constexpr,
    LIMIT: tl.constexpr, LOWEST: tl.constexpr, STAGES: tl.constexpr, BY_FOURS: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """One of a batch's `count` rows. b, r and h are the inputs' strides. `out` is written if `floats` is not zero."""
    row = tl.program_id(0).to(tl.int64)
    b, r, column = row // count, row % count, tl.arange(0, BLOCK_K)[None, :]
    inputs = (
        x0 + b * b0 + r * r0, x1 + b * b1 + r * r1, x2 + b * b2 + r * r2, x3 + b * b3 + r * r3,
        x4 + b * b4 + r * r4, x5 + b * b5 + r * r5, x6 + b * b6 + r * r6, x7 + b * b7 + r * r7,
    )  # fmt: skip
    values = ()
    heads = (h0, h1, h2, h3, h4, h5, h6, h7)
    for at in tl.static_range(0, LENGTH, 5):
        values = values + (  # type: ignore[assignment]  # noqa: RUF005
            _step(
                tl.constexpr(STEPS[at]), STEPS[at + 1], STEPS[at + 2], STEPS[at + 3], STEPS[at + 4],
                values, inputs, heads, column, COLUMNS,
            ),
        )  # fmt: skip
    if kept0 is not None:
        _store(kept0, values[KEPT[0]], row, column, True, COLUMNS)
    if kept1 is not None:
        _store(kept1, values[KEPT[1]], row, column, True, COLUMNS)
    x = tl.where(column < COLUMNS, values[RESULT], 0.0)
    _store(out, x, row, column, floats != 0, COLUMNS)
    if codes is not None:
        x = rotated(x, STAGES, BY_FOURS)
        scale = scale_for(tl.max(magnitude(x), 1), LIMIT)
        code, value = round_codes(x / scale[:, None], LOWEST)
        _store(codes, code, row, column, True, COLUMNS)
        tl.store(scales + row + tl.zeros((1,), tl.int32), scale)
        if totals is not None:
            tl.store(totals + row + tl.zeros((1,), tl.int32), tl.sum(value, 1) * scale)


def prepare(
    prologue: Prologue, input_format: InputFormat | None, totals: bool
) -> Callable[[Sequence[Tensor], bool], Made]:
    """For inputs of the same dtypes in every call."""
    columns, dtype, block_k = prologue.columns, getattr(torch, prologue.dtype), power_of_two(prologue.columns)
    codes, hadamard = input_format or (torch.int8, 0)
    kept_dtypes, unkept = [getattr(torch, name) for _, name in prologue.kept], [None] * (MOST_KEPT - len(prologue.kept))
    flat = tuple(part for step in prologue.steps for part in (*step, 0, 0, 0)[:5])  # Triton 3.6 takes no nested names
    constants = dict(
        STEPS=flat, LENGTH=len(flat), RESULT=prologue.result,
        KEPT=(*(step for step, _ in prologue.kept), 0), COLUMNS=columns, BLOCK_K=block_k,
        num_warps=min(16, max(1, block_k // 512)), **target(codes), **rotation(hadamard),
    )  # fmt: skip

    @functools.lru_cache(64)
    def launch_for(*layouts: tuple[torch.Size, tuple[int, ...]]) -> tuple[Launch, tuple[int, ...], tuple[int, ...]]:
        """With the shape and the strides of a result."""
        lead, strides = layouts[prologue.like][0][: prologue.lead], dict[str, int]()
        for slot in range(MOST_INPUTS):
            shape, steps = layouts[slot] if slot < len(layouts) else ((), ())
            walked = [0, 0, 0, 0, *(step if size > 1 else 0 for size, step in zip(shape, steps, strict=True))]
            head = walked.pop(-2) if slot in prologue.by_heads else 0
            strides |= {f"b{slot}": walked[-3], f"r{slot}": walked[-2], f"h{slot}": head}
        launch = Launch(fused_quantize_kernel, {MOST_INPUTS + MOST_KEPT + 1: torch.uint8}, **strides, **constants)
        return launch, (*lead, columns), (*[lead[-1] * columns] * (len(lead) - 1), columns, 1)

    def run(inputs: Sequence[Tensor], floats: bool) -> Made:
        inputs = [x if not x.ndim or x.stride(-1) == 1 else x.contiguous() for x in inputs]
        launch, shape, strides = launch_for(*[(x.shape, x.stride()) for x in inputs])
        first, count = inputs[0], math.prod(shape[:-1])
        kept = [empty(first, shape, strides, kept_dtype) for kept_dtype in kept_dtypes]
        # Always a pointer, so that a LoRA, which needs the floats, compiles nothing.
        out = empty(first, shape, strides, dtype) if floats else empty(first, (0,), (1,), dtype)
        rows = input_format and new_rows(first, count, columns, codes, totals)
        written = (rows.codes, rows.scale, rows.total if totals else None) if rows else (None, None, None)
        spare = [first] * (MOST_INPUTS - len(inputs))
        launch(count, (*inputs, *spare, *kept, *unkept, out, *written), int(floats), shape[-2])
        return Made(out if floats else None, rows, kept)

    return run
