"""Each algorithm against someone else's implementation: its weights, its smoothing and its activations."""

import pytest
import torch
import torch.nn.functional as F

from comfyui_quench.kernels import floats
from comfyui_quench.kernels.packing import unpack
from support import error
from support.algorithms import linear, packed_as, trained_like, uneven

pytest.importorskip("torchao")

from torchao.prototype.awq.core import AWQObserver
from torchao.prototype.custom_fp_utils import _f32_to_floatx_unpacked
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
from torchao.prototype.smoothquant.core import SmoothQuantObserver
from torchao.quantization import (
    Float8Tensor,
    IntxWeightOnlyConfig,
    MappingType,
    PerBlock,
    PerGroup,
    PerRow,
    PerTensor,
)
from torchao.quantization import quant_primitives as affine

EXACT = 1e-6
TIES = 2e-3  # the references multiply by an inverse where we divide, so a few ties go the other way


def fp8(x, granularity):
    return Float8Tensor.from_hp(x, granularity=granularity).dequantize()


def nvfp4(x):
    return NVFP4Tensor.to_nvfp4(x, per_tensor_scale=per_tensor_amax_to_scale(x.abs().max())).dequantize(torch.float32)


def int8_by_rows(x):
    block = (1, x.shape[1])
    scale, zero = affine.choose_qparams_affine(x, MappingType.SYMMETRIC, block, torch.int8, -127, 127)
    codes = affine.quantize_affine(x, block, scale, zero, torch.int8, -127, 127)
    return affine.dequantize_affine(codes, block, scale, zero, torch.int8, -127, 127)


def uint4_by_groups(x):
    block = (1, 128)
    scale, zero = affine._choose_qparams_affine_tinygemm(x, MappingType.ASYMMETRIC, block, torch.uint8, 0, 15)
    codes = affine._quantize_affine_tinygemm(x, block, scale, zero, torch.uint8, 0, 15)
    return affine._dequantize_affine_tinygemm(codes, block, scale, zero, torch.uint8, 0, 15)


def test_rounding_to_narrow_floats_is_bit_exact_ties_included():
    grid = torch.arange(2**16, dtype=torch.int32).to(torch.int16).view(torch.bfloat16).float()
    grid = grid[grid.isfinite() & (grid != 0)]
    expected = grid.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
    assert torch.equal(floats.encode(grid, floats.E4M3), expected)
    assert torch.equal(floats.encode(grid, floats.E2M1), _f32_to_floatx_unpacked(grid, 2, 1))


def test_fp8():
    weight, x = trained_like(200, 384), uneven(40, 384)
    packed, expected = packed_as("FP8", weight), fp8(weight, PerTensor())
    assert error(packed.decode(), expected) < EXACT
    assert error(linear(x, packed, "fp8"), fp8(x, PerRow()) @ expected.t()) < TIES


@pytest.mark.parametrize("shape", [(256, 384), (200, 320), (130, 96)])
def test_fp8_block_scales(shape):
    weight, x = trained_like(*shape), uneven(40, shape[1])
    packed = packed_as("FP8_BLOCK_SCALES", weight)
    whole = F.pad(weight, (0, -shape[1] % 128, 0, -shape[0] % 128))
    expected = fp8(whole, PerBlock([128, 128]))[: shape[0], : shape[1]]
    assert error(packed.decode(), expected) < EXACT
    group = {384: 128, 320: 64, 96: 96}[shape[1]]
    assert error(linear(x, packed, "fp8_block"), fp8(x, PerBlock([1, group])) @ expected.t()) < TIES
    assert torch.equal(linear(x, packed, "fp8"), linear(x, packed, "fp8_block"))
    assert packed.nbytes == weight.numel() + 4 * 2 * shape[1] // group


def test_nvfp4():
    weight, x = trained_like(128, 320), uneven(32, 320)
    packed, expected = packed_as("NVFP4", weight), nvfp4(weight)
    assert error(packed.decode(), expected) < EXACT
    tokens = torch.cat([nvfp4(row) for row in x.split(1)])
    assert error(linear(x, packed, "nvfp4"), tokens @ expected.t()) < TIES < error(tokens, x) / 10
    assert packed.nbytes == weight.numel() * 4.5 / 8 + 4 * len(weight)


def test_nvfp4_has_the_bytes_of_comfy_kitchen():
    kitchen = pytest.importorskip("comfy_kitchen.backends.eager.quantization")
    from comfyui_quench.kernels.gpu.library import swizzled

    weight = trained_like(200, 336)
    weight[5], weight[7, :32] = 0, weight[7, :32] * 1e-4  # scales that are zero, and subnormal
    planes = packed_as("NVFP4", weight).segments[0].planes
    codes, scales = kitchen.quantize_nvfp4(weight, weight.abs().max() / (448 * 6), hi_first=False)
    ours, theirs = (floats.values_of(unpack(part, 4, 336), floats.E2M1) for part in (planes["codes"], codes))
    assert torch.equal(ours, theirs)
    assert torch.equal(swizzled(planes["scale"]).view(torch.uint8), scales.view(torch.uint8).flatten())


def test_smoothquant():
    weight, seen, x = trained_like(96, 384), uneven(256, 384), uneven(40, 384)
    observer = SmoothQuantObserver(weight)
    observer(seen)
    factors = observer.calculate_qparams()[0]
    packed, expected = packed_as("W8A8_SQ_PER_CHANNEL", weight, seen), int8_by_rows(weight * factors)
    assert error(packed.decode(), expected / factors) < TIES / 10
    out = linear(x, packed, "int8")
    assert error(out, int8_by_rows(x / factors) @ expected.t()) < TIES / 10
    assert error(out, x @ weight.t()) < error(int8_by_rows(x) @ int8_by_rows(weight).t(), x @ weight.t()) / 2


@pytest.mark.parametrize("name", ["W4A16_AWQ", "W4A8_AWQ"])
def test_awq(name):
    weight, seen, x = trained_like(192, 384), uneven(256, 384), uneven(64, 384)
    config = IntxWeightOnlyConfig(torch.int4, PerGroup(128), MappingType.ASYMMETRIC)
    observer = AWQObserver(weight, None, config)
    observer(seen, None)
    factors, packed = observer.calculate_qparams(), packed_as(name, weight, seen)
    smooth = packed.segments[0].planes["smooth"]
    ratio = smooth * factors
    assert error(ratio, ratio.mean().expand(384)) < 1e-5, "the same exponent, up to a common factor"
    exact = x @ weight.t()
    theirs, plain = (error(x / s @ uint4_by_groups(weight * s).t(), exact) for s in (factors, 1.0))
    assert error(linear(x, packed, "float"), exact) < min(1.03 * theirs, 0.6 * plain)
    if name == "W4A8_AWQ":  # the decoded weight is rounded to the matmul's type, which moves it by far less than a step
        rounded = fp8(x * smooth, PerRow()) @ fp8(packed.decode() / smooth, PerRow()).t()
        assert error(linear(x, packed, "fp8"), exact) < 1.03 * error(rounded, exact)
