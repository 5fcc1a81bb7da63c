"""Reading ComfyUI's quantized formats, against comfy-kitchen's own decoding."""

import json

import pytest
import torch
from safetensors.torch import save_file

from comfyui_quench.errors import QuenchError
from comfyui_quench.quant.checkpoint import Hint, open_checkpoint, save_checkpoint
from comfyui_quench.quant.packed import PackedWeight
from support import error
from support.comfy_files import FORMATS, NEWER, comfy_layer_tensors, note

KEY = "m.fc.weight"


@pytest.fixture
def opened(tmp_path):
    def open_layer(tensors, metadata=None, **options):
        tensors = {f"m.fc.{name}": value.contiguous() for name, value in tensors.items() if value is not None}
        save_file(tensors, tmp_path / "a.safetensors", metadata)
        return open_checkpoint(tmp_path / "a.safetensors", **options)

    return open_layer


def weight(rows=160, columns=320):
    return torch.randn(rows, columns) * torch.rand(rows, 1).add(0.1) * torch.rand(columns).add(0.1) / 30


@pytest.mark.parametrize("name", [*FORMATS, *NEWER])
def test_each_format_stays_packed_with_the_same_values(name, opened, tmp_path):
    tensors, meant = comfy_layer_tensors(weight(), name, a_later_option=1)
    file = opened(tensors | {"input_scale": torch.ones(())})
    packed, entry = file.read(KEY), file.entries[KEY]
    assert (
        list(file.entries) == [KEY] and file.format.startswith("comfy") and entry.specs == packed.specs and entry.matmul
    )
    assert error(packed.decode(), meant) < 1e-6
    assert packed.nbytes <= entry.stored_bytes + 4 * len(meant) + 256, "at most a scale for each row, and the levels"
    save_checkpoint(tmp_path / "ours.safetensors", {KEY: packed})
    assert torch.equal(open_checkpoint(tmp_path / "ours.safetensors").read_dense(KEY), packed.decode())


@pytest.mark.parametrize(
    ("name", "part"),
    [("fp8", "weight"), ("w4a8", "weight_s_rel"), ("mxfp8", "weight_scale"), ("nvfp4", "weight_scale")],
)
def test_fp8_may_be_stored_as_bytes(name, part, opened):
    tensors, meant = comfy_layer_tensors(weight(), name)
    assert error(opened(tensors | {part: tensors[part].view(torch.uint8)}).read_dense(KEY), meant) < 1e-6


def test_fp8_without_a_scale(opened):
    codes = weight().to(torch.float8_e4m3fn)
    packed = opened({"weight": codes, "comfy_quant": note(format="float8_e4m3fn")}).read(KEY)
    assert isinstance(packed, PackedWeight) and torch.equal(packed.decode(), codes.float())


@pytest.mark.parametrize("layer", ["m.fc", "fc"])
def test_options_in_the_header_and_under_params(layer, tmp_path):
    tensors, meant = comfy_layer_tensors(weight(), "int8_convrot")
    fields = {"format": "int8_tensorwise", "params": {"convrot": True, "convrot_groupsize": 64}}
    layers = {layer: fields | {"full_precision_matrix_mult": True}, "gone": {"format": "unheard_of"}}
    stem = "m.fc." if layer == "m.fc" else "model.diffusion_model.fc."
    tensors = {stem + name: value for name, value in tensors.items() if name != "comfy_quant"}
    save_file(tensors, tmp_path / "a.safetensors", {"_quantization_metadata": json.dumps({"layers": layers})})
    file = open_checkpoint(tmp_path / "a.safetensors")
    assert error(file.read_dense(f"{stem}weight"), meant) < 1e-6 and not file.entries[f"{stem}weight"].matmul


def test_pre_quant_scale(opened):
    (tensors, meant), factors = comfy_layer_tensors(weight(), "nvfp4"), (torch.rand(320) + 0.5).bfloat16()
    packed = opened(tensors | {"pre_quant_scale": factors}).read(KEY)
    assert packed.specs[0].smooth and error(packed.decode(), meant * factors) < 1e-6


@pytest.mark.parametrize("name", ["mxfp8", "nvfp4"])
@pytest.mark.parametrize("shape", [(131, 96), (40, 100)])
def test_padding_is_cut_off(name, shape, opened):
    tensors, meant = comfy_layer_tensors(weight(*shape), name)
    file = opened(tensors, hints={KEY: Hint("linear", shape)})
    assert file.entries[KEY].packed == (shape[1] == 96) and error(file.read_dense(KEY), meant) < 1e-6


@pytest.mark.parametrize("name", ["fp8", "int8_convrot", "nvfp4", "mxfp8"])
def test_a_bank_of_experts(name, opened):
    experts = [comfy_layer_tensors(weight(64, 128) * (1 + at), name, num_experts=3) for at in range(3)]
    tensors = {part: torch.stack([each[part] for each, _ in experts]) for part in experts[0][0]}
    file = opened(tensors | {"comfy_quant": tensors["comfy_quant"][0]})
    assert error(file.read(KEY), torch.stack([meant for _, meant in experts])) < 1e-6


NAN = torch.tensor(torch.nan)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("int8", lambda t: {"comfy_quant": note(format="int3_magic")}, "format 'int3_magic'"),
        ("int8", lambda t: {"comfy_quant": note()}, "format None"),
        ("int8", lambda t: {"comfy_quant": t["comfy_quant"][:-3]}, "not valid JSON"),
        ("int8", lambda t: {"comfy_quant": None}, "int8 codes"),
        ("int8", lambda t: {"weight_scale": None}, "lacks its weight_scale"),
        ("int8", lambda t: {"weight": None}, "without its weight"),
        ("int8", lambda t: {"weight": t["weight"].float()}, "weight cannot be float32"),
        (
            "int8",
            lambda t: {"weight_scale": t["weight_scale"].t()},
            r"weight_scale cannot be float32 of shape \(1, 160",
        ),
        ("int8", lambda t: {"weight_scale": t["weight_scale"] * NAN}, "NaN or infinite scales"),
        ("int8", lambda t: {"comfy_quant": note(format="int8_tensorwise", convrot=True)}, "convrot_groupsize 256"),
        ("w4a4", lambda t: {"comfy_quant": note(format="convrot_w4a4", convrot_groupsize=32)}, "power of 4"),
        ("w4a4", lambda t: {"comfy_quant": note(format="convrot_w4a4", convrot_groupsize=[])}, "is no size"),
        ("w4a8", lambda t: {"weight_s_channel": None}, "lacks its weight_s_channel"),
        ("w4a8", lambda t: {"weight_codebook": None}, "lacks its weight_codebook"),
        ("w4a8", lambda t: {"weight_codebook": t["weight_codebook"][:8]}, "weight_codebook cannot be"),
        ("w4a8", lambda t: {"weight_codebook": t["weight_codebook"] * NAN}, "NaN or infinite levels"),
        ("w4a8", lambda t: {"weight_s_rel": t["weight_s_rel"][:, :-1]}, "weight_s_rel cannot be"),
        ("w4a8", lambda t: {"weight_correction": torch.ones(20, 160)}, "weight_correction"),
        ("fp8", lambda t: {"weight_scale": None}, "lacks its weight_scale"),
        ("nvfp4", lambda t: {"weight_scale_2": None}, "lacks its weight_scale_2"),
        ("nvfp4", lambda t: {"weight_scale": t["weight_scale"][:160]}, "weight_scale cannot be"),
        ("nvfp4", lambda t: {"pre_quant_scale": torch.ones(160)}, "pre_quant_scale cannot be"),
        ("mxfp8", lambda t: {"weight_scale": t["weight_scale"].view(torch.uint8) | 255}, "NaN or infinite scales"),
    ],
)
def test_damage_is_refused_with_the_layer(name, change, cause, opened):
    tensors, _ = comfy_layer_tensors(weight(), name)
    with pytest.raises(QuenchError, match=cause) as caught:
        opened(tensors | change(tensors)).read(KEY)
    assert "a.safetensors" in str(caught.value) and "m.fc." in str(caught.value)
