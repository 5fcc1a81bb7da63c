"""Each of the 19 types: its size, its error, and the meaning of its scales."""

import numpy as np
import pytest
import torch
from torch import nn

from comfyui_quench import quantize
from comfyui_quench.kernels.encodings import encoding
from comfyui_quench.kernels.packing import unpack
from comfyui_quench.quant.fit import fit, refit
from comfyui_quench.quant.formats import WEIGHT_TYPES, make_spec
from support import error

# Gaussian weights in groups of 64, whose largest magnitude is near 2.6 and whose range is near 4.7. A step of s gives
# an error of s / sqrt(12); a float type with m mantissa bits gives about 0.21 / 2**m. The best even spacing of
# 2, 3 and 4 levels gives 0.60, 0.44 and 0.34.
BOUNDS = (
    {f"int{b}": 1.05 * 2.6 / (2 ** (b - 1) - 1) / 12**0.5 for b in range(3, 9)}
    | {f"uint{b}": 1.05 * 4.7 / (2**b - 1) / 12**0.5 for b in range(3, 9)}
    | {"uint1": 0.62, "uint2": 0.35, "int2": 0.5}
    | {"float8_e4m3fn": 0.027, "float8_e4m3fnuz": 0.027, "float8_e5m2": 0.054, "float8_e5m2fnuz": 0.054}
)


def packed(weight, dtype, kind="linear", **options):
    return fit(weight, [make_spec(tuple(weight.shape), kind, dtype, **options)])


def test_there_are_nineteen_and_bool_is_uint1():
    assert sorted(BOUNDS) == sorted(WEIGHT_TYPES) and len(WEIGHT_TYPES) == 19
    layer = nn.Linear(64, 64)
    assert torch.equal(quantize(layer, "bool").weight_codes, quantize(layer, "uint1").weight_codes)


@pytest.mark.parametrize("dtype", WEIGHT_TYPES)
def test_true_width_and_error_bound(dtype):
    weight = torch.randn(128, 512) * 1e-7  # small enough that an fp16 scale would underflow
    result = packed(weight, dtype, group_size=64)
    assert result.segments[0].planes["codes"].nbytes * 8 == weight.numel() * encoding(dtype).bits
    assert BOUNDS[dtype] * 0.75 < error(result.decode(), weight) < BOUNDS[dtype]


@pytest.mark.parametrize("dtype", WEIGHT_TYPES)
def test_scale_and_zero_point_mean_what_they_do_in_sdnq(dtype):
    weight = torch.randn(24, 100) + 0.3
    result = packed(weight, dtype, group_size=-1)
    planes, bits, w = result.segments[0].planes, encoding(dtype).bits, weight.double().numpy()
    codes = unpack(planes["codes"], bits, 100)
    if dtype.startswith("uint"):
        zero, scale, values = w.min(1, keepdims=True), np.ptp(w, axis=1, keepdims=True) / (2**bits - 1), codes
    elif dtype.startswith("int"):
        zero, scale = 0, np.abs(w).max(1, keepdims=True) / (2 ** (bits - 1) - 1)
        values = codes.view(torch.int8) if bits == 8 else codes.int() - 2 ** (bits - 1)
    else:
        zero, scale = 0, np.abs(w).max(1, keepdims=True) / torch.finfo(getattr(torch, dtype)).max
        values = codes.view(getattr(torch, dtype))
    if bits <= 2:  # these are fitted, not set by the extremes
        scale, zero = planes["scale"].numpy(), np.asarray(planes.get("zero", 0))
    np.testing.assert_allclose(planes["scale"], scale, rtol=1e-6)
    np.testing.assert_allclose(planes.get("zero", 0), zero, rtol=1e-6)
    assert error(result.decode(), torch.from_numpy(values.double().numpy() * scale + zero)) < 1e-6


def test_fewer_bits_mean_fewer_bytes():
    for prefix, lowest in (("int", 2), ("uint", 1)):
        sizes = [make_spec((3072, 3072), "linear", f"{prefix}{bits}").nbytes for bits in range(lowest, 9)]
        assert sizes == sorted(set(sizes))


@pytest.mark.parametrize("dtype", WEIGHT_TYPES)
def test_zero_constant_and_huge_rows_stay_finite(dtype):
    weight = torch.randn(4, 128)
    weight[0], weight[1], weight[2] = 0, -0.5, weight[2] * 1e30
    decoded = packed(weight, dtype).decode()
    assert decoded.isfinite().all() and not decoded[0].any()
    assert error(decoded[1], weight[1]) < 0.004


def test_the_low_rank_term_absorbs_structure_and_repeats_exactly():
    weight = torch.randn(192, 8) @ torch.randn(8, 256) + torch.randn(192, 256) * 0.3
    state = torch.get_rng_state()
    first, second = (packed(weight, "uint4", svd_rank=8).decode() for _ in range(2))
    assert torch.equal(first, second) and torch.equal(state, torch.get_rng_state())
    assert error(first, weight) < 0.15 * error(packed(weight, "uint4").decode(), weight)


def test_rotation_tames_outliers_in_weights_and_activations():
    layer, x = nn.Linear(512, 64), torch.randn(64, 512)
    layer.weight.data[:, 7] *= 40
    x[:, 100] *= 40
    plain, rotated = (error(quantize(layer, matmul="int8", hadamard=on)(x), layer(x)) for on in (False, True))
    assert rotated < 0.3 * plain


@pytest.mark.parametrize("dtype", ["int8", "uint4", "float8_e4m3fn"])
@pytest.mark.parametrize("hadamard", [False, True])
def test_rounding_again_keeps_small_changes_and_adds_little_to_large_ones(dtype, hadamard):
    weight = torch.randn(512, 1024)
    first = packed(weight, dtype, hadamard=hadamard)
    base = first.decode()
    noise = (base - weight).std()
    small, large = torch.randn_like(base) * noise / 2, torch.randn_like(base) * noise * 30
    change = refit(base + small, first, seed=1).decode() - base
    assert 0.95 < (change * small).sum() / small.square().sum() < 1.05
    merged = refit(base + large, first, seed=1)
    assert merged.specs == first.specs
    assert error(merged.decode(), base + large) < 1.15 * error(
        packed(base + large, dtype, hadamard=hadamard).decode(), base + large
    )
