"""The algorithms on GPUs: results in the interpreter or on a card, machine code, and each simulated card's path."""

import re

import pytest
import torch
from torch._subclasses import FakeTensorMode

from comfyui_quench.kernels import dispatch, switches
from comfyui_quench.kernels.gpu import library, probe, trials
from comfyui_quench.kernels.gpu.backend import GpuBackend
from comfyui_quench.kernels.gpu.card import Card
from comfyui_quench.kernels.layer import Layer
from comfyui_quench.kernels.operands import LowRank
from comfyui_quench.kernels.reference import Backend
from comfyui_quench.kernels.spec import Segment
from comfyui_quench.quant.algorithms import algorithm_spec
from support.algorithms import NAMES, OWN_ACTIVATIONS, packed_as, trained_like, uneven
from support.gpu import DEVICE, REAL, ROUNDING, Pinned, assert_close, make_backend, moved, needs_triton, on_device
from support.gpu_targets import TARGETS, assert_fit, compiling, empty

pytestmark = needs_triton

CPU = torch.device("cpu")
REFERENCE = Backend(CPU)
BLOCKS = {"FP8_BLOCK_SCALES": "fp8_block", "NVFP4": "nvfp4"}
slow = pytest.mark.slow


def backend_with(name, **options):
    backend = make_backend("sm_120", **options)
    if lack := backend.lacks(BLOCKS[name]):
        pytest.skip(lack)
    return backend


def block_candidates(backend, spec, dtype):
    return backend.candidates(Layer.stored_as(spec, BLOCKS[spec.algorithm], dtype, False))


def blank(spec, make=empty):
    return Segment(spec, {name: make(*shape, dtype=dtype) for name, (shape, dtype) in spec.planes.items()})


@pytest.mark.parametrize(("columns", "dtype"), [(48, torch.float32), (1040, torch.bfloat16)])
@on_device
def test_rounding_to_nvfp4(columns, dtype):
    x, spec = uneven(8, columns + 16).to(dtype)[:, :columns], algorithm_spec("NVFP4", (1, columns), "linear")[0]
    x[1], x[2, 16:32], x[3, 5], x[4, 6] = 0, x[2, 16:32] * 3e-5, torch.nan, torch.inf
    x[5] = 0
    x[5, :17] = torch.tensor(
        [6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -6, -0.25, -0.75, -1.25, -1.75, -2.5, -3.5, -5, 2688]
    )
    found, expected = (side.quantize_blocks(x.to(side.device), spec) for side in (make_backend(), REFERENCE))
    found, expected = (REFERENCE.decode(moved(rows.matrix, CPU), torch.float32) for rows in (found, expected))
    assert not found[3:5].isfinite().any()
    assert found[5, :8].tolist() == [6, 0, 1, 1, 2, 2, 4, 4], "ties go to even"
    finite = [0, 1, 2, 5, 6, 7]
    assert_close(found[finite], expected[finite], 2e-2 if REAL else 0)  # a card divides less exactly


@pytest.mark.parametrize("hadamard", [0, 16])
@on_device
def test_smoothing_inside_the_rounding_kernel(hadamard):
    x, smooth = uneven(5, 1104).bfloat16(), torch.rand(1104) + 0.1
    found = make_backend().quantize_rows(x.to(DEVICE), torch.int8, hadamard, smooth.to(DEVICE))
    expected = REFERENCE.quantize_rows(x.float() * smooth, torch.int8, hadamard)
    assert_close(found.codes, expected.codes, 2e-3)
    assert_close(found.scale, expected.scale, 1e-6)


@pytest.mark.parametrize(
    ("name", "shape", "dtype"),
    [
        ("FP8_BLOCK_SCALES", (200, 256), torch.bfloat16),
        ("FP8_BLOCK_SCALES", (136, 144), torch.float32),
        ("FP8_BLOCK_SCALES", (33, 77), torch.float16),
        ("NVFP4", (136, 512), torch.float16),
        ("NVFP4", (33, 80), torch.float32),
    ],
)
@on_device
def test_every_block_matmul_candidate(name, shape, dtype):
    backend, whole = backend_with(name), packed_as(name, trained_like(shape[0] + 3, shape[1]))
    x, bias = uneven(70, shape[1]).to(dtype), torch.randn(shape[0], dtype=dtype)
    low_rank = LowRank(torch.randn(70, 5, dtype=dtype), torch.randn(shape[0], 5, dtype=dtype))
    for packed, extras in ((whole.rows(0, shape[0]), (bias, low_rank)), (whole.rows(3, shape[0] + 3), (None, None))):
        expected = REFERENCE.block_matmul(x, packed.segments[0], *extras, torch.float32).out
        for candidate in block_candidates(backend, packed.specs[0], dtype):
            if REAL or "triton" in candidate:
                backend.tuner, weight = Pinned(candidate), packed.to(DEVICE).segments[0]
                ran = backend.block_matmul(x.to(DEVICE), weight, *(moved(part, DEVICE) for part in extras), dtype)
                assert ran.kernel == candidate.split(":")[0] and ran.reason is None and ran.out.dtype == dtype
                assert_close(ran.out, expected, max(ROUNDING[dtype], 2e-2 * REAL))


@pytest.mark.parametrize("name", BLOCKS)
@on_device
def test_the_check_before_first_use_passes_a_right_kernel_and_drops_a_wrong_one(name):
    backend, x = backend_with(name, tuned=True), uneven(32, 128).to(DEVICE)
    weight = packed_as(name, trained_like(16, 128)).to(DEVICE).segments[0]
    key, right = next(iter(block_candidates(backend, weight.spec, x.dtype).items()))
    backend.candidates = lambda _: {key: right}
    assert backend.block_matmul(x, weight, None, None, x.dtype)[1:] == (f"{BLOCKS[name]}_triton", None)
    backend = backend_with(name, tuned=True)
    table, wrong = backend.candidates, {"wrong": lambda *arguments: right(*arguments) * 1.05}
    backend.candidates = lambda layer: wrong if layer.spec else table(layer)
    ran = backend.block_matmul(x, weight, None, None, x.dtype)
    assert ran.kernel == "weight_only_triton" and f"{name} runs with float activations here: wrong failed" in ran.reason
    assert_close(ran.out, x @ backend.decode(weight.matrix, x.dtype).t(), 1e-3)


def test_torchs_fp4_matmul_gets_what_it_documents(monkeypatch):
    """The card is simulated: comfy-kitchen decodes the operands as cuBLAS would, and a fake tensor checks the sizes."""
    kitchen = pytest.importorskip("comfy_kitchen.backends.eager.quantization")
    scaled_mm = torch._scaled_mm

    def simulated(left, right, left_scale, right_scale, out_dtype):
        with FakeTensorMode():
            given = left, right, left_scale, right_scale
            scaled_mm(*(torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="cuda") for t in given))
        left, right = (
            kitchen.dequantize_nvfp4(codes.view(torch.uint8), torch.ones(()), scale, torch.float32, hi_first=False)
            for codes, scale in ((left, left_scale), (right.t(), right_scale))
        )
        return (left @ right.t()).to(out_dtype)

    monkeypatch.setattr(torch, "_scaled_mm", simulated)
    monkeypatch.setattr(library, "CHUNK", 1)
    spec = algorithm_spec("NVFP4", (133, 80), "linear")[0]
    trial = trials.for_layer(REFERENCE, Layer.stored_as(spec, "nvfp4", torch.bfloat16, True))
    assert trial.agrees(library.nvfp4_mm(*trial.arguments, torch.bfloat16, finish=library.finish))


FP4 = r"kind::mxf4nvf4\.block_scale"
CASES = [("NVFP4", arch, FP4) for arch in ("sm_120", "sm_100")]
CASES += [("FP8_BLOCK_SCALES", arch, TARGETS[arch].fp8) for arch in ("sm_89", "sm_90", "sm_100", "sm_120", "gfx1201")]


@pytest.mark.parametrize(
    ("name", "arch", "instruction"), [pytest.param(*case, marks=() if case is CASES[0] else slow) for case in CASES]
)
def test_machine_code(name, arch, instruction):
    with compiling(arch) as (backend, built):
        backend.triton_mm = True
        weight = blank(algorithm_spec(name, (3072, 3072), "linear")[0])
        backend.block_matmul(empty(4096, 3072), weight, empty(3072), None, torch.bfloat16)
        first = len(built)
        for count, rank in ((77, 4), (100_001, 48)):  # on AMD, Triton builds apart for tensors over 2 GB
            low_rank = LowRank(empty(count, rank), empty(3072, rank))
            backend.block_matmul(empty(count, 3072), weight, empty(3072), low_rank, torch.bfloat16)
        assert len(built) == first, "no row count and no rank compiles anything new"
    assert_fit(built, arch)
    matmuls = [one for one in built if one.name == f"{BLOCKS[name]}_kernel"]
    assert len(matmuls) == len(block_candidates(backend, weight.spec, torch.bfloat16))
    for one in matmuls:
        assert re.search(instruction, one.code)
        assert "ptx" not in one.kernel.asm or "cp.async.cg" in one.code
        assert not re.findall(r"arith\.muli .* : tensor<(?:\d+x1|1x\d+)xi32>", one.kernel.asm["ttir"])


@slow
@pytest.mark.parametrize(("name", "arch", "instruction"), CASES)
def test_machine_code_at_odd_sizes(name, arch, instruction):
    with compiling(arch) as (backend, built):
        backend.triton_mm = True
        for shape, dtype in (((201, 320), torch.float16), ((201, 112 if name == "NVFP4" else 77), torch.float32)):
            weight = blank(algorithm_spec(name, shape, "linear")[0])
            backend.block_matmul(empty(77, shape[1], dtype=dtype), weight, None, None, dtype)
    assert_fit(built, arch)


@pytest.mark.parametrize("arch", [pytest.param(arch, marks=() if arch == "sm_86" else slow) for arch in TARGETS])
def test_the_fallbacks_build_for_every_card(arch):
    with compiling(arch) as (backend, built):
        backend.quantize_rows(empty(4096, 3072), torch.int8, 0, empty(3072, dtype=torch.float32))
        for name in BLOCKS:
            matrix = blank(algorithm_spec(name, (3072, 3072), "linear")[0]).matrix
            backend.float_matmul(empty(1, 3072), matrix, None, None)
    assert_fit(built, arch)
    assert not any("f8E" in one.kernel.asm["ttir"] for one in built)


@pytest.mark.parametrize(
    ("arch", "triton", "expected"),
    [
        ("sm_120", True, "fp8 fp8_block nvfp4 float fp8 int8"),
        ("sm_100", True, "fp8 fp8_block nvfp4 float fp8 int8"),
        ("sm_120", False, "fp8 float float float fp8 int8"),
        ("sm_90", True, "fp8 fp8_block float float fp8 int8"),
        ("sm_89", True, "fp8 fp8_block float float fp8 int8"),
        ("gfx1201", True, "fp8 fp8_block float float fp8 int8"),
        ("gfx942", True, "fp8 float float float fp8 int8"),
        ("sm_86", True, "float float float float int8 int8"),
        ("sm_75", True, "float float float float int8 int8"),
        ("gfx1100", True, "float float float float int8 int8"),
        ("gfx1030", True, "float float float float float float"),
    ],
)
def test_what_each_card_runs_and_that_every_fallback_is_named(arch, triton, expected, monkeypatch):
    from comfyui_quench.kernels.gpu.triton_backend import TritonBackend

    for switch in switches.ALL:
        monkeypatch.delenv(switch, raising=False)
    card, missing = Card("simulated", arch), probe.Problem("Triton is not installed", "Install it")
    backend = TritonBackend(CPU, card) if triton else GpuBackend(CPU, card, missing)
    monkeypatch.setattr(dispatch, "backend_for", lambda device: backend)
    for name, wanted, own in zip(NAMES, expected.split(), OWN_ACTIVATIONS.values(), strict=True):
        activations, reason = dispatch.activations_of(CPU, "auto", algorithm_spec(name, (128, 128), "linear")[0])
        assert activations == wanted
        assert reason is None if wanted == own else reason.startswith(f"{name} runs with {wanted} activations here: ")
