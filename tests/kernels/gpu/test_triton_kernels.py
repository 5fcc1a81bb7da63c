"""The Triton backend against the reference: on the GPU where there is one, else in the interpreter."""

import pytest
import torch

from comfyui_quench.kernels import dispatch, gpu, ops
from comfyui_quench.kernels.encodings import FP8_NAMES, encoding, value_table
from comfyui_quench.kernels.hadamard import rotate
from comfyui_quench.kernels.operands import LowRank, is_direct
from comfyui_quench.kernels.packing import pack
from comfyui_quench.kernels.reference import Backend, Geometry
from comfyui_quench.kernels.spec import Matrix, dump_specs
from comfyui_quench.quant.fit import fit
from comfyui_quench.quant.formats import WEIGHT_TYPES, make_spec
from support.gpu import (
    CAN_SCALE_ROWS,
    DEVICE,
    FLOATS,
    OLD_TRITON,
    REAL,
    ROUNDING,
    Pinned,
    assert_close,
    make_backend,
    make_matrix,
    matmul_candidates,
    moved,
    needs_triton,
    on_device,
)

pytestmark = needs_triton

CPU = torch.device("cpu")
REFERENCE = Backend(CPU)
CODES = [torch.int8, torch.float8_e4m3fn, torch.float8_e4m3fnuz]
# Columns and group: one scale a row at an odd length, groups that are no power of two, and groups across blocks.
LAYOUTS = [(77, -1), (120, 24), (640, 32)]
# All types are unpacked by the same code, so the fast tier multiplies by one of each kind.
FAST = ("int8", "uint8", "uint4", "int7", "uint1", "float8_e4m3fn")
TYPES = [pytest.param(name, marks=() if name in FAST else pytest.mark.slow) for name in (*WEIGHT_TYPES, "w4a4")]
FNUZ_CARD = pytest.param("gfx942", marks=pytest.mark.skipif(OLD_TRITON, reason="this interpreter has no fnuz type"))


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def low_rank_for(rows, outputs, rank, dtype):
    return LowRank(randn(rows, rank, dtype=dtype), randn(outputs, rank, dtype=dtype) / 4) if rank else None


def assert_nearest(codes, exact):
    """No value of the type is nearer, up to fp32 rounding. Ties may then go either way, so they are tested apart."""
    levels = value_table(str(codes.dtype).removeprefix("torch."), CPU).unique()
    above = torch.bucketize(exact.contiguous(), levels).clamp(1, len(levels) - 1)
    best = torch.minimum((levels[above] - exact).abs(), (levels[above - 1] - exact).abs())
    excess = ((codes.cpu().float() - exact).abs() - best).max().item()
    assert excess <= 2e-6 * levels[-1], f"a code is {excess} further than the nearest"


@pytest.mark.parametrize("codes", CODES)
@pytest.mark.parametrize(
    ("columns", "hadamard"), [(1, 0), (77, 0), (2100, 0), (1280, 256), (96, 32), (48, -16), (12, 4)]
)
@on_device
def test_quantize_rows(codes, columns, hadamard):
    for dtype in FLOATS if codes == torch.int8 else FLOATS[-1:]:
        x = (randn(3, columns + 5) * torch.tensor([[1e-3], [1.0], [900.0]], device=DEVICE)).to(dtype)[:, 2:-3]
        rows, expected = (
            make_backend().quantize_rows(x, codes, hadamard),
            REFERENCE.quantize_rows(x.cpu(), codes, hadamard),
        )
        assert rows.codes.dtype == codes and rows.codes.is_contiguous()
        assert_close(rows.scale.cpu() / expected.scale, torch.ones(3), 1e-6)
        assert_nearest(rows.codes, rotate(x.cpu(), hadamard).float() / expected.scale[:, None])
        torch.testing.assert_close(rows.total / rows.scale, rows.codes.float().sum(1), rtol=1e-5, atol=0.05)


@pytest.mark.parametrize(("columns", "hadamard"), [(1280, 256), (96, 32), (48, -16)])
@on_device
def test_rotating_float_activations(columns, hadamard):
    backend = make_backend()
    for dtype, factors in zip(FLOATS, (None, randn(columns), None), strict=False):
        x = randn(3, columns + 5, dtype=dtype)[:, 2:-3]
        out = backend.rotator(columns, dtype, hadamard, factors is not None)(x, factors)
        assert out.dtype == dtype and backend.tuner.ops[-1] == "rotate"
        assert_close(out, rotate(x if factors is None else x * factors, hadamard).cpu(), ROUNDING[dtype])


@pytest.mark.parametrize("codes", CODES)
@on_device
def test_every_value_and_tie_rounds_as_torch_does(codes):
    levels = value_table(str(codes).removeprefix("torch."), CPU).unique()
    levels = levels[levels >= -levels[-1]]  # so the scale is exactly one
    ties = (levels[1:] + levels[:-1]) / 2
    x = torch.cat([levels, ties, ties * (1 + 1e-6), ties * (1 - 1e-6), torch.tensor([-1e-30])])[None]
    rows = make_backend().quantize_rows(x.to(DEVICE), codes, 0)
    assert rows.scale.item() == 1
    assert torch.equal(rows.codes.cpu().float(), (x.round() if codes == torch.int8 else x).to(codes).float())


@pytest.mark.parametrize("hadamard", [0, 16])
@pytest.mark.parametrize("codes", ["int8", "fp8"])
@on_device
def test_nan_and_infinity_stay_visible_in_their_own_rows(codes, hadamard):
    backend, x, matrix = make_backend(), randn(5, 48), make_matrix((9, 48), "uint4", 16)
    x[0, 47], x[1, 3], x[2, 20], x[3] = torch.nan, torch.inf, -torch.inf, 0
    rows = backend.quantize_rows(x, torch.int8 if codes == "int8" else backend.fp8_dtype, hadamard)
    for out in (backend.matmul(rows, matrix, None, None, x.dtype).out, backend.float_matmul(x, matrix, None, None).out):
        assert not out[:3].isfinite().any() and not out[3].any() and out[4].isfinite().all()


@pytest.mark.parametrize("name", [*WEIGHT_TYPES, "w4a4"])
@on_device
def test_decode_and_unpack(name):
    backend = make_backend()
    for (columns, group), dtype, fp8 in zip(LAYOUTS, FLOATS, CODES[1:] * 2, strict=False):
        matrix = make_matrix((5, columns), name, group)
        exact = REFERENCE.decode(moved(matrix, CPU), torch.float32)
        assert_close(backend.decode(matrix, dtype), exact.to(dtype), ROUNDING[dtype] / 10)
        for codes in (torch.int8, fp8):
            weight, expected = backend.row_scaled(matrix, codes), REFERENCE.row_scaled(moved(matrix, CPU), codes)
            assert_close(weight.scale, expected.scale, 1e-6)
            assert (weight.zero is None) == (expected.zero is None)
            if is_direct(matrix, codes):
                assert torch.equal(weight.codes.cpu().float(), expected.codes.float())
            else:
                assert_nearest(weight.codes, exact / expected.scale[:, None])
            if expected.zero is not None:
                assert_close(weight.zero, expected.zero, 1e-5)
    assert {"decode", "row_scaled"} == set(backend.tuner.ops)


@pytest.mark.parametrize(
    "name", [*FP8_NAMES, "int8", "uint8", "int7", "float6_e3m2fn", "float4_e1m3fnu", "float8_e7m0fn"]
)
@on_device
def test_every_code_decodes_to_its_table_value(name):
    kind, backend = encoding(name), make_backend()
    codes = pack(torch.arange(2**kind.bits)[None], kind.bits)
    scale = torch.ones(1, 1, dtype=torch.float16)
    matrix = moved(Matrix(kind, 2**kind.bits, codes, scale, None), DEVICE)
    assert torch.equal(backend.decode(matrix, torch.float32)[0].cpu(), value_table(name, CPU))
    assert backend.tuner.ops == ["decode"]


@pytest.mark.parametrize("name", ["int8", "uint4"])
@on_device
def test_a_convolutions_weight_is_decoded_in_torchs_order(name):
    backend, weight = make_backend(), torch.randn(5, 72, 3, 3)
    packed = fit(weight, [make_spec(weight.shape, "conv", name)])
    found = backend.decode_conv(packed.to(DEVICE).segments[0].matrix, torch.float32, 9).view(weight.shape)
    assert_close(found, packed.decode(), 1e-6)
    assert_close(found, weight, 0.1)
    assert backend.tuner.ops == ["decode"]


def float_result(x, matrix, bias, low_rank):
    out = x.cpu().double() @ REFERENCE.decode(moved(matrix, CPU), x.dtype).double().t()
    if low_rank is not None:
        out += low_rank.left.cpu().double() @ low_rank.up.cpu().double().t()
    return out if bias is None else out + bias.cpu()


@pytest.mark.parametrize("name", TYPES)
@on_device
def test_float_matmul(name):
    backend = make_backend()
    cases = [(1, 0, FLOATS[0]), (19, 5, FLOATS[-1]), (2, 0, FLOATS[1]), (33, 5, FLOATS[0]), (130, 24, FLOATS[1])]
    for (count, rank, dtype), (columns, group) in zip(
        cases, [*LAYOUTS[:2], (256, 32), LAYOUTS[0], (80, 16)], strict=True
    ):
        x, matrix = randn(count, columns + 1, dtype=dtype)[:, 1:], make_matrix((19, columns), name, group)
        arguments = (x, matrix, randn(19, dtype=dtype) if rank else None, low_rank_for(count, 19, rank, dtype))
        ran = backend.float_matmul(*arguments)
        assert ran[1:] == ("weight_only_triton", None) and ran.out.dtype == dtype
        assert_close(ran.out, float_result(*arguments), ROUNDING[dtype])


def check_matmul(backend, count, matrix, codes, dtype, rank):
    """The expected result starts from the backend's own rounded operands, which the tests above hold to account."""
    rows = backend.quantize_rows(randn(count, matrix.columns) + 0.2, codes, 0)
    weight, low_rank = moved(backend.row_scaled(matrix, codes), CPU), low_rank_for(count, matrix.rows, rank, dtype)
    bias = randn(matrix.rows, dtype=dtype) if rank else None
    decoded = weight.codes.double() * weight.scale[:, None] + (0 if weight.zero is None else weight.zero[:, None])
    expected = (rows.codes.cpu().double() * rows.scale.cpu()[:, None]) @ decoded.t()
    if rank:
        expected += low_rank.left.cpu().double() @ low_rank.up.cpu().double().t() + bias.cpu()
    ran = backend.matmul(rows, matrix, bias, low_rank, dtype)
    assert ran.out.dtype == dtype and ran.out.is_contiguous()
    # fp8 matrix instructions keep about 14 bits of each partial sum.
    assert_close(ran.out, expected, ROUNDING[dtype] + (5e-4 if REAL and codes != torch.int8 else 0))
    return ran


@pytest.mark.parametrize("name", TYPES)
@on_device
def test_matmul(name):
    backend = make_backend()
    for (columns, group), dtype, rank in zip(LAYOUTS[:2], (FLOATS[0], FLOATS[-1]), (3, 20), strict=True):
        ran = check_matmul(backend, 33, make_matrix((11, columns), name, group), torch.int8, dtype, rank)
        assert ran[1:] == ("int8_int_mm" if backend.why_no_dot() else "int8_triton", None)


@pytest.mark.parametrize("name", [name for name in TYPES if name.values[0] != "int8"])
@on_device
def test_a_matmul_that_unpacks_on_its_way_equals_one_on_the_unpacked_weight(name):
    backend = make_backend()
    for codes, (columns, group), dtype in ((torch.int8, (80, -1), FLOATS[0]), (torch.int8, (144, 24), FLOATS[-1]),
                                           (backend.fp8_dtype, (96, 32), FLOATS[1])):  # fmt: skip
        kernel = "int8_triton_packed" if codes == torch.int8 else "fp8_triton_packed"
        if not any(found.startswith(kernel) for found in matmul_candidates(backend, codes, dtype, columns, "uint4")):
            pytest.skip(f"this card does not use {kernel}")
        backend.tuner = Pinned(kernel)
        if name in FP8_NAMES and codes == torch.int8:  # its rows are read for their peaks first
            kernel = "int8_triton"
        assert check_matmul(backend, 33, make_matrix((67, columns), name, group), codes, dtype, 5).kernel == kernel


@pytest.mark.parametrize("arch", ["real"] if REAL else ["sm_89", "sm_90", "gfx1030", "gfx1201", FNUZ_CARD])
@pytest.mark.parametrize("activations", ["int8", "fp8"])
@on_device
def test_every_matmul_candidate(arch, activations):
    backend = make_backend(arch)
    if backend.refusal(activations):
        assert not matmul_candidates(backend, backend.fp8_dtype, FLOATS[-1], 144)
        return
    codes, name = (torch.int8, "uint8") if activations == "int8" else (backend.fp8_dtype, "float8_e4m3fn")
    for candidate in matmul_candidates(backend, codes, FLOATS[-1], 144, name):
        if candidate == "fp8_scaled_mm" and not CAN_SCALE_ROWS:
            continue
        backend.tuner = Pinned(candidate)
        ran = check_matmul(backend, 35, make_matrix((21, 144), name), codes, FLOATS[-1], 40)
        assert candidate.startswith(ran.kernel)


@pytest.mark.parametrize("contiguous", [False, True])
@on_device
def test_tiles_cover_the_output_in_grouped_order(contiguous):
    """Ten row blocks make a whole group and a short one."""
    backend = make_backend("gfx1030")
    backend.contiguous = contiguous
    check_matmul(backend, 64 * 9 + 1, make_matrix((70, 32), "int8"), torch.int8, torch.float16, 0)


@pytest.mark.parametrize(
    ("name", "group", "shape", "size", "stride", "padding", "dilation"),
    [
        ("int8", 0, (5, 16, 3, 3), (7, 6), (1, 1), (1, 1), (1, 1)),
        ("uint8", 0, (130, 80, 2, 1), (9, 17), (2, 1), (0, 2), (3, 1)),
        ("uint4", 8, (7, 24, 3), (11,), (2,), (3,), (2,)),
        ("int7", 0, (3, 8, 2, 3, 2), (3, 5, 4), (1, 2, 1), (1, 0, 1), (1, 1, 2)),
        ("float8_e4m3fn", 0, (4, 16, 1, 1), (1, 1), (1, 1), (0, 0), (1, 1)),
    ],
)
@on_device
def test_conv(name, group, shape, size, stride, padding, dilation):
    backend, matrix = make_backend(), make_matrix(shape, name, group, "conv")
    geometry = Geometry(shape[2:], stride, padding, dilation, 1)
    x, bias = randn(2, shape[1], *size), randn(shape[0])
    if name == "uint8":
        x, bias = x.contiguous(memory_format=torch.channels_last), None
    ran = backend.int8_conv(x, matrix, bias, geometry)
    assert ran.out.is_contiguous()
    if backend._why_no_conv():
        pytest.skip(ran.reason)
    # A card's division may turn a tie, so the reference is given the backend's own rounding.
    reference = Backend(CPU)
    reference.quantize_rows = lambda x, *how: moved(backend.quantize_rows(x.to(DEVICE), *how), CPU)
    reference.row_scaled = lambda matrix, codes: moved(backend.row_scaled(moved(matrix, DEVICE), codes), CPU)
    assert ran[1:] == ("int8_conv_triton", None)
    assert_close(ran.out, reference.int8_conv(x.cpu(), moved(matrix, CPU), moved(bias, CPU), geometry).out, 2e-6)


@on_device
def test_a_nan_pixel_reaches_only_the_outputs_that_see_it():
    x, geometry = randn(1, 16, 5, 5), Geometry((3, 3), (1, 1), (1, 1), (1, 1), 1)
    x[0, 9, 0, 0] = torch.nan  # the pixel that padding reads
    out = make_backend().int8_conv(x, make_matrix((4, 16, 3, 3), "uint8", kind="conv"), None, geometry).out
    assert out[..., :2, :2].isnan().all() and out.isnan().sum() == 4 * 4


@pytest.mark.parametrize("name", ["codebook3", "int12", "float6_e3m2fn_nosub"])
@on_device
def test_rare_encodings_fall_back_by_name(name):
    kind, backend, x = encoding(name), make_backend(), randn(3, 32)
    scale = torch.rand(6, 2, *([8] if kind.kind == "codebook" else []))
    matrix = moved(Matrix(kind, 32, pack(torch.randint(2**kind.bits, (6, 32)), kind.bits), scale, None), DEVICE)
    ran = backend.float_matmul(x, matrix, None, None)
    assert ran.kernel == "weight_only_torch" and name in ran.reason
    assert_close(ran.out, float_result(x, matrix, None, None), 2e-6)
    assert name in check_matmul(backend, 3, matrix, torch.int8, torch.float32, 0).reason


@pytest.mark.parametrize(("count", "activations", "bound"), [(3, "int8", 1e-5), (33, "int8", 0.02), (33, "fp8", 0.05)])
@on_device
def test_the_linear_op_with_rotation_low_rank_and_the_real_tuner(count, activations, bound):
    """The bounds are those of rounding activations and weights once more: 0.7% each in int8 and 2.7% in fp8."""
    backend = make_backend("sm_89", tuned=True)
    if backend.refusal(activations):
        pytest.skip("this card has no fp8")
    weight = fit(torch.randn(24, 64), [make_spec((24, 64), "linear", "uint4", 32, svd_rank=4, hadamard=True)])
    x, bias = randn(count, 64), randn(24)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dispatch, "backend_for", lambda device: backend)
        patch.setattr(ops, "backend_for", lambda device: backend)
        patch.setattr(gpu.tuning, "BUCKET_ROWS", (32, 33))
        patch.setattr(gpu.tuning, "best_times", lambda device, calls: range(len(calls)))
        patch.setattr(gpu.trials, "_ROWS", 33)
        out = ops.linear(x, [], weight.to(DEVICE).planes, bias, None, dump_specs(weight.specs), activations, "")
    assert_close(out, x.cpu() @ weight.decode().t() + bias.cpu(), bound)
    assert backend.tuner._orders and not backend.tuner._failures, backend.tuner._failures


@pytest.mark.parametrize("name", ["uint3", "int8", "uint8", "float8_e5m2"])
@on_device
def test_the_kernels_pass_their_own_trials(name):
    """A trial that a right kernel failed would cost every user the fast path."""
    backend, dtype = make_backend(tuned=True), FLOATS[-1]
    matrix = make_matrix((4, 16, 2), name, kind="conv")
    ran = backend.int8_conv(randn(1, 16, 5, dtype=dtype), matrix, None, Geometry((2,), (2,), (3,), (1,), 1))
    backend.decode(matrix, dtype)
    backend.row_scaled(matrix, torch.float8_e4m3fnuz)
    assert ran.reason == backend._why_no_conv() and not backend.tuner._failures, backend.tuner._failures


@on_device
def test_a_new_backend_passes_its_probe_and_times_what_auto_asks_for():
    with pytest.MonkeyPatch.context() as patch:
        if not REAL:
            patch.setattr(gpu.Card, "of", lambda device: gpu.Card("simulated", "sm_86"))
            patch.setattr(gpu.backend, "AUTO_SHAPE", (32, 32, 32))
            patch.setattr(gpu.backend, "AUTO_CONV", (16, 4))
            patch.setattr(gpu.backend, "best_times", lambda device, calls: (1.0, 2.0))
            patch.setenv("SDNQ_USE_TRITON_MM", "1")
            patch.setattr(gpu.trials, "_ROWS", 33)
            patch.setattr(gpu.tuning, "BUCKET_ROWS", (32, 33))
            patch.setattr(gpu.tuning, "best_times", lambda device, calls: range(len(calls)))
        backend = gpu.create_backend(DEVICE)
        assert backend.name == "triton" and backend.triton_problem is None, backend.triton_problem
        verdict = backend.why_not_auto("int8")
        assert "could not be timed" not in (verdict or "") if REAL else "0.50x" in verdict, verdict
        verdict = backend.why_not_auto_conv()
        assert "could not be timed" not in (verdict or "") if REAL else "convolution ran at 0.50x" in verdict, verdict


@pytest.mark.slow
@on_device
def test_a_row_that_starts_beyond_two_to_the_31_elements():
    """The 4 GB between the rows are never touched."""
    x = torch.empty(2**31 + 64, dtype=torch.float16, device=DEVICE).as_strided((3, 64), (2**30, 1))
    x.copy_(randn(3, 64))
    rows, expected = (make_backend().quantize_rows(one, torch.int8, 0) for one in (x, x.contiguous()))
    assert all(map(torch.equal, rows, expected))


@pytest.mark.gpu
@pytest.mark.slow
def test_rows_beyond_two_to_the_31_elements():
    if torch.cuda.mem_get_info(DEVICE)[0] < 13 << 30:
        pytest.skip("needs 13 GB on the card")
    backend, matrix = make_backend(), make_matrix((1024, 1024), "int8")
    x = randn(64, 1024, dtype=torch.float16).repeat(2**15 + 1, 1)
    rows = backend.quantize_rows(x, torch.int8, 0)
    del x
    for candidate in matmul_candidates(backend, torch.int8, torch.float16, 1024):
        backend.tuner = Pinned(candidate)
        out = backend.matmul(rows, matrix, None, None, torch.float16).out
        assert out[:64].any() and torch.equal(out[-64:], out[:64])
        del out
