"""Formats with coded scales or a grid, on every backend. tests/quant/checkpoint checks their decoding."""

import pytest
import torch

from comfyui_quench.kernels import ops
from comfyui_quench.kernels.floats import E4M3
from comfyui_quench.kernels.formats import FORMATS
from comfyui_quench.kernels.operands import Rows
from comfyui_quench.kernels.spec import Segment, Spec, dump_specs, format_of
from comfyui_quench.quant.packed import PackedWeight
from support import error
from support.cpu import BUILDS, CPU, REFERENCE, built, int8_product
from support.formats import CODED, random_weight
from support.gpu import DEVICE, make_backend, moved, needs_triton, on_device

GRIDS = ["w3a8", "w4a8", "w5a8", "w6a8"]
VARIANTS = [(name, {}) for name in CODED] + [("w4a8", dict(group=4)), ("w4a8", dict(group=64, scale_dtype="float32"))]


@pytest.mark.parametrize("name", FORMATS)
def test_a_spec_leads_back_to_its_record(name):
    assert format_of(Spec.of(FORMATS[name], (8, 512))) is FORMATS[name]


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize(("name", "changes"), VARIANTS)
def test_the_cpu_kernels(build, name, changes):
    backend, (segment,) = built(build), random_weight(name, (37, 3328), **changes).segments
    matrix, x = segment.matrix_by(backend.decode), torch.randn(33, 3328)
    exact = REFERENCE.decode(segment.matrix, torch.float32)
    assert torch.equal(backend.decode(matrix, torch.float32), exact)
    rows = backend.quantize_rows(x, torch.int8, 0)
    ran = backend.matmul(rows, matrix, None, None, torch.float32)
    assert ran.kernel.startswith("int8_cpu") and error(ran.out, int8_product(rows, matrix)) < 2e-6
    for few in (1, 2, 5):
        ran = backend.float_matmul(x[:few], matrix, None, None)
        assert ran.kernel == "weight_only_cpu" and error(ran.out, x[:few].double() @ exact.double().t()) < 2e-6


@needs_triton
@pytest.mark.parametrize(("name", "changes"), VARIANTS)
@on_device
def test_the_triton_kernels(name, changes):
    backend, weight = make_backend(), random_weight(name, (19, 256), **changes)
    matrix, plain = weight.to(DEVICE).segments[0].matrix_by(backend.decode), weight.segments[0].matrix
    exact, x = REFERENCE.decode(plain, torch.float32), torch.randn(33, 256)
    assert error(backend.decode(matrix, torch.float32).cpu(), exact) < 1e-7
    rows = REFERENCE.quantize_rows(x, torch.int8, 0)
    for prefix in ("int8_triton:", "int8_triton_packed"):
        backend.tuner.prefix = prefix
        ran = backend.matmul(moved(rows, DEVICE), matrix, None, None, torch.float32)
        assert ran.reason is None and error(ran.out.cpu(), int8_product(rows, plain)) < 2e-3  # ties differ
    assert ran.kernel == ("int8_triton" if matrix.encoding.kind == "fp8" else "int8_triton_packed")
    ran = backend.float_matmul(x[:2].to(DEVICE), matrix, None, None)
    assert ran.kernel == "weight_only_triton" and error(ran.out.cpu(), x[:2] @ exact.t()) < 1e-5


@pytest.mark.parametrize("name", GRIDS)
def test_a_grid_enters_the_int8_matmul_with_no_second_rounding(name):
    matrix = random_weight(name, (9, 512)).segments[0].matrix
    for backend in (REFERENCE, built()):
        codes, scale, _ = backend.row_scaled(matrix, torch.int8)
        assert error(codes * scale[:, None], REFERENCE.decode(matrix, torch.float32)) < 2e-7


@pytest.mark.parametrize("name", CODED)
def test_the_op_and_cuts(name):
    weight, x = random_weight(name, (40, 512), smooth=True), torch.randn(40, 512)
    dense = weight.decode()
    out = ops.linear(x, [], weight.planes, None, None, dump_specs(weight.specs), "int8", "")
    assert error(out, x @ dense.t()) < 0.03
    joined = PackedWeight.join([weight.rows(30, 40), weight.rows(3, 30)])
    assert len(joined.segments) == 1 and error(joined.decode(), torch.cat([dense[30:], dense[3:30]])) < 1e-6
    assert error(weight.columns(256, 512).decode(), dense[:, 256:]) < 1e-6


def test_grids_with_other_levels_are_joined_as_segments():
    parts = [random_weight("w4a8", (4, 256), seed) for seed in (1, 2)]
    assert error(PackedWeight.join(parts).decode(), torch.cat([part.decode() for part in parts])) < 1e-6


def check_small_values(backend, device):
    """One scale for the tensor, set by a weight of 100 deviations in its first row."""
    weight = torch.randn(16, 3200)
    weight[0, 0] = 100
    planes = {
        "codes": (weight * 4.48).to(torch.float8_e4m3fn).view(torch.uint8),
        "scale": torch.full((16, 1), 1 / 4.48),
    }
    matrix = Segment(Spec(E4M3, "linear", (16, 3200), 3200), planes).matrix
    rows = Rows(*REFERENCE.quantize_rows(torch.randn(32, 3200), torch.int8, 0))
    out = backend.matmul(moved(rows, device), moved(matrix, device), None, None, torch.float32).out.cpu()
    expected = (rows.codes * rows.scale[:, None]) @ REFERENCE.decode(matrix, torch.float32).t()
    assert error(out[:, 1:], expected[:, 1:]) < 0.012


def test_scaled_fp8_keeps_its_small_values_on_the_int8_matmul():
    for backend in (REFERENCE, built(), built(use_int_mm=True)):
        check_small_values(backend, CPU)


@needs_triton
@on_device
def test_the_same_in_triton():
    check_small_values(make_backend(), DEVICE)
