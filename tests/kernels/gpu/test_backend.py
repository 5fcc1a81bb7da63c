"""Which path a card gets, and torch's own matmuls. Cards are simulated, with CPU tensors or fake CUDA ones."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode

from comfyui_quench import QuenchError
from comfyui_quench.kernels import dispatch, switches
from comfyui_quench.kernels.encodings import encoding
from comfyui_quench.kernels.gpu import backend as backend_module
from comfyui_quench.kernels.gpu import kitchen, library, probe, trials, tuning
from comfyui_quench.kernels.gpu.backend import GpuBackend
from comfyui_quench.kernels.gpu.card import Card
from comfyui_quench.kernels.gpu.random_inputs import Random
from comfyui_quench.kernels.layer import Layer
from comfyui_quench.kernels.operands import LowRank, Rows
from comfyui_quench.kernels.reference import Backend, Geometry
from support import ROOT
from support.gpu import (
    CAN_SCALE_ROWS,
    DEVICE,
    REAL,
    ROUNDING,
    Pinned,
    assert_close,
    make_matrix,
    matmul_candidates,
    needs_triton,
)

CPU = torch.device("cpu")
E4M3 = torch.float8_e4m3fn
MISSING = probe.Problem("Triton is not installed", "Install it")


@pytest.fixture(autouse=True)
def _clean(monkeypatch, tmp_path):
    monkeypatch.setenv("QUENCH_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(backend_module, "AUTO_SHAPE", (32, 32, 32))
    monkeypatch.setattr(tuning, "BUCKET_ROWS", (32, 64))
    for name in switches.ALL:
        monkeypatch.delenv(name, raising=False)


def without_triton(arch):
    return GpuBackend(CPU, Card("simulated", arch), MISSING)


def with_triton(arch):
    from comfyui_quench.kernels.gpu.triton_backend import TritonBackend

    return TritonBackend(CPU, Card("simulated", arch))


def kernels(backend, codes, dtype=torch.bfloat16):
    return {name.split(":")[0] for name in matmul_candidates(backend, codes, dtype, 3072)}


def clock(monkeypatch, *seconds):
    monkeypatch.setattr(backend_module, "best_times", lambda device, calls: seconds)


@pytest.mark.parametrize(
    ("hip", "facts", "arch", "fp8"),
    [
        (None, {"name": "RTX 3080", "major": 8, "minor": 6}, "sm_86", None),
        (None, {"name": "RTX 5090", "major": 12, "minor": 0}, "sm_120", E4M3),
        (None, {"name": "AMD Radeon RX 6800 [ZLUDA]", "major": 8, "minor": 8}, "zluda", None),
        ("7.2", {"name": "MI300X", "gcnArchName": "gfx942:sramecc+:xnack-"}, "gfx942", torch.float8_e4m3fnuz),
        ("7.2", {"name": "RX 7900", "gcnArchName": "gfx1100"}, "gfx1100", None),
        ("7.2", {"name": "RX 9070", "gcnArchName": "gfx1201"}, "gfx1201", E4M3),
    ],
)
def test_each_device_is_asked_for_its_own_facts(monkeypatch, hip, facts, arch, fp8):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: {3: SimpleNamespace(**facts)}[device.index])
    card = Card.of(torch.device("cuda", 3))
    assert (card.arch, card.fp8) == (arch, fp8)


@needs_triton
@pytest.mark.parametrize(
    ("arch", "switch", "expected"),
    [
        ("sm_86", "", {"int8_triton", "int8_int_mm"}),
        ("sm_86", "1", {"int8_triton"}),
        ("sm_86", "FALSE", {"int8_int_mm"}),
        ("sm_75", "", {"int8_int_mm"}),
        ("sm_75", "1", {"int8_int_mm"}),
        ("gfx942", "", {"int8_triton", "int8_int_mm"}),
        ("gfx1030", "", {"int8_triton"}),
        ("zluda", "", {"int8_triton"}),
        ("gfx1030", "0", set()),
    ],
)
def test_the_triton_switch(monkeypatch, arch, switch, expected):
    monkeypatch.setenv(switches.TRITON_MM, switch)
    backend = with_triton(arch)
    assert kernels(backend, torch.int8) == expected
    assert bool(kernels(backend, backend.fp8_dtype)) == (arch == "gfx942")


@pytest.mark.parametrize(
    ("arch", "switch", "dtype", "expected"),
    [
        ("sm_89", "", torch.bfloat16, {"fp8_scaled_mm_tensorwise"}),
        ("sm_89", "no", torch.bfloat16, {"fp8_scaled_mm"}),
        ("sm_90", "", torch.bfloat16, {"fp8_scaled_mm", "fp8_scaled_mm_tensorwise"}),
        ("sm_90", "1", torch.bfloat16, {"fp8_scaled_mm_tensorwise"}),
        ("sm_90", "0", torch.float16, {"fp8_scaled_mm_tensorwise"}),
    ],
)
def test_the_tensorwise_switch(monkeypatch, arch, switch, dtype, expected):
    monkeypatch.setenv(switches.TENSORWISE_FP8_MM, switch)
    assert kernels(without_triton(arch), E4M3, dtype) == expected


@pytest.mark.parametrize("switch", ["", "1"])
def test_int_mm_gets_the_sizes_that_cuda_demands_and_the_layout_of_the_switch(monkeypatch, switch):
    """These limits are in torch's C++ only, so a fake tensor would not show them."""
    seen, int_mm = [], torch._int_mm
    monkeypatch.setenv(switches.CONTIGUOUS_MM, switch)
    monkeypatch.setattr(torch, "_int_mm", lambda a, b: seen.append((a, b)) or int_mm(a, b))
    backend = without_triton("sm_86")
    rows = backend.quantize_rows(torch.randn(3, 77), torch.int8, 0)
    assert (
        backend.matmul(rows, make_matrix((21, 77), "int8", device=CPU), None, None, torch.float32).kernel
        == "int8_int_mm"
    )
    for a, b in seen:
        assert len(a) > 16 and b.shape[0] % 8 == b.shape[1] % 8 == 0 and a.is_contiguous()
        assert (b if switch else b.t()).is_contiguous()


@pytest.mark.parametrize("shape", [(33, 77, 21), (64, 64, 32), (32, 1, 1)])
@pytest.mark.parametrize("arch", ["sm_90", "gfx942"])
def test_scaled_mm_passes_the_checks_that_torch_makes_for_cuda(arch, shape):
    if not torch.backends.cuda.is_built():
        pytest.skip("this build of torch cannot fake a CUDA tensor")
    (count, columns, outputs), backend = shape, without_triton(arch)
    seen, scaled_mm = [], torch._scaled_mm

    def on_fake_cuda(*arguments, **options):
        def fake(x):
            if not isinstance(x, torch.Tensor):
                return x
            return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cuda")

        with FakeTensorMode():
            out = scaled_mm(*map(fake, arguments), **{name: fake(value) for name, value in options.items()})
        seen.append(out)
        return torch.zeros(out.shape, dtype=out.dtype)

    rows = Rows(torch.zeros(count, columns, dtype=backend.fp8_dtype), torch.ones(count), torch.ones(count))
    weight = Random(CPU).direct_matrix(outputs, columns, backend.fp8_dtype)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "_scaled_mm", on_fake_cuda)
        for kernel in matmul_candidates(backend, backend.fp8_dtype, torch.bfloat16, columns).values():
            out = kernel(rows, weight, torch.ones(outputs, dtype=torch.bfloat16), None)
            assert out.shape == (count, outputs) and out.is_contiguous()
    assert len(seen) == 2
    unpadded = torch.zeros(8, 8, dtype=E4M3)
    with pytest.raises(RuntimeError, match="divisible by 16"):  # the checks are live
        on_fake_cuda(unpadded, unpadded.t(), torch.ones(()), torch.ones(()))


@pytest.mark.parametrize(
    ("kernel", "name", "dtype", "extras"),
    [
        ("int8_int_mm", "int8", torch.float32, False),
        ("int8_int_mm", "uint8", torch.float32, True),
        ("int8_int_mm", "uint8", torch.float16, False),
        ("int8_int_mm", "uint4", torch.bfloat16, True),
        ("fp8_scaled_mm", "float8_e4m3fn", torch.bfloat16, True),
        ("fp8_scaled_mm_tensorwise", "int4", torch.float16, True),
    ],
)
def test_without_triton_results_equal_the_reference(monkeypatch, kernel, name, dtype, extras):
    backend = GpuBackend(DEVICE, Card.of(DEVICE) if REAL else Card("simulated", "sm_90"), MISSING)
    codes = torch.int8 if kernel == "int8_int_mm" else backend.fp8_dtype
    if kernel not in matmul_candidates(backend, codes, dtype, 200):
        pytest.skip(f"this card does not use {kernel}")
    if kernel == "fp8_scaled_mm" and not CAN_SCALE_ROWS:
        pytest.skip("this torch takes row scales only on a GPU")
    monkeypatch.setattr(library, "CHUNK", 32 * 21)
    backend.tuner = Pinned(kernel)
    matrix = make_matrix((21, 200), name, 40 if name == "uint4" else -1)
    rows = backend.quantize_rows(torch.randn(70, 200, device=DEVICE) + 0.2, codes, 0)
    bias = torch.randn(21).to(DEVICE, dtype) if extras else None
    low_rank = LowRank(*(torch.randn(n, 3).to(DEVICE, dtype) for n in (70, 21))) if extras else None
    ran = backend.matmul(rows, matrix, bias, low_rank, dtype)
    assert ran[1:] == (kernel, MISSING.summary) and ran.out.dtype == dtype and ran.out.is_contiguous()
    expected = Backend(DEVICE).matmul(rows, matrix, bias, low_rank, torch.float32).out
    assert_close(ran.out, expected, ROUNDING[dtype] + (5e-4 if REAL and codes != torch.int8 else 0))


def test_with_no_int8_kernel_at_all_the_fallback_is_named():
    backend, matrix = without_triton("gfx1030"), make_matrix((8, 16, 3), "int8", kind="conv", device=CPU)
    ran = backend.matmul(backend.quantize_rows(torch.randn(40, 48), torch.int8, 0), matrix, None, None, torch.float32)
    assert ran.kernel == "int8_torch" and "gfx1030" in ran.reason and MISSING.summary in ran.reason
    assert backend.why_not_auto("int8") == ran.reason
    x = torch.randn(1, 16, 9)
    ran = backend.int8_conv(x, matrix, None, Geometry((3,), (1,), (0,), (1,), 1))
    assert ran.kernel == "weight_only_torch" and MISSING.summary in ran.reason
    weight = Backend(CPU).decode(matrix, torch.float32).view(8, 3, 16).transpose(1, 2)
    assert_close(ran.out, torch.conv1d(x, weight), 1e-6)


def test_a_row_that_could_overflow_int32_is_summed_in_float():
    backend, columns = without_triton("sm_86"), 140_000
    matrix = make_matrix((1, columns), "int8", device=CPU)
    matrix = matrix._replace(codes=torch.full_like(matrix.codes, 127), scale=torch.ones(1, 1))
    ran = backend.matmul(
        backend.quantize_rows(torch.ones(1, columns), torch.int8, 0), matrix, None, None, torch.float32
    )
    assert "overflow" in ran.reason and ran.out.item() == pytest.approx(127 * columns, rel=1e-3)


def test_on_ampere_auto_gives_int8_to_fp8_weights_and_fp8_is_refused(monkeypatch):
    backend = without_triton("sm_86")
    clock(monkeypatch, 2.0, 1.0)
    monkeypatch.setattr(dispatch, "backend_for", lambda device: backend)
    activations, reason = dispatch.choose_activations(CPU, "auto", "float8_e4m3fn")
    assert activations == "int8" and "no fp8 matmul" in reason
    with pytest.raises(QuenchError, match="Set matmul to auto or int8"):
        dispatch.choose_activations(CPU, "fp8", "float8_e4m3fn")


@pytest.mark.parametrize("activations", ["int8", "fp8"])
def test_auto_is_measured_once_for_a_card(monkeypatch, activations):
    clock(monkeypatch, 1.0, 1.25)
    assert "0.80x" in without_triton("sm_89").why_not_auto(activations)
    clock(monkeypatch, 2.0, 1.0)
    assert "0.80x" in without_triton("sm_89").why_not_auto(activations)
    assert without_triton("sm_90").why_not_auto(activations) is None


def test_auto_keeps_convolutions_in_float_without_their_kernel(monkeypatch):
    monkeypatch.setattr(dispatch, "backend_for", lambda device: without_triton("sm_89"))
    activations, reason = dispatch.conv_activations(CPU, "auto", "int8")
    assert activations == "float" and "needs Triton" in reason


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("full"), RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED")])
def test_a_failed_measurement_holds_for_the_process_and_is_not_stored(monkeypatch, error):
    def fail(*_):
        raise error

    clock(monkeypatch, 2.0, 1.0)
    backend = without_triton("sm_86")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "_int_mm", fail)
        verdict = backend.why_not_auto("int8")
    assert verdict and backend.why_not_auto("int8") == verdict
    assert without_triton("sm_86").why_not_auto("int8") is None


def test_tuning_leaves_the_random_state_alone():
    state = torch.get_rng_state()
    without_triton("sm_90").why_not_auto("fp8")
    assert torch.equal(torch.get_rng_state(), state)


@needs_triton
def test_rdna2_runs_int8_only_on_request():
    backend = with_triton("gfx1030")
    assert switches.TRITON_MM in backend.why_not_auto("int8") and backend.refusal("int8") is None


@pytest.mark.parametrize(("system", "package"), [("win32", "triton-windows"), ("linux", "triton")])
def test_the_install_command_fits_the_system_and_torch(system, package):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(probe, "sys", SimpleNamespace(platform=system, executable="C:/Comfy UI/python.exe"))
        patch.setattr(probe.importlib.metadata, "requires", lambda name: ["filelock"])
        patch.setattr(torch, "__version__", "2.11.0+cu130")
        patch.setattr(torch.version, "hip", None)
        assert probe.install_advice().endswith(f'"C:/Comfy UI/python.exe" -m pip install -U "{package}==3.6.*"')
        patch.setattr(probe.importlib.metadata, "requires", lambda name: ['triton~=3.9.0; python_version < "3.15"'])
        assert probe.install_advice().endswith('==3.9.*"')


SCRIPT = """
import runpy, sys, torch
runpy.run_path(sys.argv[1])
before = "triton" in sys.modules
from comfyui_quench.kernels import gpu
from comfyui_quench.quant.fit import fit
from comfyui_quench.quant.formats import make_spec
assert ("triton" in sys.modules) == before and not torch.cuda.is_initialized()
if sys.argv[2] == "absent":
    sys.modules["triton"] = None
gpu.Card.of = lambda device: gpu.Card("simulated", "sm_86")
backend, _ = (gpu.create_backend(torch.device("cpu")) for _ in range(2))
weight, x = fit(torch.randn(16, 32), [make_spec((16, 32), "linear", "int8")]), torch.randn(40, 32)
ran = backend.matmul(backend.quantize_rows(x, torch.int8, 0), weight.segments[0].matrix, None, None, x.dtype)
print(ran.kernel, ((ran.out - x @ weight.decode().t()).norm() / ran.out.norm()).item())
"""

STUB = """
import sys
from unittest import mock
__version__ = "9.9.1"
language = sys.modules["triton.language"] = mock.MagicMock()
kernel = mock.MagicMock()
kernel.__getitem__.return_value.side_effect = RuntimeError("Failed to find C compiler")
jit = lambda function=None, **options: kernel if function else jit
"""


@pytest.mark.parametrize(
    ("triton", "expected"),
    [
        pytest.param("absent", "Triton is not installed", id="absent"),
        pytest.param(STUB, "Triton 9.9.1 cannot run a kernel (RuntimeError: Failed to find C compiler)", id="stub"),
        pytest.param("raise OSError('DLL load failed')", "DLL load failed", id="unloadable", marks=pytest.mark.slow),
    ],
)
def test_a_missing_or_broken_triton_gives_one_warning_and_the_torch_path(tmp_path, triton, expected):
    (tmp_path / "triton.py").write_text(triton if triton != "absent" else "")
    command = [sys.executable, "-c", SCRIPT, str(ROOT / "__init__.py"), triton]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (warning,) = [line for line in done.stderr.splitlines() if "Triton" in line]
    assert expected in warning and sys.executable in warning and f"torch {torch.__version__}" in warning
    assert " -m pip install " in warning
    kernel, error = done.stdout.split()
    assert kernel == "int8_int_mm" and float(error) < 0.01


@pytest.mark.parametrize("hadamard", [0, 16, 64, 256])
def test_comfy_kitchens_layer_passes_the_check_with_each_rotation(hadamard):
    """Its eager back end stands in for the card's."""
    pytest.importorskip("comfy_kitchen")
    backend = without_triton("sm_86")
    layer = Layer("int8_whole", encoding("int8"), 48, 512, 1, torch.float32, torch.bfloat16, True, hadamard=hadamard)
    trial, (apply,) = trials.for_layer(backend, layer), kitchen.WholeLayer(backend).prepare(layer).values()
    assert trial.agrees((apply(*trial.arguments),))
    (other,) = kitchen.WholeLayer(backend).prepare(layer._replace(hadamard=4)).values()
    assert not trial.agrees((other(*trial.arguments) * 1.03,))


def test_without_comfy_kitchen_its_rows_say_so(monkeypatch):
    backend = GpuBackend(torch.device("cuda", 0), Card("simulated", "sm_86"), MISSING)
    for name in ("comfy_kitchen.registry", "comfy_kitchen.backends.cuda"):
        monkeypatch.setitem(sys.modules, name, None)
    layer = Layer("int8", encoding("int8"), 48, 512, 1, torch.float32, torch.bfloat16, True)
    assert backend.refusals(layer) == {"int8_int_mm": None, "int8_kitchen": "comfy-kitchen is not installed"}
    assert not backend.candidates(layer._replace(activations="int8_whole"))


@pytest.mark.parametrize(("int8_seconds", "expected"), [(0.5, "int8"), (1.0, "fp8")])
def test_auto_times_int8_against_fp8_for_fp8_weights(monkeypatch, int8_seconds, expected):
    backend = without_triton("sm_89")
    monkeypatch.setattr(dispatch, "backend_for", lambda device: backend)
    clock(monkeypatch, 2.0, 1.0)
    assert backend.why_not_auto("int8") is backend.why_not_auto("fp8") is None
    clock(monkeypatch, 1.0, int8_seconds)
    activations, reason = dispatch.choose_activations(CPU, "auto", "float8_e4m3fn")
    assert activations == expected and (reason == "int8 ran at 2.00x the speed of fp8 on this card") == (
        expected == "int8"
    )


@pytest.mark.parametrize("scales", [torch.uint8, torch.float32])
def test_comfy_kitchens_w4a8_layer_passes_the_check(scales):
    """Its eager back end stands in for the card's."""
    pytest.importorskip("comfy_kitchen")
    backend = without_triton("sm_86")
    layer = Layer("int8_whole", encoding("w4a8"), 48, 512, 32, scales, torch.bfloat16, True, hadamard=256)
    trial, (apply,) = trials.for_layer(backend, layer), kitchen.GridLayer(backend).prepare(layer).values()
    assert trial.agrees((apply(*trial.arguments),))
