"""Files in ComfyUI's format, from Quench Save Model and `quench convert`, in the real stock loader."""

import collections
import functools
import gc
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from support import error
from support.models import (
    DIRECT,
    FLUX,
    LOADABLE,
    TEXT_DIM,
    WAN,
    build,
    lora_tensors,
    quantize,
    random_weights,
    sample,
    skeleton,
    with_lora,
    write_files,
)
from support.shelves import load, use_folders

# isort: split
import comfy.model_base
import comfy.model_management as management
import comfy.model_patcher
import comfy.sd
import comfy.utils

from comfyui_quench import gather
from comfyui_quench.cli.main import main
from comfyui_quench.errors import QuenchError
from comfyui_quench.nodes import QuenchSaveModel
from comfyui_quench.quant.checkpoint import open_checkpoint

SPECS = {
    "wan": ("WAN21_T2V", WAN | dict(dim=256, num_heads=2, num_layers=2)),
    "flux": ("Flux", FLUX | dict(hidden_size=256, num_heads=2, depth=2, depth_single_blocks=2)),
}
LAYER = "blocks.1.self_attn.o"


@pytest.fixture(autouse=True)
def output(monkeypatch, tmp_path):
    use_folders(monkeypatch, tmp_path)
    return tmp_path / "output"


@functools.cache
def weights(family):
    with torch.inference_mode(False):
        return random_weights(skeleton(SPECS[family], torch.float32, "meta").diffusion_model, torch.float32)


def made(family="wan"):
    model = skeleton(SPECS[family], torch.float32, "cpu")
    model.diffusion_model.load_state_dict(weights(family))
    return comfy.model_patcher.ModelPatcher(model.requires_grad_(False), torch.device("cpu"), torch.device("cpu"))


def export(model, format="comfyui"):
    first, *notes = QuenchSaveModel.execute(model, format=format).result[1].splitlines()
    return Path(first.removeprefix("Saved ")), "\n".join(notes)


def stock(path):
    return comfy.sd.load_diffusion_model(str(path))


def layers(path):
    notes = {key: value for key, value in load_file(path).items() if key.endswith(".comfy_quant")}
    return {key.removesuffix(".comfy_quant"): json.loads(bytes(value.tolist())) for key, value in notes.items()}


def formats(path):
    return collections.Counter(note["format"] for note in layers(path).values())


def weight_of(model, name=LAYER):
    layer = model.get_model_object(f"diffusion_model.{name}")
    return layer.weight.dequantize() * getattr(layer, "pre_quant_scale", 1)


def ratio(theirs, ours, float_model, **options):
    expected = sample(float_model, **options)
    return error(sample(theirs, **options), expected) / error(sample(ours, **options), expected)


@pytest.mark.parametrize(
    ("family", "options", "name"),
    [
        ("wan", dict(matmul="int8"), "int8_tensorwise"),
        ("flux", dict(matmul="int8", hadamard=False, skip="*mod*"), "int8_tensorwise"),
        ("wan", dict(weights_dtype="w4a8", matmul="int8", fit="fast"), "asym_w4a8_int8"),
        ("wan", dict(algorithm="FP8"), "float8_e4m3fn"),
        ("wan", dict(algorithm="NVFP4"), "nvfp4"),
    ],
)
def test_auto_writes_the_same_codes_for_both_loaders(family, options, name):
    original = made(family)
    model = quantize(original, **options)
    path, text = export(model, "auto")
    assert "in ComfyUI's format" in text and set(formats(path)) == {name}
    theirs, layer = stock(path), next(iter(layers(path)))
    assert error(weight_of(theirs, layer), weight_of(model, layer)) < 1e-6
    assert ratio(theirs, model, original) <= 1.05
    ours = load(path.name)
    assert torch.equal(sample(ours), sample(model)) and ours.model_size() == model.model_size()


def test_layers_that_keep_float_activations_say_so():
    path, text = export(quantize(made("flux")))
    notes = layers(path)
    exact = {name for name, note in notes.items() if note.get("full_precision_matrix_mult")}
    assert exact == {name for name in notes if name.endswith(("_mod.lin", "modulation.lin"))} != set()
    assert f"{len(exact)} layers ask for float activations" in text


@pytest.mark.parametrize(
    ("options", "reason", "remark"),
    [
        (dict(weights_dtype="int6", matmul="int8"), "would change how", "as int8 with the same values"),
        (dict(overrides=f"{LAYER}: uint4", matmul="int8"), "no zero points", "1 layers are written in float"),
    ],
)
def test_what_auto_leaves_to_our_format_and_comfyui_still_writes(options, reason, remark):
    original = made()
    model = quantize(original, fit="fast", **options)
    path, text = export(model, "auto")
    assert open_checkpoint(path).format == "quench" and "in Quench's format" in text and reason in text
    path, text = export(model)
    assert remark in text and ratio(stock(path), model, original) <= 1.05


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(weights_dtype="uint4"), "no zero points, so 100%"),
        (dict(weights_dtype="int4"), "no integer codes in groups"),
        (dict(svd_rank=4), "no low-rank terms"),
        (dict(algorithm="FP8_BLOCK_SCALES"), "no FP8_BLOCK_SCALES"),
    ],
)
def test_a_model_that_would_be_mostly_float_is_refused(options, message, output):
    with pytest.raises(QuenchError, match=f"{message}.*Quantize the float model to int8"):
        export(quantize(made(), fit="fast", **options))
    assert not output.exists()


def test_w4a8_that_the_cuda_kernel_would_reject_becomes_int8():
    model = quantize(build("wan"), "w4a8", fit="fast")
    path, text = export(model)
    assert formats(path) == {"int8_tensorwise": 27, "asym_w4a8_int8": 3} and "multiple of 256" in text
    assert error(weight_of(stock(path)), weight_of(model)) < 1e-6


def test_w6a8_says_that_it_needs_a_newer_host():
    model = quantize(made(), "w6a8", fit="fast")
    path, text = export(model, "auto")
    assert set(formats(path)) == {"w6a8_int8"} and "newer than 0.33" in text
    assert torch.equal(sample(load(path.name)), sample(model))


@pytest.mark.parametrize("options", [dict(weights_dtype="w4a8"), dict(matmul="int8"), dict(algorithm="NVFP4")])
def test_loras_are_merged_before_rounding(options):
    original, (early, late) = made(), (lora_tensors(weights("wan"), seed) for seed in (1, 2))
    first = with_lora(original, early)
    model = with_lora(quantize(first, fit="fast", **options), late, 0.7)
    assert "cannot keep a LoRA" in export(model, "auto")[1]
    path, text = export(model)
    merged = stock(export(with_lora(first, late, 0.7), "auto")[0])
    assert "merged before rounding" in text
    assert error(weight_of(stock(path)), weight_of(quantize(merged, fit="fast", **options))) < 1e-6


def test_a_merged_lora_keeps_the_gain_of_a_calibration():
    original, x = made(), torch.randn(600, 8) @ torch.randn(8, 256) + 0.1 * torch.randn(600, 256)
    with gather(original.model.diffusion_model) as calibration:
        original.get_model_object(f"diffusion_model.{LAYER}")(x)
    lora = lora_tensors(weights("wan"), only=LAYER)
    model = with_lora(quantize(original, overrides=f"{LAYER}: w4a8", calibration=calibration), lora)
    expected = with_lora(original, lora).patch_weight_to_device(f"diffusion_model.{LAYER}.weight", return_weight=True)
    kept, text = export(model)
    assert "with the calibration" in text
    del calibration
    gc.collect()
    lost, text = export(model)
    assert "lose the gain" in text
    better, plain = (error(x @ weight_of(stock(path)).t(), x @ expected.t()) for path in (kept, lost))
    assert better < 0.6 * plain


@pytest.mark.parametrize(("options", "bound"), [(dict(), 0.02), (dict(algorithm="FP8"), 0.05)])
def test_without_the_float_model_a_lora_is_merged_into_the_codes(options, bound):
    lora = lora_tensors(weights("wan"))
    model = with_lora(load(export(quantize(made(), **options))[0].name), lora)
    path, text = export(model)
    up, down = (lora[f"diffusion_model.{LAYER}.lora_{part}.weight"] for part in ("up", "down"))
    assert "second rounding error" in text
    assert error(weight_of(stock(path)), weights("wan")[f"{LAYER}.weight"] + up @ down) < bound


def test_fp8_by_rows_is_rounded_anew_or_refused():
    original = made()
    model = quantize(original, "float8_e4m3fn")
    (path, text), expected = export(model), weights("wan")[f"{LAYER}.weight"]
    assert "rounded anew" in text
    assert error(weight_of(stock(path)), expected) <= 1.05 * error(weight_of(model), expected)
    with pytest.raises(QuenchError, match=r"a scale for each row.*algorithm FP8"):
        export(load(export(model, "auto")[0].name))


def test_int4_never_meets_int4_activations_unannounced():
    original, lora = made(), lora_tensors(weights("wan"), only=LAYER)
    model = quantize(original, "int4", group_size=-1, matmul="int8", fit="fast")
    path, text = export(model, "auto")
    assert (note := layers(path)[LAYER])["format"] == "convrot_w4a4" and note["linear_dtype"] == "int8"
    assert "to 4 bits" in text and error(weight_of(stock(path)), weight_of(model)) < 1e-6
    theirs = stock(export(model)[0])
    assert error(weight_of(theirs), weight_of(model)) < 1e-6 and ratio(theirs, model, original) <= 1.05
    key, plain = f"diffusion_model.{LAYER}.weight", with_lora(original, lora)
    merged = with_lora(theirs, lora).patch_weight_to_device(key, return_weight=True).dequantize()
    assert error(merged, plain.patch_weight_to_device(key, return_weight=True)) < 0.3


def test_a_model_of_the_stock_loader_keeps_its_tensors():
    first, _ = export(quantize(made(), "w4a8", fit="fast", overrides="ffn: int8"))
    model = stock(first)
    before, after = load_file(first), load_file(export(model, "auto")[0])
    assert before.keys() == after.keys()
    assert all(torch.equal(before[key].float(), after[key].float()) for key in before if "comfy_quant" not in key)
    patched = with_lora(model, lora_tensors(weights("wan"), only="blocks.1"))
    path, text = export(patched)
    assert "by ComfyUI" in text and error(sample(stock(path)), sample(patched)) < 1e-5


def test_a_model_that_the_stock_loader_would_not_recognise(output):
    model = quantize(build("zimage"))
    with pytest.raises(QuenchError, match=r"ComfyUI's loader would.*Choose the format quench"):
        export(model)
    assert not output.exists() and "in Quench's format" in export(model, "auto")[1]


def test_a_setting_that_changes_no_shape_is_not_lost_unnoticed(monkeypatch):
    monkeypatch.setitem(DIRECT, "flux", ("Flux", FLUX | dict(theta=500)))
    with pytest.raises(QuenchError, match=r"another pe_embedder\.theta"):
        export(build("flux"))


def test_sampling_that_detection_would_not_find_is_named():
    model = made()
    model.model.model_config.sampling_settings["shift"] = 2.5
    assert "Saved without the sampling setting shift = 2.5." in export(model)[1]
    assert "in Quench's format" in export(model, "auto")[1]


def test_an_unknown_format_and_a_cancel_leave_no_file(output, monkeypatch):
    model = quantize(made())
    with pytest.raises(QuenchError, match="format: unknown value 'gguf'"):
        export(model, "gguf")
    monkeypatch.setattr(comfy.utils, "PROGRESS_BAR_HOOK", lambda *_, **__: management.interrupt_current_processing())
    with pytest.raises(management.InterruptProcessingException):
        export(model)
    assert not [path for path in output.rglob("*") if path.is_file()]


@pytest.mark.parametrize("flags", ["--matmul int8", "--weights-dtype w4a8 --fit fast --matmul int8 --format comfyui"])
def test_a_converted_file(flags, tmp_path):
    source, target = tmp_path / "in.safetensors", tmp_path / "diffusion_models" / "out.safetensors"
    tensors = {f"model.diffusion_model.{key}": value for key, value in weights("wan").items()}
    save_file(tensors, source, {"config": json.dumps({"transformer": {"text_dim": TEXT_DIM}})})
    assert main(["convert", str(source), str(target), *flags.split()]) == 0
    assert len(layers(target)) == 20 and ratio(stock(target), load(target.name, matmul="int8"), made()) <= 1.05


@pytest.mark.slow
@pytest.mark.parametrize("family", [name for name in LOADABLE if name not in ("wan", "flux")])
def test_every_family(family, tmp_path, monkeypatch):
    monkeypatch.setattr(management.args, "bf16_unet", True)
    source = write_files(family, tmp_path)
    model = quantize(stock(source))
    path, _ = export(model)
    theirs = stock(path)
    assert theirs.model.model_config.unet_config == model.model.model_config.unet_config
    name = max(layers(path), key=len)
    assert error(weight_of(theirs, name), weight_of(model, name)) < 0.01


@pytest.mark.slow
@pytest.mark.parametrize(
    ("markers", "kind"),
    [
        ({"v_pred": torch.zeros(0), "ztsnr": torch.zeros(0)}, "V_PREDICTION"),
        ({"edm_vpred.sigma_max": torch.tensor(77.7)}, "V_PREDICTION_EDM"),
        ({"edm_mean": torch.zeros(4), "edm_std": torch.ones(4)}, "EDM"),
    ],
)
def test_sdxl_keeps_its_prediction_type_and_its_text_width(markers, kind, tmp_path):
    source = write_files("sdxl", tmp_path)
    save_file(load_file(source) | markers, tmp_path / "marked.safetensors")
    original = stock(tmp_path / "marked.safetensors")
    model = quantize(original, overrides="attn2.to_k: w4a8", fit="fast", matmul="int8")
    path, text = export(model)
    theirs = stock(path)
    assert "no quantized convolutions" in text and "knows the model by their width" in text
    assert "Saved without" not in text and formats(path)["asym_w4a8_int8"]
    assert theirs.model.model_type is comfy.model_base.ModelType[kind]
    assert theirs.model.model_config.sampling_settings == original.model.model_config.sampling_settings
    for each in (theirs, model, original):
        each.model.test_family = "sdxl"
    assert ratio(theirs, model, original) <= 1.05
    converted = tmp_path / "converted.safetensors"
    flags = ["--format", "comfyui", "--overrides", "attn2.to_k: w4a8", "--fit", "fast"]
    assert main(["convert", str(tmp_path / "marked.safetensors"), str(converted), *flags]) == 0
    assert stock(converted).model.model_config.unet_config == original.model.model_config.unet_config
