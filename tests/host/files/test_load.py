"""Quench Load Model on ComfyUI's own files, what the loaded MODEL can do, and bad input."""

import json
import os

import pytest
import torch
from safetensors.torch import load_file, save_file

from support import error
from support.models import compiled, make_lora, quantize, report, sample, with_lora, write_files
from support.shelves import load, offered, save, use_folders

# isort: split
import comfy.memory_management
import comfy.model_management as management
import comfy.sd
import comfy.utils
from torch.utils._python_dispatch import TorchDispatchMode

from comfyui_quench.errors import QuenchError
from comfyui_quench.nodes import QuenchLoadCLIP, QuenchLoadModel, QuenchLoadVAE
from comfyui_quench.quant.checkpoint import open_checkpoint
from support.graphs import BACKEND, graphs, start_counting
from support.offload import CARD, SimulatedPaging, limit_memory
from support.server import Refused, node, workflow

FLUX = "tiny_flux.safetensors"
LAYER = "double_blocks.1.img_mlp.0"


@pytest.fixture
def models(monkeypatch, tmp_path):
    write_files("flux", tmp_path)
    return use_folders(monkeypatch, tmp_path)


def stock(path):
    return comfy.sd.load_diffusion_model(str(path))


def rewritten(models, change, **options):
    save_file(change(load_file(models / FLUX)), models / "other.safetensors", **options)
    return "other.safetensors"


@pytest.mark.parametrize("family", ["flux", "wan", pytest.param("sd15", marks=pytest.mark.slow)])
def test_a_float_file_gives_what_the_stock_loader_and_quench_quantize_give(family, models):
    path = write_files(family, models.parent)
    assert torch.equal(sample(load(path.name)), sample(stock(path)))
    options = dict(weights_dtype="uint4", svd_rank=4, skip="ffn.0, img_mlp", overrides="linear2: int8", matmul="int8")
    model, expected = load(path.name, **options), quantize(stock(path), **options)
    assert torch.equal(sample(model), sample(expected))
    assert model.model_size() == expected.model_size()
    assert report(model)["layers"] == report(expected)["layers"]


def test_a_full_checkpoint_with_old_key_names(models):
    def change(tensors):
        renamed = {f"model.diffusion_model.{k}".replace("_norm.weight", "_norm.scale"): v for k, v in tensors.items()}
        return renamed | {"vae.conv.weight": torch.ones(2, 2)}

    assert torch.equal(sample(load(rewritten(models, change))), sample(stock(models / FLUX)))


def _fp8(tensors, scale_name, extra):
    for key in [key for key, value in tensors.items() if "blocks" in key and value.ndim == 2]:
        stem, scale = key.removesuffix("weight"), tensors[key].abs().max().float() / 448
        tensors |= {key: (tensors[key] / scale).to(torch.float8_e4m3fn), stem + scale_name: scale}
        tensors |= {stem + name: value.clone() for name, value in extra.items()}
    return tensors


def _note(**fields):
    return torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8)


@pytest.mark.parametrize(
    ("change", "packed"),
    [
        (lambda t: {k: v.to(torch.float8_e4m3fn) for k, v in t.items()}, False),
        (lambda t: _fp8(t, "scale_weight", {}) | {"scaled_fp8": torch.zeros(0, dtype=torch.float8_e4m3fn)}, True),
        (lambda t: _fp8(t, "weight_scale", {"comfy_quant": _note(format="float8_e4m3fn")}), True),
    ],
)
def test_fp8_files(change, packed, models):
    name = rewritten(models, change)
    model = load(name, matmul="off")
    assert error(sample(model), sample(stock(models / name))) < 1e-5
    assert packed == any(layer["kernel"] != "host" for layer in report(model)["layers"])


class _Floats(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.shapes = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **kwargs or {})
        if type(out) is torch.Tensor and out.is_floating_point() and not out.is_meta:
            self.shapes.add(tuple(out.shape))
        return out


def test_packed_layers_are_never_floats_and_count_as_their_bytes(models):
    name, _ = save(load(FLUX, weights_dtype="uint4"))
    with _Floats() as seen:
        model = load(name)
    assert (128, 1024) in seen.shapes and not seen.shapes & {(512, 128), (896, 128), (128, 640)}
    stored = open_checkpoint(models.parent / "output" / "diffusion_models" / name).entries.values()
    assert model.model_size() == sum(entry.nbytes for entry in stored) + model.model.model_sampling.sigmas.nbytes


def test_the_loaded_model_is_an_ordinary_one(models, monkeypatch):
    name, _ = save(quantize(stock(models / FLUX), "uint4", matmul="off"))
    model, lora = load(name), make_lora()
    plain, expected = sample(model), sample(with_lora(quantize(stock(models / FLUX), "uint4", matmul="off"), lora))
    assert torch.equal(sample(with_lora(model, lora)), expected) and error(plain, expected) > 0.1
    start_counting()
    assert error(sample(compiled(model, backend=BACKEND, fullgraph=True)), plain) < 1e-5 and graphs
    again = quantize(model, "int8", matmul="off")
    assert error(sample(again), plain) < 0.02 and "add up" in report(again)["notes"][0]
    (models.parent / "output" / "diffusion_models" / name).unlink()
    deep = model.clone(force_deepcopy=True)
    assert deep.model is not model.model and torch.equal(sample(deep), plain)
    management.unload_all_models()
    limit_memory(monkeypatch, 0.3)
    assert torch.equal(sample(with_lora(model, lora)), expected) and model.model.model_lowvram


@pytest.mark.parametrize("weights_dtype", ["as_saved", "uint4"])
def test_dynamic_vram(weights_dtype, models, monkeypatch):
    """comfy-aimdo's native library and the card are simulated. The host's layers then start without tensors."""
    lora = make_lora()
    expected = sample(with_lora(load(FLUX, weights_dtype=weights_dtype), lora))
    paging = SimulatedPaging(monkeypatch)
    with monkeypatch.context() as loading:
        loading.setattr(comfy.memory_management, "aimdo_enabled", True)
        loading.setattr(management, "get_torch_device", lambda: CARD)
        loading.setattr(management, "unet_dtype", lambda **_: torch.float32)
        loading.setattr(management, "free_memory", lambda *_: None)
        model = load(FLUX, weights_dtype=weights_dtype)
        with pytest.raises(QuenchError, match=rf"{LAYER}\.weight has the shape \(8, 8\)"):
            load(rewritten(models, lambda tensors: tensors | {f"{LAYER}.weight": torch.ones(8, 8)}))
        with pytest.raises(QuenchError, match=rf"lacks tensor {LAYER}\.bias"):
            load(rewritten(models, lambda tensors: {k: v for k, v in tensors.items() if k != f"{LAYER}.bias"}))
    assert model.is_dynamic() and error(sample(with_lora(model, lora)), expected) < 1e-5 and paging.faults
    name, _ = save(with_lora(model, lora))
    management.unload_all_models()
    assert error(sample(load(name)), expected) < 1e-5


def test_progress_and_cancel(models, monkeypatch):
    steps = []

    def hook(value, total, *_, **__):
        steps.append((value, total))
        management.interrupt_current_processing(len(steps) == 1)

    monkeypatch.setattr(comfy.utils, "PROGRESS_BAR_HOOK", hook)
    with pytest.raises(management.InterruptProcessingException):
        load(FLUX, weights_dtype="int8")
    assert steps == [(1, len(load_file(models / FLUX)))]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: {k: v for k, v in t.items() if k != f"{LAYER}.weight"}, rf"lacks tensor {LAYER}\.weight"),
        (lambda t: {k: v for k, v in t.items() if k != f"{LAYER}.bias"}, rf"lacks tensor {LAYER}\.bias"),
        (lambda t: t | {f"{LAYER}.weight": torch.ones(8, 8)}, rf"size mismatch for {LAYER}\.weight"),
        (lambda t: t | {f"{LAYER}.weight": t[f"{LAYER}.weight"] * torch.nan}, rf"{LAYER}\.weight holds NaN"),
        (lambda t: make_lora(), "not a diffusion model that Quench recognises: it holds tensors such as"),
    ],
)
def test_a_file_that_does_not_fit(change, message, models):
    with pytest.raises(QuenchError, match=rf"other\.safetensors.* {message}"):
        load(rewritten(models, change), weights_dtype="int8")


def test_the_defaults_that_the_frontend_sends_change_nothing(models):
    saved = with_lora(quantize(stock(models / FLUX), "uint4", matmul="off", lora="merge"), make_lora())
    defaults = {entry.id: getattr(entry, "default", None) for entry in QuenchLoadModel.define_schema().inputs[1:]}
    assert torch.equal(sample(load(save(saved)[0], **defaults)), sample(saved))


def test_bad_options(models):
    with pytest.raises(QuenchError, match="svd_rank does nothing while weights_dtype is as_saved"):
        load(FLUX, svd_rank=8)
    with pytest.raises(QuenchError, match="matmul: unknown value"):
        load(FLUX, matmul="fast")
    with pytest.raises(QuenchError, match="matmul=int8 needs quantized weights"):
        load(FLUX, matmul="int8")
    assert "Did you mean uint4" in QuenchLoadModel.validate_inputs(FLUX, "unit4")


def test_names_stay_inside_the_models_folder(models):
    outside = models.parent / "outside.safetensors"
    outside.write_bytes((models / FLUX).read_bytes())
    for name in ("../outside.safetensors", "..\\outside.safetensors", "a/../../outside.safetensors", str(outside), ""):
        assert "is not a name inside" in QuenchLoadModel.validate_inputs(name)
        with pytest.raises(QuenchError, match="is not a name inside models/diffusion_models"):
            load(name)
    assert "is not in models/diffusion_models" in QuenchLoadModel.validate_inputs("absent.safetensors")


def test_the_lists_offer_folders_beside_files(models):
    for name in (
        *("wan/model_index.json", "wan/transformer/config.json", "wan/transformer_2/config.json"),
        *("wan/vae/config.json", "wan/text_encoder/model.safetensors", "more/old.ckpt", "more/file.safetensors"),
        *("more/part/config.json", "more/part/diffusion_pytorch_model-00001-of-00002.safetensors"),
        *("more/big-00001-of-00002.safetensors", "more/big-00002-of-00002.safetensors"),
        "../text_encoders/t5.safetensors",
    ):
        (models / name).parent.mkdir(parents=True, exist_ok=True)
        (models / name).touch()

    def names(*args):
        return {name.replace(os.sep, "/") for name in offered(*args)}

    files = {FLUX, "more/file.safetensors", "more/big-00001-of-00002.safetensors"}
    assert names(QuenchLoadModel, "model_name") == files | {"more/part", "wan", "wan/transformer", "wan/transformer_2"}
    assert names(QuenchLoadCLIP, "clip_name") == {"t5.safetensors", "wan", "wan/text_encoder"}
    assert names(QuenchLoadVAE, "vae_name") == {"wan", "wan/vae"}


def test_the_fingerprint_follows_the_files_that_are_read(models):
    (models / "pipe" / "transformer").mkdir(parents=True)
    config = models / "pipe" / "transformer" / "config.json"

    def prints():
        return [QuenchLoadModel.fingerprint_inputs(name) for name in (FLUX, "pipe")]

    config.write_text("{}")
    before = prints()
    rewritten(models, dict)
    assert prints() == before
    config.write_text("{ }")
    os.utime(models / FLUX, (1, 1))
    assert all(new != old for new, old in zip(prints(), before, strict=True))


def test_through_a_real_server(server):
    loader = node("QuenchLoadModel", model_name=FLUX, weights_dtype="uint4")
    lora = node("LoraLoaderModelOnly", lora_name=FLUX, strength_model=0.8)
    outputs = server.run(workflow(lora, node("QuenchSaveModel"), loader=loader))
    expected, _ = server.results(outputs)
    name = "Quench_00001_.safetensors"
    assert name in outputs["m2"]["text"][0] and name in json.dumps(server.request("/object_info/QuenchLoadModel"))
    latent, found = server.sample(loader=node("QuenchLoadModel", model_name=name))
    assert torch.equal(latent, expected) and found["bytes"] < 0.4 * found["source_bytes"]

    saved = server.base / "output" / "diffusion_models" / name
    saved.write_bytes(saved.read_bytes()[:-10])
    with pytest.raises(Refused, match="is truncated"):
        server.sample(loader=node("QuenchLoadModel", model_name=name))
    with pytest.raises(Refused, match="is not a name inside"):
        server.sample(loader=node("QuenchLoadModel", model_name=f"../loras/{FLUX}"))
    saved.unlink()
