"""Quench Load Model against the diffusers model that the same folder gives."""

import json

import pytest
import torch

from support import error
from support.checkpoints import edit_json
from support.diffusers_families import CASES, make_pipeline, outputs, tiny, write_float, write_sdnq
from support.models import quantize, report, with_lora
from support.shelves import load, use_folders

# isort: split
from comfyui_quench.cli.main import main as quench
from comfyui_quench.errors import QuenchError

pytest.importorskip("diffusers")


@pytest.fixture
def models(monkeypatch, tmp_path):
    return use_folders(monkeypatch, tmp_path)


def tiered(slow):
    return [pytest.param(family, marks=pytest.mark.slow) if family in slow else family for family in CASES]


def types_of(model):
    return {layer["name"]: layer["weights_dtype"] for layer in report(model)["layers"] if layer["kernel"] != "host"}


@pytest.mark.parametrize("family", tiered(slow=("schnell", "wan_image", "sdxl")))
def test_float_folder(family, models):
    reference = write_float(models / "model", tiny(family), max_shard_size="1MB")
    model = load("model")
    assert type(model.model.model_config).__name__ == CASES[family].host_class
    assert error(*outputs(family, model, reference)) < 1e-4
    packed = load("model", weights_dtype="int8", matmul="off")
    assert packed.model_size() < model.model_size() and set(types_of(packed).values()) == {"int8"}
    assert torch.equal(
        outputs(family, packed, reference)[0], outputs(family, quantize(model, matmul="off"), reference)[0]
    )


@pytest.mark.parametrize("family", tiered(slow=("schnell", "chroma", "zimage")))
def test_sdnq_folder(family, models):
    part = make_pipeline(models / "a pipeline ü", "Any") / ("unet" if family == "sdxl" else "transformer")
    reference = write_sdnq(part, tiny(family), weights_dtype="uint4", use_svd=True, quant_conv=True)
    model = load("a pipeline ü", matmul="off")
    assert error(*outputs(family, model, reference)) < 1e-4
    layers = [layer for layer in report(model)["layers"] if layer["kernel"] != "host"]
    assert layers and all(layer["weights_dtype"] == "uint4" and layer["kernel"] for layer in layers)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("flux", dict(weights_dtype="int8", use_quantized_matmul=True, use_hadamard=True, add_skip_keys=False)),
        ("flux2", dict(weights_dtype="float5_e2m2fn", use_svd=True, add_skip_keys=False)),
        ("wan", dict(weights_dtype="uint3", use_codebook=True, codebook_steps=1)),
        ("qwen", dict(weights_dtype="uint2", use_dynamic_quantization=True)),
        pytest.param("sdxl", dict(quant_conv=True, use_quantized_matmul_conv=True), marks=pytest.mark.slow),
        pytest.param("sdxl", dict(weights_dtype="int4", quant_conv=True, group_size=-2), marks=pytest.mark.slow),
        ("flux", dict(weights_dtype="int4", quant_conv=True, group_size=-2)),
    ],
)
def test_other_sdnq_settings(family, settings, models):
    reference = write_sdnq(models / "model", tiny(family), **settings)
    model = load("model", matmul="off")
    assert error(*outputs(family, model, reference)) < 1e-4
    assert types_of(model) and not report(model)["notes"]


def test_a_bfloat16_folder_as_they_are_published(models):
    reference = write_sdnq(models / "model", tiny("wan").bfloat16(), weights_dtype="uint4", dequantize_fp32=False)
    assert error(*outputs("wan", load("model", matmul="off"), torch.nn.Module.float(reference))) < 1e-4


def test_fused_layers_keep_a_type_for_each_part(models):
    kinds = {"int8": ["to_k"], "float6_e3m2fn": ["to_v"]}
    settings = dict(modules_dtype_dict=kinds, modules_to_not_convert=["add_k_proj"], modules_to_not_use_matmul=["ff"])
    reference = write_sdnq(models / "model", tiny("flux"), weights_dtype="uint4", **settings)
    model = load("model", matmul="off")
    assert error(*outputs("flux", model, reference)) < 1e-4
    assert types_of(model)["single_blocks.1.linear1"] == "uint4+int8+float6_e3m2fn"
    assert "double_blocks.0.txt_attn.qkv" not in types_of(model) and "memory of floats" in report(model)["notes"][0]

    fast = load("model", matmul="int8")
    assert 1e-4 < error(*outputs("flux", fast, reference)) < 0.03
    layers = {layer["name"]: layer for layer in report(fast)["layers"]}
    assert "int8" in layers["single_blocks.1.linear1"]["kernel"]
    assert layers["double_blocks.0.img_mlp.0"]["reason"] == "the checkpoint asks for float activations"


def test_a_lora_with_diffusers_keys_reaches_its_rows_of_a_fused_layer(models):
    reference = write_sdnq(models / "model", tiny("flux"), weights_dtype="uint4")
    model, tensors = load("model", matmul="off"), {}
    plain = outputs("flux", model, reference)[1]
    for name in ("transformer_blocks.0.attn.to_v", "single_transformer_blocks.1.proj_mlp"):
        layer = reference.get_submodule(name)
        down, up = torch.randn(4, 64) / 8, torch.randn(256 if "mlp" in name else 64, 4) / 2
        layer.register_forward_hook(lambda _, args, out, delta=up @ down: out + args[0] @ delta.T)
        tensors |= {f"transformer.{name}.lora_A.weight": down, f"transformer.{name}.lora_B.weight": up}
    actual, expected = outputs("flux", with_lora(model, tensors), reference)
    assert error(actual, expected) < 1e-4 and error(plain, expected) > 0.05


@pytest.mark.parametrize("family", ["flux", pytest.param("sdxl", marks=pytest.mark.slow)])
@pytest.mark.parametrize("target", ["converted", "converted.safetensors"])
def test_what_the_command_converts(family, target, models):
    reference = write_float(models / "model", tiny(family))
    assert not quench(["convert", str(models / "model"), str(models / target)])
    model = load(target, matmul="off")
    expected = load("model", weights_dtype="int8", matmul="off")
    assert types_of(model) == types_of(expected)
    assert error(outputs(family, model, reference)[0], outputs(family, expected, reference)[0]) < 1e-5


def test_diffusers_keys_without_a_config(models):
    reference = write_float(models / "model", tiny("schnell", attention_head_dim=128, axes_dims_rope=(16, 56, 56)))
    (models / "model" / "diffusion_pytorch_model.safetensors").rename(models / "alone.safetensors")
    assert error(*outputs("schnell", load("alone.safetensors"), reference)) < 1e-4


def test_settings_that_only_a_config_holds(models):
    write_float(models / "edit", tiny("qwen", zero_cond_t=True))
    assert load("edit").model.diffusion_model.default_ref_method == "index_timestep_zero"

    write_float(make_pipeline(models / "xl", "StableDiffusionXLPipeline") / "unet", tiny("sdxl"))
    assert load("xl").model.model_type.name == "EPS"
    (models / "xl" / "scheduler").mkdir()
    scheduler = {"prediction_type": "v_prediction", "rescale_betas_zero_snr": True}
    (models / "xl" / "scheduler" / "scheduler_config.json").write_text(json.dumps(scheduler))
    model = load("xl").model
    assert model.model_type.name == "V_PREDICTION" and model.model_sampling.sigma_max > 1000


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        ("sdxl", {"act_fn": "gelu"}, "act_fn = 'gelu', which ComfyUI"),
        ("wan", {"ffn_dim": 128}, r"size mismatch for blocks\.0\.ffn\.0\.weight"),
        (
            "wan",
            {"_class_name": "SomeNewModel"},
            "not a diffusion model that Quench recognises: it holds a SomeNewModel",
        ),
        ("flux", {"patch_size": 2}, "patch_size = 2, which ComfyUI"),
        ("flux", {"num_attention_heads": "two"}, "does not fit"),
        ("qwen", {"num_attention_heads": 2**30}, "does not fit"),
    ],
)
def test_a_config_that_contradicts_the_weights(family, change, message, models):
    write_float(models / "model", tiny(family))
    edit_json(models / "model" / "config.json", **change)
    with pytest.raises(QuenchError, match=message) as caught:
        load("model")
    assert str(models / "model") in str(caught.value)
