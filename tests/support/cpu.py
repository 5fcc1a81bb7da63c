"""Builds of the CPU kernels, and formulas in float64 to hold them against."""

import functools
import shutil

import pytest
import torch

from comfyui_quench.kernels.cpu import build
from comfyui_quench.kernels.cpu.backend import CpuBackend
from comfyui_quench.kernels.cpu.native import Kernels
from comfyui_quench.kernels.reference import Backend
from comfyui_quench.quant.fit import fit
from comfyui_quench.quant.formats import make_spec

CPU = torch.device("cpu")
REFERENCE = Backend(CPU)
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# Against float64: fp32 sums, or one rounding of the result, which errs by half a step at most.
BOUNDS = {torch.float32: 2e-6, torch.bfloat16: 2**-8, torch.float16: 2**-11}

# The emulated builds run the VNNI variants' logic, with 16 or 8 lanes, on a CPU that lacks the instructions.
FLAGS = {
    "native": (),
    "vnni512": ("-DQUENCH_EMULATE_VNNI=16", "-O1"),
    "vnni256": ("-DQUENCH_EMULATE_VNNI=8", "-O1"),
    "portable": ("-DQUENCH_PORTABLE", "-O1"),
}
BUILDS = ["native", "vnni512", *(pytest.param(name, marks=pytest.mark.slow) for name in ("vnni256", "portable"))]


def compiler():
    return next((found for found in build.compilers() if shutil.which(found[0])), None) or pytest.skip("no C compiler")


@functools.cache
def built(name="native", use_int_mm=False):
    return CpuBackend(CPU, Kernels(build.load(compiler(), FLAGS[name])), use_int_mm=use_int_mm)


def packed(name, shape, group=-1, scale_dtype=None):
    """The matrix of a random linear or conv weight whose rows differ in size and are off centre."""
    weight = (torch.randn(shape) + 0.3) * (torch.rand(shape[0], *[1] * (len(shape) - 1)) + 0.2)
    spec = make_spec(shape, "linear" if len(shape) == 2 else "conv", name, group)
    matrix = fit(weight, [spec]).segments[0].matrix
    if scale_dtype is None:
        return matrix
    zero = None if matrix.zero is None else matrix.zero.to(scale_dtype)
    return matrix._replace(scale=matrix.scale.to(scale_dtype), zero=zero)


def affine(x, weight, bias, low_rank):
    out = x.double() @ weight.double().t()
    if low_rank is not None:
        out += low_rank.left.double() @ low_rank.up.double().t()
    return out if bias is None else out + bias.double()


def int8_weight(matrix):
    codes, scale, zero = REFERENCE.row_scaled(matrix, torch.int8)
    return codes.double() * scale.double()[:, None] + (0 if zero is None else zero.double()[:, None])


def int8_product(rows, matrix, bias=None, low_rank=None):
    return affine(rows.codes.double() * rows.scale.double()[:, None], int8_weight(matrix), bias, low_rank)
