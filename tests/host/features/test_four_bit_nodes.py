"""W4A4 through the nodes, emulated on a CPU. Random weights prove the plumbing, and say nothing of quality."""

import functools
import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from support import error
from support.models import build, compiled, make_lora, quantize, report, sample, with_lora, write_files
from support.shelves import load, save, use_folders

# isort: split
import comfy.model_management as management
import comfy.sd

from comfyui_quench import QuenchError, gather
from comfyui_quench.cli.main import main
from comfyui_quench.kernels.cpu.backend import CpuBackend
from comfyui_quench.nodes import QuenchOffload, QuenchQuantize, QuenchReport, QuenchSaveModel
from support.graphs import BACKEND, graphs, start_counting
from support.offload import limit_memory
from support.stepcache import cached

LAYER = "single_blocks.1.linear1"


@pytest.fixture(autouse=True)
def output(monkeypatch, tmp_path):
    use_folders(monkeypatch, tmp_path)


@functools.cache
def calibrated(family="flux"):
    """With the float MODEL, for which fits are remembered."""
    source = build(family)
    with gather(source.model.diffusion_model, memory_gb=0.02) as found:
        sample(source, seed=5)
    return source, found


def made(source=None, family="flux", matmul="int4", **options):
    original, calibration = calibrated(family)
    return quantize(source or original, algorithm="W4A4_SVD", matmul=matmul, calibration=calibration, **options)


def layers(model):
    return {layer["name"]: layer for layer in report(model)["layers"] if "bytes" in layer}


def loaded(name, **options):
    model = load(name, **options)
    model.model.test_family = "flux"
    return model


def test_the_report_gives_the_share_of_multiply_adds_that_ran_in_4_bits():
    model, work = made(), {}
    assert "nothing has run yet" in report(model)["four_bits"]["summary"]
    source = build()
    for name, layer in source.model.diffusion_model.named_modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_hook(lambda m, _, out, name=name: work.update({name: out.numel() * m.in_features}))
    assert error(sample(model), sample(source)) < 0.1
    ran, found = layers(model), report(model)["four_bits"]
    share = sum(work[name] for name in ran if ran[name]["kernel"] == "int4_torch") / sum(map(work.get, ran))
    assert 0.85 < share < 1 and found["share"] == pytest.approx(share) and found["emulated"]
    assert f"{share:.0%} of the quantized layers' multiply-adds, emulated" in QuenchReport.execute(model).ui.value
    assert any(layer["kernel"].startswith("int8") and "8-bit" in layer["remark"] for layer in ran.values())
    assert ran["double_blocks.1.img_mod.lin"]["kernel"].startswith("weight_only")
    sample(auto := made(matmul="auto"))
    assert report(auto)["four_bits"]["share"] == 0 and "four_bits" not in report(quantize(source))


def test_a_lora_joins_the_low_rank_term_with_no_rounding_and_no_graph():
    source, lora, model = calibrated()[0], make_lora(size=0.15), made()
    effect, plain = sample(with_lora(source, lora)) - sample(source), sample(model)
    after, before = with_lora(model, lora), made(with_lora(source, lora))
    result = sample(after)
    assert torch.equal(sample(before), result) and layers(after)[LAYER]["lora"] == "side_branch"
    assert 0.9 < ((result - plain) * effect).sum() / effect.square().sum() < 1.1
    start_counting()
    sample(compiled(quantize(source), backend=BACKEND, fullgraph=True))
    usual = len(graphs)
    start_counting()
    fast = compiled(model, backend=BACKEND, fullgraph=True)
    assert error(sample(fast), plain) < 1e-4 and len(graphs) == usual
    assert error(sample(with_lora(fast, lora)), result) < 1e-4 and len(graphs) == usual


def test_offload_and_the_step_cache(monkeypatch):
    model = with_lora(made(), make_lora())
    expected = sample(model)
    assert torch.equal(sample(QuenchOffload.execute(model, resident_blocks=1).result[0]), expected)
    skipping = cached(model)
    assert error(sample(skipping, steps=8), sample(model, steps=8)) < 0.2 and report(skipping)["steps_skipped"]
    management.unload_all_models()
    limit_memory(monkeypatch, 0)
    assert torch.equal(sample(model), expected)


@pytest.mark.parametrize("nvfp4", [False, True])
def test_it_is_the_same_after_saving_and_takes_another_matmul(nvfp4, monkeypatch):
    with monkeypatch.context() as blackwell:  # simulated
        blackwell.setattr(CpuBackend, "lacks", lambda self, activations: None)
        model = with_lora(made(matmul="auto" if nvfp4 else "int4"), make_lora())
    expected, name = sample(model), save(model)[0]
    assert torch.equal(sample(again := loaded(name)), expected) and layers(again) == layers(model)
    sample(other := loaded(name, matmul="int4" if nvfp4 else "auto"))
    assert layers(other)[LAYER]["kernel"].startswith("nvfp4_torch" if nvfp4 else "int8")
    with pytest.raises(QuenchError, match=r"no low-rank terms.* For ComfyUI's W4A4, choose int4 with matmul int4"):
        QuenchSaveModel.execute(model, format="comfyui")


@pytest.mark.parametrize("format", ["auto", "comfyui"])
def test_a_calibrated_convrot_w4a4_file_runs_in_the_stock_loader(format, tmp_path):
    source, calibration = calibrated()
    model = quantize(source, "int4", matmul="int4", calibration=calibration)
    QuenchSaveModel.execute(model, format=format)
    (path,) = (tmp_path / "output").rglob("*.safetensors")
    tensors = load_file(path)
    notes = {
        key.removesuffix(".comfy_quant"): json.loads(bytes(note.tolist()))
        for key, note in tensors.items()
        if key.endswith(".comfy_quant")
    }
    narrow = {name for name, note in notes.items() if note.get("linear_dtype") == "int4"}
    assert LAYER in narrow and notes[LAYER]["format"] == "convrot_w4a4"
    assert narrow == {name for name, layer in layers(model).items() if layer["weights_dtype"] == "w4a4"} < set(notes)
    stock, x = comfy.sd.load_diffusion_model(str(path), {"dtype": torch.float32}), torch.randn(64, 128)
    ours = model.model.diffusion_model.get_submodule(LAYER)
    codes = ours.quench_fetch(x.device, x.dtype)[0]
    expected = torch.ops.quench.linear(x, [], codes.planes, codes.bias, None, codes.specs, "int4", "")
    assert error(stock.model.diffusion_model.get_submodule(LAYER)(x), expected) < 5e-3
    assert torch.equal(sample(loaded(path.name)), sample(model))


def test_convert_and_the_loader_make_it_too(tmp_path):
    path, saved = write_files("flux", tmp_path), tmp_path / "calibration.safetensors"
    calibrated()[1].save(saved)
    target = path.with_name("w4a4.safetensors")
    flags = ["--algorithm", "W4A4_SVD", "--matmul", "int4", "--calibration", str(saved), "--fit", "fast"]
    assert main(["convert", str(path), str(target), *flags]) == 0
    direct = loaded(path.name, algorithm="W4A4_SVD", matmul="int4", fit="fast", calibration=calibrated()[1])
    assert torch.equal(sample(loaded(target.name)), sample(direct)) and report(direct)["four_bits"]["emulated"]
    for call in (lambda: load(path.name, matmul="int4"), lambda: quantize(build(), matmul="int4")):
        with pytest.raises(QuenchError, match="matmul=int4 needs"):
            call()


def test_a_nunchaku_file_is_refused_by_name(tmp_path, capsys):
    stem = "transformer_blocks.0.attn.to_qkv"
    shapes = {"wscales": (2, 384), "smooth_factor": (128,), "proj_down": (128, 32), "proj_up": (384, 32)}
    tensors = {f"{stem}.{name}": torch.zeros(shape, dtype=torch.bfloat16) for name, shape in shapes.items()}
    path = write_files("flux", tmp_path).with_name("svdq-int4.safetensors")
    save_file(tensors | {f"{stem}.qweight": torch.zeros(384, 64, dtype=torch.int8)}, path)
    with pytest.raises(QuenchError, match=r"svdq-int4.safetensors is a nunchaku \(SVDQuant\) file.*W4A4_SVD"):
        load(path.name)
    assert main(["inspect", str(path)]) != 0 and "nunchaku" in capsys.readouterr().err


def test_the_new_choices_come_last():
    inputs = {name: entry for group in QuenchQuantize.INPUT_TYPES().values() for name, entry in group.items()}
    assert [inputs[name][1]["options"][-1] for name in ("algorithm", "matmul")] == ["W4A4_SVD", "int4"]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["wan", "sd15", "qwen", "zimage"])
def test_other_families(family):
    source, model = calibrated(family)[0], made(family=family)
    assert error(sample(model), sample(source)) < 0.15 and report(model)["four_bits"]["share"] > 0.1
    assert error(sample(compiled(model, fullgraph=True)), sample(source)) < 0.15
