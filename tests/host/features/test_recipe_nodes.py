"""fit, algorithm, budget_gb, calibration and the safeguards, through the nodes. Random weights: plumbing only."""

import gc
import re
import weakref

import pytest
import torch

from support import error
from support.models import build, compiled, make_lora, quantize, report, sample, with_lora, write_files
from support.shelves import load, save, use_folders

# isort: split
import comfy.model_management as management

from comfyui_quench import QuenchError
from comfyui_quench.cli.main import main
from comfyui_quench.kernels.cpu.backend import CpuBackend
from comfyui_quench.quant import recipe
from comfyui_quench.quant.calibration import gather
from support.graphs import BACKEND
from support.offload import limit_memory

LOUD = "input_blocks.1.0.in_layers.2"


@pytest.fixture
def shelf(monkeypatch, tmp_path):
    use_folders(monkeypatch, tmp_path)
    return tmp_path


def calibrate(model):
    with gather(model.model.diffusion_model, memory_gb=0.02) as calibration:
        sample(model, seed=5)
    return calibration


def layers_of(model):
    return {layer["name"]: layer for layer in report(model)["layers"]}


def types_of(model):
    return {name: layer["weights_dtype"] for name, layer in layers_of(model).items()}


def smallest_budget(make):
    with pytest.raises(QuenchError, match="smallest possible budget") as refusal:
        make(1e-6)
    return float(re.search(r"budget is ([\d.]+) GB", str(refusal.value))[1])


def test_the_budget_holds_as_the_host_counts_it():
    source = build()
    least = smallest_budget(lambda budget: quantize(source, budget_gb=budget))
    assert least * 0.99e9 < quantize(source, budget_gb=least, fit="fast").model_size() <= least * 1e9
    budget = (quantize(source, "uint5", fit="fast").model_size() + 30_000) / 1e9
    model = quantize(source, "uint1", budget_gb=budget, algorithm="W4A16_AWQ", fit="fast")
    assert budget * 0.995e9 < model.model_size() <= budget * 1e9
    assert "algorithm W4A16_AWQ is not used" in report(model)["notes"][0]
    assert 0 < error(sample(model), sample(source)) < 0.1
    roomy = quantize(source, budget_gb=1)
    assert torch.equal(sample(roomy), sample(source)) and "no layer was quantized" in report(roomy)["notes"][0]


@pytest.mark.slow
def test_blocks_of_mixed_types_compile():
    source = build()
    model = quantize(source, budget_gb=quantize(source, "uint4", fit="fast").model_size() * 1.03e-9, fit="fast")
    fast = compiled(model, backend=BACKEND)
    assert error(sample(fast), sample(model)) < 1e-3
    assert report(fast)["blocks_compiled"] == 6 and not report(fast)["blocks_eager"]


def test_the_loader_keeps_a_budget_for_float_and_packed_files(shelf):
    file = write_files("flux", shelf)
    least = smallest_budget(lambda budget: load(file.name, budget_gb=budget))
    for budget in (least, least * 1.2):
        assert budget * 0.99e9 < load(file.name, budget_gb=budget, fit="fast").model_size() <= budget * 1e9
    assert main(["convert", str(file), str(file.with_name("wide.safetensors"))]) == 0
    again = load("wide.safetensors", budget_gb=least * 1.2, fit="fast")
    assert least * 1.18e9 < again.model_size() <= least * 1.2e9


def test_an_algorithm_alone_makes_the_loader_quantize(shelf):
    file = write_files("flux", shelf)
    floats = load(file.name)
    assert types_of(load(file.name, algorithm="FP8")) == types_of(quantize(floats, algorithm="FP8"))
    with pytest.raises(QuenchError, match="needs calibration"):
        load(file.name, algorithm="W4A16_AWQ")
    calibration = calibrate(floats)
    with pytest.raises(QuenchError, match="calibration does nothing while"):
        load(file.name, calibration=calibration)
    options = {"algorithm": "W8A8_SQ_PER_CHANNEL", "calibration": calibration, "fit": "fast"}
    assert torch.equal(sample(load(file.name, **options)), sample(quantize(floats, **options)))
    with pytest.raises(QuenchError, match="another model"):
        quantize(build("wan"), calibration=calibration)


@pytest.mark.parametrize("setting", ["narrow", "merged", "calibrated", "budget"])
def test_another_lora_never_fits_again(monkeypatch, setting):
    source = build()
    options = {
        "narrow": lambda: {"weights_dtype": "uint4"},
        "merged": lambda: {"weights_dtype": "uint5", "lora": "merge"},
        "calibrated": lambda: {"calibration": calibrate(source)},
        "budget": lambda: {"budget_gb": quantize(source, "uint4", fit="fast").model_size() / 1e9},
    }[setting]()
    first = quantize(with_lora(source, make_lora(seed=1)), **options)
    fitted, fit = [], recipe.fit
    monkeypatch.setattr(
        recipe, "fit", lambda weight, specs, *a, **k: fitted.append(specs[0]) or fit(weight, specs, *a, **k)
    )
    monkeypatch.setattr(recipe.Probe, "_change", None)
    patched = with_lora(source, make_lora(seed=2), 3.0)
    before, after = quantize(patched, **options), with_lora(quantize(source, **options), make_lora(seed=2), 3.0)
    expected = sample(patched)
    for model in (before, after):
        assert error(sample(model), expected) < error(sample(first), expected) / 3
    assert all(setting == "budget" and spec.dtype[-1] in "678" for spec in fitted), "only plain rounding is repeated"


@pytest.mark.parametrize("change", [{"weights_dtype": "int8"}, {"weights_dtype": "uint4", "skip": "img_mlp"}], ids=str)
def test_a_fit_goes_when_the_node_no_longer_needs_it(change):
    source = build()
    weight = quantize(source, "uint4").model.diffusion_model.double_blocks[0].img_mlp[0].weight
    buffer, weight = weakref.ref(weight._qdata.untyped_storage()), None
    gc.collect()
    assert buffer() is not None
    quantize(source, **change)
    gc.collect()
    assert buffer() is None


def test_compensated_float8_codes_are_kept_from_a_lora():
    source = build()
    options = {"weights_dtype": "float8_e4m3fn", "calibration": calibrate(source)}
    patched = with_lora(source, make_lora())
    assert torch.equal(
        sample(quantize(patched, **options)), sample(with_lora(quantize(source, **options), make_lora()))
    )
    assert "lose the calibration's" in report(quantize(patched, lora="merge", **options))["notes"][0]
    assert not report(quantize(patched, lora="merge", algorithm="FP8", **options))["notes"]


def test_convolutions_of_an_older_file_are_examined_as_it_loads(shelf, monkeypatch):
    monkeypatch.setattr(CpuBackend, "why_not_auto_conv", lambda self: None)
    source = build("sd15")
    source.model.diffusion_model.get_submodule(LOUD).weight.data[:, 7] *= 10
    with monkeypatch.context() as earlier:  # as Quench wrote files before it had safeguards
        earlier.setattr(recipe.Recipe, "_examine_convolutions", lambda self: None)
        earlier.setattr("comfyui_quench.nodes.host.files.save.FLOAT_ACTIVATIONS", "unused")
        name = save(quantize(source))[0]
    layers = layers_of(load(name))
    assert "amplify" in layers[LOUD]["reason"] and "residual" in layers["output_blocks.0.0.skip_connection"]["reason"]
    assert layers["input_blocks.1.0.out_layers.3"]["reason"] == "it has not run yet"


def test_a_safeguard_is_reported_and_outlives_offload_and_saving(shelf, monkeypatch):
    monkeypatch.setattr(CpuBackend, "why_not_auto_conv", lambda self: None)  # whatever this CPU's timing says
    source = build("sd15")
    source.model.diffusion_model.get_submodule(LOUD).weight.data[:, 7] *= 10
    model = quantize(source)
    result, layers = sample(model), layers_of(model)
    assert layers[LOUD]["kernel"].startswith("weight_only") and "amplify some channels" in layers[LOUD]["reason"]
    assert "residual stream" in layers["output_blocks.0.0.skip_connection"]["reason"]
    assert layers["input_blocks.1.0.out_layers.3"]["kernel"].startswith("int8_conv")
    assert error(result, sample(source)) < 0.03

    loaded = load(save(model)[0])
    loaded.model.test_family = "sd15"
    assert torch.equal(sample(loaded), result)
    assert all(layer == layers[name] for name, layer in layers_of(loaded).items() if layer["kernel"] != "host")
    management.unload_all_models()
    limit_memory(monkeypatch, 0.3)
    assert torch.equal(sample(loaded), result)
