import os
import subprocess
import sys

import pytest
import torch

from comfyui_quench import __version__
from comfyui_quench.cli import doctor
from comfyui_quench.cli.main import main
from comfyui_quench.kernels import dispatch
from comfyui_quench.kernels.gpu.backend import GpuBackend
from comfyui_quench.kernels.gpu.card import Card
from comfyui_quench.kernels.gpu.probe import Problem
from support import ROOT
from support.host import require_host

GPU = torch.device("cuda", 0)


def line(text, label):
    return next(row for row in text.splitlines() if row.startswith(f"  {label} "))


@pytest.fixture(autouse=True)
def _no_host_unless_named(monkeypatch):
    monkeypatch.setattr(doctor, "find_host", lambda named: named)


@pytest.fixture
def only_cpu(monkeypatch):
    monkeypatch.setattr(doctor, "_devices", lambda: [torch.device("cpu")])


def test_it_needs_no_gpu_no_triton_and_no_comfyui(tmp_path):
    script = (
        "import runpy, sys; sys.modules.update(triton=None, comfy=None);"
        f"runpy.run_path({str(ROOT / '__init__.py')!r});"
        "from comfyui_quench.cli.main import main; sys.exit(main(['doctor']))"
    )
    hidden = {"CUDA_VISIBLE_DEVICES": "-1", "HIP_VISIBLE_DEVICES": "-1", "SDNQ_USE_TRITON_MM": "No"}
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=os.environ | hidden, capture_output=True)
    text = done.stdout.decode()
    assert done.returncode == 0, text + done.stderr.decode()
    assert __version__ in line(text, "Quench") and sys.executable in line(text, "Python")
    assert torch.__version__ in line(text, "torch") and "missing" in line(text, "Triton")
    assert "Device cpu" in text and "activations" in line(text, "auto, integer weights")
    assert "sdpa" in line(text, "auto, attention") and "no kernel for cpu" in line(text, "attention=sage")
    assert line(text, "SDNQ_USE_TRITON_MM").endswith("off")
    assert os.environ["QUENCH_CACHE_DIR"] in line(text, "cache folder")


def test_a_simulated_ampere_card_without_triton(monkeypatch, capsys):
    backend = GpuBackend(GPU, Card("RTX 3080", "sm_86"), Problem("Triton is not installed", "Install it so"))
    monkeypatch.setattr(backend, "_too_slow", lambda activations: None)
    monkeypatch.setattr(doctor, "_devices", lambda: [GPU, GPU])
    for module in ("cli.doctor", "kernels.dispatch", "compile.toolchain"):
        monkeypatch.setattr(f"comfyui_quench.{module}.backend_for", lambda device: backend)
    assert main(["doctor"]) == 0
    text = capsys.readouterr().out
    assert "RTX 3080 (sm_86)" in line(text, "card") and "Install it so" in line(text, "remedy")
    assert "int8_int_mm" in line(text, "int8 matmul")
    assert "int8 activations, as RTX 3080 (sm_86) has no fp8" in line(text, "auto, fp8 weights")
    assert "refused" in line(text, "matmul=fp8") and line(text, "matmul=int8").endswith("runs")
    assert "cannot work: Triton is not installed" in line(text, "torch.compile")


def test_a_broken_device_is_named_and_the_rest_is_still_shown(monkeypatch, capsys):
    def backend_for(device):
        if device == GPU:
            raise RuntimeError("CUDA error: no kernel image is available\nmore advice")
        return dispatch.backend_for(device)

    monkeypatch.setattr(doctor, "_devices", lambda: [GPU, torch.device("cpu")])
    monkeypatch.setattr(doctor, "backend_for", backend_for)
    assert main(["doctor"]) == 1
    text = capsys.readouterr().out
    assert "no kernel image" in line(text, "failed") and line(text, "torch.compile") and line(text, "cache folder")


def test_it_names_a_missing_compiler_and_a_triton_for_another_torch(only_cpu, monkeypatch, capsys):
    dispatch.backend_for(torch.device("cpu"))  # it is kept, so it must not be made while the compiler is hidden
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(doctor, "triton_version", lambda: "2.1.0")
    main(["doctor"])
    text = capsys.readouterr().out
    assert "no-such-compiler was not found" in line(text, "torch.compile")
    assert "2.1.0, but this torch was built for 3." in line(text, "Triton")


def test_it_names_a_cache_folder_that_cannot_be_written(only_cpu, monkeypatch, tmp_path, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setattr(doctor, "cache_dir", lambda: tmp_path / "file" / "cache")
    assert main(["doctor"]) == 0
    assert "QUENCH_CACHE_DIR" in line(capsys.readouterr().out, "cache folder")


@pytest.mark.parametrize("lacking", [None, "is_oom"])
def test_it_checks_the_contract_with_comfyui(lacking, only_cpu, tmp_path, capsys):
    host = require_host()
    if lacking:  # the real host, less one function
        for entry in host.iterdir():
            (tmp_path / entry.name).symlink_to(entry)
        (tmp_path / "main.py").unlink()
        (tmp_path / "main.py").write_text(f"import comfy.model_management\ndel comfy.model_management.{lacking}\n")
    assert main(["doctor", "--comfyui", str(tmp_path if lacking else host)]) == bool(lacking)
    text = capsys.readouterr().out
    assert "tested with 0.33" in line(text, "version") and "has what it needs" in line(text, "quantize")
    assert ("cannot work without comfy.model_management.is_oom" in line(text, "step cache")) == bool(lacking)
