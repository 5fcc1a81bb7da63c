"""How the CPU backend is built, what it chooses, and what it does without its kernels."""

import concurrent.futures
import ctypes
import functools
import logging
import os
import shlex
import shutil
import subprocess
import sys

import pytest
import torch

from comfyui_quench.kernels.cpu import build, create_backend, int_mm, native, probes
from comfyui_quench.kernels.cpu.backend import CpuBackend
from comfyui_quench.kernels.operands import LowRank
from comfyui_quench.kernels.reference import Geometry
from comfyui_quench.kernels.spec import Matrix
from support import error
from support.cpu import BOUNDS, CPU, DTYPES, REFERENCE, affine, built, compiler, int8_product, packed

WINDOW = Geometry((3, 3), (1, 1), (1, 1), (1, 1), 1)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("QUENCH_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def small_source(tmp_path, monkeypatch, cache):
    """The cache is tested on a source that builds at once."""
    source = tmp_path / "source" / "kernels.c"
    source.parent.mkdir()
    source.write_text("int answer(void) { return 42; }")
    monkeypatch.setattr(build, "SOURCE", source)
    return source


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def test_this_machine_gets_the_kernels_and_no_state_is_touched(cache, threads):
    kernels, state = built().kernels, torch.get_rng_state()
    threads(2)
    backend = CpuBackend(CPU, kernels)
    assert probes.disagreement(backend) is None
    assert kernels.variant in dict(backend.describe())["kernels"]
    assert (backend.why_not_auto("int8") is None) == (backend.int8_speedup() > 1.1)
    assert "no fp8" in backend.why_not_auto("fp8")
    assert backend.why_not_auto_conv() == CpuBackend(CPU, kernels).why_not_auto_conv(), "the timing is stored"
    assert torch.get_num_threads() == 2 and torch.equal(torch.get_rng_state(), state)


def test_a_library_is_built_once_and_again_when_the_source_changes(small_source, cache):
    assert build.load(compiler()).answer() == 42
    (library,) = (cache / "cpu").iterdir()
    made = library.stat().st_mtime_ns
    assert build.load(compiler()).answer() == 42 and library.stat().st_mtime_ns == made
    small_source.write_text("int answer(void) { return 43; }")
    assert build.load(compiler()).answer() == 43


def test_a_library_that_was_cut_short_is_built_again(small_source, cache, tmp_path, monkeypatch):
    build.load(compiler())
    (library,) = (cache / "cpu").iterdir()
    damaged = tmp_path / "other" / "cpu" / library.name  # a path that this process has not loaded yet
    damaged.parent.mkdir(parents=True)
    damaged.write_bytes(library.read_bytes()[:2000])
    monkeypatch.setenv("QUENCH_CACHE_DIR", str(tmp_path / "other"))
    assert build.load(compiler()).answer() == 42 and damaged.stat().st_size > 2000


def test_builds_at_the_same_time_leave_one_library(small_source, cache):
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert [library.answer() for library in pool.map(build.load, [compiler()] * 4)] == [42] * 4
    assert len(list((cache / "cpu").iterdir())) == 1


def test_a_cache_that_cannot_be_written_only_costs_a_build(small_source, cache):
    cache.write_text("a file where the folder should be")
    assert build.load(compiler()).answer() == 42


@pytest.mark.parametrize("case", ["none", "missing", "open quote", "failing"])
def test_without_a_working_compiler_torch_serves_and_says_why(case, small_source, tmp_path, monkeypatch, caplog):
    if case == "failing":
        compiler()
        small_source.write_text("#error out of order")
    elif case == "none":
        monkeypatch.delenv("CC", raising=False)
        monkeypatch.setenv("PATH", str(tmp_path))
    else:
        monkeypatch.setenv("CC", str(tmp_path / "absent") + '"' * (case == "open quote"))
    with caplog.at_level(logging.WARNING):
        backend = create_backend(CPU)
    cause = {"none": "no C compiler was found", "failing": "out of order"}.get(case, "did not run")
    assert cause in backend.reason and "Install gcc or clang" in backend.reason
    assert [backend.reason in record.getMessage() for record in caplog.records] == [True]
    matrix, x = packed("uint4", (40, 72), 8), torch.randn(33, 72)
    rows = backend.quantize_rows(x, torch.int8, 0)
    ran = backend.matmul(rows, matrix, None, None, x.dtype)
    assert error(ran.out, int8_product(rows, matrix)) < 2e-6 and ran.reason == backend.reason
    assert backend.float_matmul(x, matrix, None, None).reason == backend.reason
    assert backend.int8_conv(torch.randn(1, 8, 4, 4), matrix, None, WINDOW).reason == backend.reason
    if case == "none":
        assert backend.reason in dict(backend.describe())["kernels"]
        assert backend.uses_int_mm() or backend.why_not_auto("int8") == backend.reason


@pytest.mark.slow
def test_kernels_that_were_built_wrongly_are_refused(cache, tmp_path, monkeypatch):
    compiler()
    folder = shutil.copytree(build.SOURCE.parent, tmp_path / "source")
    text = (folder / "tile.h").read_text()
    (folder / "tile.h").write_text(text.replace("(vi)load(tile->offset + v * LANES)", "splat_int(0)"))
    monkeypatch.setattr(build, "SOURCE", folder / "kernels.c")
    monkeypatch.setenv("CC", shlex.join(compiler()))
    backend = create_backend(CPU)
    assert backend.kernels is None and "built a wrong int8 int8 matmul" in backend.reason


@pytest.mark.parametrize(("speedup", "chosen"), [(2.0, True), (1.05, False), (0.5, False)])
def test_choices_follow_the_first_timing_in_every_later_process(cache, monkeypatch, speedup, chosen):
    """The clock is simulated."""
    for measured in (speedup, 1 / speedup):
        monkeypatch.setattr(probes, "speedup", lambda *_, value=measured: value)
        backend = CpuBackend(CPU, built().kernels, use_int_mm=False)
        assert (backend.why_not_auto("int8") is None) == chosen
        assert backend.float_dtype(torch.bfloat16) == (torch.float32 if chosen else torch.bfloat16)
    assert backend.float_dtype(torch.float32) == torch.float32


def test_a_fast_int_mm_that_saturates_is_never_chosen(cache, monkeypatch):
    """It stands in for a library that adds pairs of products in int16, as some do on AVX2."""

    def saturating(left, right, out):
        pairs = (left[:, :, None].int() + 128) * right.int()
        pairs = pairs.unflatten(1, (-1, 2)).sum(2).clamp(-(2**15), 2**15 - 1)
        return out.copy_(pairs.sum(1) - 128 * right.int().sum(0))

    monkeypatch.setattr(probes, "speedup", lambda *_: 5.0)
    monkeypatch.setattr(torch, "_int_mm", saturating)
    assert not CpuBackend(CPU, built().kernels).uses_int_mm()


@pytest.mark.parametrize("with_kernels", [True, False])
@pytest.mark.parametrize("contiguous", ["1", "0"])
def test_int_mm_in_tiles(with_kernels, contiguous, monkeypatch):
    backend = built(use_int_mm=True) if with_kernels else CpuBackend(CPU, None, use_int_mm=True)
    layouts, multiply = set(), torch._int_mm
    monkeypatch.setattr(
        torch, "_int_mm", lambda a, b, out: (layouts.add(b.is_contiguous()), multiply(a, b, out=out))[1]
    )
    monkeypatch.setenv("SDNQ_USE_CONTIGUOUS_MM", contiguous)
    cases = zip(("uint7", "int8", "uint4"), (-1, -1, 9), ((1031, 515), (33, 70), (64, 4200)), DTYPES, strict=True)
    for name, group, (count, width), dtype in cases:
        matrix, x, bias = packed(name, (width, 27), group), torch.randn(count, 27), torch.randn(width).to(dtype)
        low_rank = LowRank(torch.randn(count, 3), torch.randn(width, 3)) if dtype == torch.float32 else None
        rows = backend.quantize_rows(x, torch.int8, 0)
        ran = backend.matmul(rows, matrix, bias, low_rank, dtype)
        assert ran.kernel == "int8_cpu_int_mm"
        assert error(ran.out, int8_product(rows, matrix, bias, low_rank)) < BOUNDS[dtype]
    assert layouts == {contiguous == "1"}


@pytest.mark.parametrize("shape", [(1, 1, 1), (33, 1, 5), (33, 5, 1), (1, 5, 3), (2, int_mm.DEEPEST + 9, 2)])
def test_int_mm_at_extreme_shapes(shape):
    count, columns, width = shape
    backend, matrix = built(use_int_mm=True), probes.matrix("int8", width, columns)
    matrix.codes.fill_(128)
    rows = backend.quantize_rows(torch.ones(count, columns), torch.int8, 0)
    assert error(backend.matmul(rows, matrix, None, None, torch.float32).out, int8_product(rows, matrix)) < 2e-6


def test_rare_weights_and_fp8_activations_run_on_the_reference():
    backend, x = built(), torch.randn(5, 32)
    codes = probes.matrix("uint2", 7, 32).codes
    book = Matrix(probes.encoding("codebook2"), 32, codes, torch.randn(7, 2, 4), None)
    for matrix in (book, probes.matrix("uint12", 7, 32)):
        ran = backend.float_matmul(x, matrix, None, None)
        assert error(ran.out, affine(x, REFERENCE.decode(matrix, x.dtype), None, None)) < 2e-6
        assert matrix.encoding.name in ran.reason
        rows = backend.quantize_rows(x, torch.int8, 0)
        assert error(backend.matmul(rows, matrix, None, None, x.dtype).out, int8_product(rows, matrix)) < 2e-6
    arguments = backend.quantize_rows(x, torch.float8_e4m3fn, 0), packed("int8", (7, 32)), None, None, x.dtype
    ran = backend.matmul(*arguments)
    assert torch.equal(ran.out, REFERENCE.matmul(*arguments).out) and "no fp8" in ran.reason


@pytest.mark.parametrize("dtype", DTYPES)
def test_many_float_rows(dtype):
    matrix, x, bias = packed("uint4", (1500, 3000), 40), torch.randn(33, 3000).to(dtype), torch.randn(1500).to(dtype)
    low_rank = LowRank(torch.randn(33, 3).to(dtype), torch.randn(1500, 3).to(dtype))
    ran = built().float_matmul(x, matrix, bias, low_rank)
    weight = REFERENCE.decode(matrix, built().float_dtype(dtype))
    assert ran.kernel == "weight_only_cpu" and error(ran.out, affine(x, weight, bias, low_rank)) < BOUNDS[dtype]


def test_tensors_that_do_not_fit_are_refused_before_any_pointer_is_used():
    backend, matrix, x = built(), packed("uint4", (8, 72), 8), torch.randn(4, 72)
    calls = [
        (x[:, :64], matrix, None, None),
        (torch.randn(72, 4).t(), matrix, None, None),
        (x, matrix, torch.zeros(7), None),
        (x, matrix, torch.zeros(8).half(), None),
        (x, matrix, None, LowRank(torch.zeros(4, 2), torch.zeros(8, 3))),
        (x, matrix._replace(codes=matrix.codes[:, :30].contiguous()), None, None),
        (x, matrix._replace(scale=matrix.scale[:4]), None, None),
        (x, matrix._replace(scale=matrix.scale[:4], zero=matrix.zero[:4]), None, None),
        (x, matrix._replace(zero=None), None, None),
        (x, matrix._replace(codes=matrix.codes.to("meta")), None, None),
    ]
    for arguments in calls:
        with pytest.raises(RuntimeError, match=r"CPU kernel needs|do not fit"):
            backend.float_matmul(*arguments)
    with pytest.raises(RuntimeError, match="cannot be rotated"):
        backend.quantize_rows(x, torch.int8, 16)
    with pytest.raises(RuntimeError, match="does not fit"):
        backend.int8_conv(torch.randn(1, 16, 4, 4), matrix, None, WINDOW)


def _everything(backend, matrix, x):
    rows = backend.quantize_rows(x, torch.int8, 0)
    return [
        backend.matmul(rows, matrix, None, None, x.dtype).out,
        backend.float_matmul(x[:3], matrix, None, None).out,
        backend.decode(matrix, x.dtype),
        backend.int8_conv(x.view(1, 64, 45, 60), matrix, None, WINDOW).out,
    ]


@pytest.mark.parametrize("launcher", ["torch", "python"])
def test_threads_never_change_a_result(launcher, threads, monkeypatch, tmp_path):
    backend = built()
    if launcher == "python":  # on a copy, as a library keeps its launcher
        monkeypatch.setattr(native, "torch_launcher", lambda: None)
        copy = shutil.copy(build.load(compiler())._name, tmp_path)
        backend = CpuBackend(CPU, native.Kernels(ctypes.CDLL(copy)), use_int_mm=False)
        assert backend.kernels.threads == "Python threads"
    work = functools.partial(_everything, backend, packed("uint4", (333, 64, 3, 3), 32), torch.randn(300, 576))
    threads(1)
    alone = work()
    threads(3)
    with concurrent.futures.ThreadPoolExecutor(2) as callers:
        for found in [work(), *callers.map(lambda _: work(), range(2))]:
            assert all(map(torch.equal, found, alone))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_kernels_bring_no_openmp_runtime_of_their_own():
    library = build.load(compiler())._name
    script = f"import ctypes; ctypes.CDLL({library!r}); print(open('/proc/self/maps').read())"
    maps = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert os.path.basename(library) in maps and "omp.so" not in maps and "omp5.so" not in maps


def test_int_mm_is_never_given_a_single_column(monkeypatch):
    """With VNNI its sums are then wrong."""
    backend = built(use_int_mm=True)
    monkeypatch.setattr(torch, "_int_mm", None)
    rows, matrix = backend.quantize_rows(torch.ones(33, 1), torch.int8, 0), probes.matrix("int8", 5, 1)
    assert backend.matmul(rows, matrix, None, None, torch.float32).kernel == f"int8_cpu_{backend.kernels.variant}"
