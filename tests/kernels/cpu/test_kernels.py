"""Each build of the C kernels against the reference and against formulas in float64."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from comfyui_quench.kernels.cpu import probes
from comfyui_quench.kernels.operands import LowRank, Rows
from comfyui_quench.kernels.reference import Geometry, by_tap
from comfyui_quench.quant.formats import WEIGHT_TYPES
from support import error
from support.cpu import BOUNDS, BUILDS, DTYPES, REFERENCE, affine, built, int8_product, int8_weight, packed

MINIFLOATS = ("float6_e3m2fn", "float4_e2m1fn", "float8_e4m4fnu", "float3_e1m2fnu")


@pytest.fixture(scope="module", params=BUILDS)
def backend(request):
    return built(request.param)


def extras(count, width, rank, dtype):
    low_rank = LowRank(torch.randn(count, rank).to(dtype), torch.randn(width, rank).to(dtype)) if rank else None
    return torch.randn(width).to(dtype), low_rank


def check_linear(backend, matrix, count, rank, dtype):
    x = torch.randn(count, matrix.columns + 5).to(dtype)[:, 3:-2]  # rows with gaps, and not aligned
    bias, low_rank = extras(count, matrix.rows, rank, dtype)
    rows = backend.quantize_rows(x, torch.int8, 0)
    assert all(map(torch.equal, rows, REFERENCE.quantize_rows(x, torch.int8, 0)))
    ran = backend.matmul(rows, matrix, bias, low_rank, dtype)
    assert ran.kernel.startswith("int8_cpu") and ran.reason is None
    assert ran.out.dtype == dtype and ran.out.is_contiguous()
    assert error(ran.out, int8_product(rows, matrix, bias, low_rank)) < BOUNDS[dtype]
    weight = REFERENCE.decode(matrix, torch.float32)
    for few in {1, min(count, 2), min(count, 31)}:
        part = low_rank and LowRank(low_rank.left[:few], low_rank.up)
        ran = backend.float_matmul(x[:few], matrix, bias, part)
        assert ran.kernel == "weight_only_cpu" and ran.out.dtype == dtype
        assert error(ran.out, affine(x[:few], weight, bias, part)) < BOUNDS[dtype]


@pytest.mark.parametrize("name", [*WEIGHT_TYPES, "w4a4", *MINIFLOATS])
def test_every_bit_pattern_decodes_and_rounds_as_in_the_reference(backend, name):
    shapes = [(301, 1), (192, 3), (90, 5), (35, 7), (3400, 17)]  # columns and groups
    for (columns, groups), dtype in zip(shapes, DTYPES * 2, strict=False):
        matrix = probes.matrix(name, 9, columns, groups, dtype)
        for wanted in DTYPES:
            assert torch.equal(backend.decode(matrix, wanted), REFERENCE.decode(matrix, wanted))
        found, expected = backend.row_scaled(matrix, torch.int8), REFERENCE.row_scaled(matrix, torch.int8)
        assert all(a is b or torch.equal(a, b) for a, b in zip(found, expected, strict=True))


@pytest.mark.parametrize("name", [*WEIGHT_TYPES, "w4a4", MINIFLOATS[0]])
def test_matmuls_of_every_type(backend, name):
    for index, (columns, group) in enumerate([(203, -1), (192, 64), (90, 18)]):
        matrix = packed(name, (71, columns), group, DTYPES[index - len(name) % 3])
        check_linear(backend, matrix, 37, 5 * index, DTYPES[index])
        check_linear(backend, matrix, 7, 0, torch.float32)


@given(
    st.sampled_from(WEIGHT_TYPES),
    st.integers(1, 110),
    st.integers(20, 300),
    st.integers(1, 70),
    st.integers(1, 9),
    st.sampled_from([0, 1, 16, 33]),
    st.sampled_from(DTYPES),
)
def test_any_size(backend, name, count, width, group, groups, rank, dtype):
    torch.manual_seed(0)
    check_linear(backend, packed(name, (width, group * groups), group), count, rank, dtype)


@pytest.mark.parametrize(
    ("name", "count", "columns", "width", "group"),
    [
        ("int8", 13, 7001, 20, -1),  # several blocks of depth
        ("uint6", 103, 3100, 9, -1),
        ("uint4", 7, 6500, 20, 100),  # groups that straddle the blocks
        ("int5", 7, 6272, 20, 128),
        ("uint8", 2100, 24, 5, -1),  # several tasks down
        ("int8", 3, 1, 1, -1),
    ],
)
def test_sizes_beyond_one_block(backend, name, count, columns, width, group):
    check_linear(backend, packed(name, (width, columns), group), count, 3, torch.float32)


@pytest.mark.parametrize("columns", [64, 3072, 140_000])
def test_the_largest_codes_neither_saturate_nor_overflow(backend, columns):
    matrix = probes.matrix("int8", 3, columns)
    matrix.codes.view(torch.int8).copy_(torch.tensor([[-128], [127], [-127]]))
    codes = torch.tensor([[127], [-127]], dtype=torch.int8).repeat(1, columns)
    rows = Rows(codes, torch.ones(2), codes.float().sum(1))
    out = backend.matmul(rows, matrix._replace(scale=torch.ones(3, 1)), None, None, torch.float32).out
    exact = torch.outer(torch.tensor([127, -127]), torch.tensor([-128, 127, -127])) * columns
    assert error(out, exact) < (1e-12 if columns == 64 else 2e-6)


@pytest.mark.parametrize("size", [2, 4, 8, 16, 32, 64, 128, 256, -4, -16, -256])
def test_rotation_is_fused_into_rounding(backend, size):
    x = torch.randn(9, 3 * abs(size))
    found, expected = backend.quantize_rows(x, torch.int8, size), REFERENCE.quantize_rows(x, torch.int8, size)
    assert error(found.scale, expected.scale) < 1e-6
    steps = (found.codes.int() - expected.codes.int()).abs()  # a value at a tie may fall either way
    assert steps.max() <= 1 and steps.sum() <= 1
    assert error(found.total, found.codes.float().sum(1) * found.scale) < 1e-6


def test_zero_tiny_and_huge_rows_round_as_in_the_reference(backend):
    x = torch.randn(4, 50) * torch.tensor([[0.0], [1e-41], [1e-37], [1e37]])
    assert all(map(torch.equal, backend.quantize_rows(x, torch.int8, 0), REFERENCE.quantize_rows(x, torch.int8, 0)))


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_value_that_is_not_finite_spoils_its_own_results_only(backend, bad, dtype):
    matrix, x = packed("uint4", (21, 44), 11), torch.randn(9, 44).to(dtype)
    x[1, 43] = x[7, 0] = bad
    spoiled = ~x.isfinite().all(1, keepdim=True).expand(9, 21)
    for rotation in (0, 4):
        out = backend.matmul(backend.quantize_rows(x, torch.int8, rotation), matrix, None, None, dtype).out
        assert torch.equal(~out.isfinite(), spoiled)
    for count in (2, 9):
        out = backend.float_matmul(x[:count], packed("int8", (21, 44)), None, None).out
        assert torch.equal(~out.isfinite(), spoiled[:count])
    image = torch.randn(1, 8, 6, 6).to(dtype)
    image[0, 5, 0, 2] = bad
    out = backend.int8_conv(image, packed("int8", (4, 8, 3, 3)), None, Geometry((3, 3), (1, 1), (1, 1), (1, 1), 1)).out
    reached = torch.zeros_like(out, dtype=torch.bool)
    reached[:, :, :2, 1:4] = True
    assert torch.equal(~out.isfinite(), reached)


def check_conv(backend, matrix, x, geometry):
    bias, pixels = torch.randn(matrix.rows).to(x.dtype), x.movedim(1, -1)
    rows = REFERENCE.quantize_rows(pixels.reshape(-1, x.shape[1]), torch.int8, 0)
    rounded = (rows.codes.double() * rows.scale.double()[:, None]).view(pixels.shape).movedim(-1, 1)
    weight = int8_weight(by_tap(matrix, math.prod(geometry.kernel))).view(matrix.rows, *geometry.kernel, -1)
    expected = getattr(F, f"conv{x.ndim - 2}d")(rounded, weight.movedim(-1, 1), bias.double(), *geometry[1:])
    ran = backend.int8_conv(x, matrix, bias, geometry)
    assert ran.kernel.startswith("int8_conv_cpu") and ran.out.dtype == x.dtype and ran.out.is_contiguous()
    assert error(ran.out, expected) < BOUNDS[x.dtype]


@pytest.mark.parametrize("name", WEIGHT_TYPES)
def test_convolution_of_every_type(backend, name):
    geometry = Geometry((3, 3), (1, 1), (1, 1), (1, 1), 1)
    for channels, group in ((8, -1), (24, -1), (48, 16)):  # a scale for each row, each tap, and each part of a tap
        check_conv(backend, packed(name, (19, channels, 3, 3), group), torch.randn(2, channels, 5, 7), geometry)


_AXIS = st.tuples(st.integers(1, 4), st.integers(1, 3), st.integers(0, 3), st.integers(1, 2), st.integers(0, 8))


@given(
    st.lists(_AXIS, min_size=1, max_size=3),
    st.sampled_from(["int8", "uint4", "uint7"]),
    st.integers(1, 3),
    st.sampled_from([8, 16, 40, 72]),
    st.integers(20, 80),
    st.sampled_from(DTYPES),
    st.sampled_from(["planar", "channels last", "strided"]),
)
def test_any_convolution(backend, axes, name, images, channels, width, dtype, layout):
    torch.manual_seed(0)
    *window, spare = zip(*axes, strict=True)
    size = [max(1, d * (k - 1) + 1 - 2 * p) + extra for k, _, p, d, extra in zip(*window, spare, strict=True)]
    x = torch.randn(images, channels, *size).to(dtype)
    if layout == "channels last":
        x = x.movedim(1, -1).contiguous().movedim(-1, 1)
    elif layout == "strided":
        x = x.repeat_interleave(2, -1)[..., ::2]
    check_conv(backend, packed(name, (width, channels, *window[0]), 0), x, Geometry(*window, 1))


@pytest.mark.parametrize(("channels", "kernel", "length"), [(3200, 2, 9), (640, 9, 130), (8, 3, 2300)])
def test_convolutions_beyond_one_block(backend, channels, kernel, length):
    geometry = Geometry((kernel,), (1,), (1,), (1,), 1)
    check_conv(backend, packed("uint8", (9, channels, kernel)), torch.randn(2, channels, length), geometry)


@pytest.mark.parametrize(("columns", "dtype"), list(zip((5, 203, 192), DTYPES, strict=True)))
def test_smoothing_inside_the_rounding(backend, columns, dtype):
    x, smooth = torch.randn(9, columns).to(dtype), torch.rand(columns) + 0.1
    expected = REFERENCE.quantize_rows(x.float() * smooth, torch.int8, 0)
    assert all(map(torch.equal, backend.quantize_rows(x, torch.int8, 0, smooth), expected))
