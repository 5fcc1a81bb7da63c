"""GGUF files in Quench Load Model, against the stock loader with the weights that the gguf package decodes."""

import json

import pytest
import torch

from support import error
from support.gguf_files import TYPES, mixed, write_gguf
from support.models import (
    FLUX,
    LOADABLE,
    TEXT_DIM,
    compiled,
    lora_tensors,
    random_weights,
    report,
    sample,
    skeleton,
    with_lora,
)
from support.shelves import load, offered, save, use_folders

# isort: split
import comfy.sd
import folder_paths

from comfyui_quench.errors import QuenchError
from comfyui_quench.nodes import QuenchLoadCLIP, QuenchLoadModel, QuenchLoadVAE, QuenchOptimize
from comfyui_quench.nodes.host.patcher.weights import is_packed
from comfyui_quench.nodes.host.server.catalog import describe
from comfyui_quench.quant.checkpoint.gguf import read as gguf_read
from support.graphs import BACKEND
from support.offload import limit_memory

WIDE_FLUX = ("Flux", FLUX | dict(hidden_size=256, num_heads=2, depth=1, depth_single_blocks=2))
CONFIG = {"config": json.dumps({"transformer": {"text_dim": TEXT_DIM}})}


@pytest.fixture
def models(monkeypatch, tmp_path):
    return use_folders(monkeypatch, tmp_path)


def weights_of(spec):
    return random_weights(skeleton(spec, torch.float32, "meta").diffusion_model, torch.float32)


def stock(weights, metadata=None):
    return comfy.sd.load_diffusion_model_state_dict(dict(weights), metadata=metadata)


def packed(model):
    return {key: weight for key, weight in model.model.diffusion_model.named_parameters() if is_packed(weight)}


@pytest.fixture
def flux(models):
    """Each type is in a layer that multiplies many tokens. A modulation multiplies one."""
    kinds = iter(TYPES * 2)

    def kind(name, weight):
        return mixed(name, weight) if mixed(name, weight) == "F32" or "mod" in name else next(kinds)

    return write_gguf(models / "flux.gguf", weights_of(WIDE_FLUX), kind)


def test_every_type_in_one_model(flux, models):
    reference, exact, fast = stock(flux), load("flux.gguf", matmul="off"), load("flux.gguf", matmul="int8")
    expected = sample(reference)
    assert error(sample(exact), expected) < 1e-5
    assert all(torch.equal(weight.dequantize(), flux[key]) for key, weight in packed(exact).items())
    assert exact.model_size() < 1.01 * (models / "flux.gguf").stat().st_size
    assert 1e-5 < error(sample(fast), expected) < 0.02
    kernels = [at["kernel"] for at in report(fast)["layers"] if "blocks" in at["name"] and "mod" not in at["name"]]
    assert len(packed(fast)) == 16 and len(kernels) == 12 and all("int8" in kernel for kernel in kernels)

    lora = lora_tensors(flux)
    adapted = sample(with_lora(reference, lora))
    assert error(sample(with_lora(exact, lora)), adapted) < 0.1 * error(expected, adapted)

    name, _ = save(exact)
    again = load(name)
    assert torch.equal(sample(again), sample(exact)) and again.model_size() == exact.model_size()


def test_offloaded_with_a_lora(flux, monkeypatch):
    lora = lora_tensors(flux)
    expected = sample(with_lora(stock(flux), lora))
    limit_memory(monkeypatch, 0)
    assert error(sample(with_lora(load("flux.gguf", matmul="off"), lora)), expected) < 1e-5


def test_optimize_keeps_the_codes(flux):
    model = QuenchOptimize.execute(load("flux.gguf")).result[0]
    kept = [torch.equal(weight.dequantize(), flux[key]) for key, weight in packed(model).items() if "blocks" in key]
    assert len(kept) == 16 and all(kept)


@pytest.mark.slow
def test_optimized(flux):
    assert error(sample(QuenchOptimize.execute(load("flux.gguf")).result[0]), sample(stock(flux))) < 0.02


@pytest.mark.slow
def test_compiled(flux):
    model, lora = load("flux.gguf", matmul="off"), lora_tensors(flux)
    assert error(sample(compiled(model, backend=BACKEND)), sample(stock(flux))) < 1e-5
    adapted = with_lora(model, lora)
    assert error(sample(compiled(adapted, backend=BACKEND)), sample(adapted)) < 1e-5


def test_wan_as_stable_diffusion_cpp_stores_it(models):
    """With a prefix, no architecture, at most four dimensions, and no leading size of 1."""
    weights = weights_of(LOADABLE["wan"])
    flat = {f"model.diffusion_model.{k}": w.flatten(0, 1) if w.ndim in (3, 5) else w for k, w in weights.items()}
    decoded = write_gguf(models / "wan.gguf", flat, mixed, None, CONFIG)
    reference = stock({key: decoded[f"model.diffusion_model.{key}"].view_as(w) for key, w in weights.items()}, CONFIG)
    assert error(sample(load("wan.gguf", matmul="off")), sample(reference)) < 1e-5


def test_leading_ones_that_only_the_model_knows(models, monkeypatch):
    monkeypatch.setattr(gguf_read, "_RANKS", {})  # as for a family that is newer than Quench
    weights = weights_of(LOADABLE["wan"])
    write_gguf(models / "wan.gguf", {key: w.squeeze(0) for key, w in weights.items()}, "F32", "wan", CONFIG)
    assert torch.equal(sample(load("wan.gguf")), sample(stock(weights, CONFIG)))


@pytest.mark.slow
def test_a_unet_in_rows_of_256(models):
    decoded = write_gguf(models / "sd15.gguf", weights_of(LOADABLE["sd15"]), "Q4_K", "sd1")
    model = load("sd15.gguf", matmul="off")
    assert error(sample(model, size=8), sample(stock(decoded), size=8)) < 1e-4
    assert {weight.ndim for weight in packed(model).values()} == {2, 4}
    assert "are decoded to floats" in json.dumps(report(model))


def test_only_quench_lists_them(flux, models):
    for name in ("t5.gguf", "mmproj-F16.gguf", "big-00001-of-00002.gguf", "big-00002-of-00002.gguf"):
        (models.parent / "text_encoders" / name).touch()
    assert offered(QuenchLoadModel, "model_name") == ["flux.gguf"]
    assert offered(QuenchLoadCLIP, "clip_name") == ["big-00001-of-00002.gguf", "t5.gguf"]
    assert not offered(QuenchLoadVAE, "vae_name") and not folder_paths.get_filename_list_("diffusion_models")[0]
    facts = describe("diffusion_models", "flux.gguf")
    assert (facts["class"], facts["stock"], facts["packed"]) == ("Flux", False, True)
    assert describe("text_encoders", "t5.gguf") == {"stock": False}


def test_bad_input(models):
    write_gguf(models / "new.gguf", {"a.weight": torch.randn(8, 32)}, architecture="novel")
    with pytest.raises(QuenchError, match=r"new\.gguf is not a diffusion model.*novel"):
        load("new.gguf")
    weights = weights_of(LOADABLE["wan"])
    del weights["blocks.1.ffn.2.weight"]
    write_gguf(models / "wan.gguf", weights, mixed, "wan", CONFIG)
    with pytest.raises(QuenchError, match=r"lacks tensor blocks\.1\.ffn\.2\.weight"):
        load("wan.gguf")
