"""The six algorithms through the nodes. Random weights prove the plumbing, and say nothing of quality."""

import functools

import pytest
import torch

from support import error
from support.algorithms import NAMES, OWN_ACTIVATIONS
from support.models import build, compiled, make_lora, quantize, report, sample, with_lora
from support.shelves import load, save, use_folders

# isort: split
import comfy.model_management as management

from comfyui_quench.kernels import dispatch
from comfyui_quench.kernels.cpu.backend import CpuBackend
from comfyui_quench.nodes.host.patcher.quantized import weight_bytes
from comfyui_quench.quant.calibration import gather
from support.graphs import BACKEND, calls, graphs, start_counting
from support.offload import limit_memory

slow = pytest.mark.slow
PLAIN = {  # the nearest settings without an algorithm
    "FP8": ("float8_e4m3fn", "fp8"),
    "FP8_BLOCK_SCALES": ("float8_e4m3fn", "fp8"),
    "NVFP4": ("uint4", "off"),
    "W4A16_AWQ": ("uint4", "off"),
    "W4A8_AWQ": ("uint4", "fp8"),
    "W8A8_SQ_PER_CHANNEL": ("int8", "int8"),
}


def only_fast(*names):
    return [pytest.param(name, marks=() if name in names else slow) for name in NAMES]


@functools.cache
def calibration(family):
    model = build(family)
    with gather(model.model.diffusion_model, memory_gb=0.02) as found:
        sample(model, seed=5)
    return found


def made(name, family="flux", source=None, **options):
    return quantize(source or build(family), algorithm=name, calibration=calibration(family), **options)


@pytest.fixture
def every_instruction(monkeypatch):
    """A simulated device that has them all: the reference kernels round the activations."""
    monkeypatch.setattr(CpuBackend, "lacks", lambda self, activations: None)
    for name in ("_follow", "_four_bits"):
        monkeypatch.setattr(dispatch, name, getattr(dispatch, name).__wrapped__)


def kernels(model):
    return {layer["name"]: (layer["kernel"], layer["reason"]) for layer in report(model)["layers"] if "bytes" in layer}


def projection(change, reference):
    return ((change * reference).sum() / reference.square().sum()).item()


@pytest.mark.parametrize("name", only_fast("FP8", "NVFP4", "W8A8_SQ_PER_CHANNEL"))
def test_it_samples_and_is_the_same_after_saving(name, every_instruction, monkeypatch, tmp_path):
    use_folders(monkeypatch, tmp_path)
    source, lora = build(), make_lora(size=0.05)
    model = with_lora(made(name, source=source), lora)
    result, ran = sample(model), kernels(model)
    dtype, matmul = PLAIN[name]
    plain, expected = quantize(source, dtype, matmul=matmul, fit="fast"), sample(with_lora(source, lora))
    allowed = 2**0.5 if name == "NVFP4" else 1.0  # it rounds both sides to 4 bits
    assert error(result, expected) < 1.15 * allowed * error(sample(with_lora(plain, lora)), expected)
    assert weight_bytes(model) == pytest.approx(plain.model_size(), rel=0.03)
    kernel = ran["double_blocks.1.img_attn.qkv"][0]
    assert kernel.startswith(OWN_ACTIVATIONS[name].replace("float", "weight_only"))
    assert ran["double_blocks.1.img_mod.lin"][0].startswith("weight_only")
    loaded = load(save(model)[0])
    loaded.model.test_family = "flux"
    assert torch.equal(sample(loaded), result) and kernels(loaded) == ran


def test_the_report_names_the_fallback():
    sample(model := made("NVFP4"))
    kernel, reason = kernels(model)["double_blocks.1.img_attn.qkv"]
    assert kernel == "weight_only_cpu" and reason.startswith("NVFP4 runs with float activations here")


@pytest.mark.parametrize("name", only_fast("FP8_BLOCK_SCALES"))
def test_loras_before_and_after_merged_and_offloaded(name, monkeypatch):
    source, lora = build(), make_lora(size=0.1)
    expected, floats = sample(with_lora(source, lora)), sample(source)
    for mode, share in (("merge", 10), ("side_branch", 10), ("auto", 0)):
        model = made(name, source=source, lora=mode, fit="fast")
        limit_memory(monkeypatch, share)
        plain = sample(model)
        for patched in (with_lora(model, lora), made(name, source=with_lora(source, lora), lora=mode, fit="fast")):
            result = sample(patched)
            assert error(result, expected) < (2.0 if mode == "merge" else 1.2) * error(plain, floats)
            assert 0.8 < projection(result - plain, expected - floats) < 1.2
        assert torch.equal(sample(model), plain), "removing the LoRA restores exactly"
        management.unload_all_models()
        monkeypatch.undo()


@pytest.mark.parametrize("name", only_fast("NVFP4", "W8A8_SQ_PER_CHANNEL"))
def test_separate_projections_shared_fused_and_compiled(name, every_instruction, monkeypatch):
    """Wan's q, k and v read one input. With SmoothQuant or AWQ each smooths it in its own way."""
    eager, lora = made(name, "wan", lora="side_branch"), make_lora("wan", only="self_attn.q", size=1)
    with monkeypatch.context() as alone:
        alone.setattr("comfyui_quench.quant.routing.can_share", lambda specs: False)
        expected = sample(with_lora(made(name, "wan", lora="side_branch"), lora))
    assert torch.equal(sample(with_lora(eager, lora)), expected)
    start_counting()
    model = compiled(eager, backend=BACKEND, fullgraph=True, fuse_qkv=True)
    plain, count = sample(model), len(graphs)
    assert error(sample(with_lora(model, lora)), expected) < 1e-5 < error(plain, expected) / 100
    assert len(graphs) == count
    assert bool(calls(graphs[-1], "quench.joined_linear")) == ("FP" in name)


@slow
@pytest.mark.parametrize("name", NAMES)
def test_a_unet_with_convolutions(name):
    source = build("sd15")
    assert error(sample(made(name, "sd15", source, fit="fast")), sample(source)) < (0.2 if "4" in name else 0.06)


@slow
def test_inductor():
    eager = made("NVFP4", matmul="off")
    assert error(sample(compiled(eager, fullgraph=True)), sample(eager)) < 1e-4
