"""Reading what the installed sdnq writes."""

import json

import pytest
import torch

from comfyui_quench.quant.checkpoint import open_checkpoint
from comfyui_quench.quant.checkpoint.sdnq import layer as sdnq_layer
from comfyui_quench.quant.checkpoint.sdnq.codes import code_type
from comfyui_quench.quant.checkpoint.sdnq.patterns import Patterns
from support import error
from support.checkpoints import check_case, edit_json, need_sdnq
from support.sdnq_files import LAYERS, MATMUL, read_case, write_case

SVD = {"use_svd": True, "svd_rank": 8}
HADAMARD = {"use_hadamard": True}
TWO_FACED = {"up_square.weight"}  # grouped, its tensors are exactly those of a Conv2d
MODES = {
    "plain": {},
    "rows": {"group_size": -1},
    "groups+svd": {"group_size": 16} | SVD,
    "matmul": MATMUL,
    "matmul+groups+hadamard": {"group_size": 32} | MATMUL | HADAMARD,
    "matmul+svd+hadamard": {"use_svd": True, "svd_rank": 32, "hadamard_group_size": 100} | MATMUL | HADAMARD,
}


@pytest.fixture(autouse=True)
def sdnq():
    return need_sdnq()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int6", "uint4", "uint3", "float8_e4m3fn", "float5_e2m2fn"])
def test_every_layout(tmp_path, dtype, mode):
    unreadable = check_case(write_case(tmp_path, {"weights_dtype": dtype} | MODES[mode]))
    assert unreadable <= TWO_FACED


def test_every_type_name(tmp_path, sdnq):
    names = sorted(sdnq.common.accepted_weight_dtypes)
    assert len(names) > 180
    for name in names:
        assert not check_case(write_case(tmp_path / name, {"weights_dtype": name, "group_size": 64}, ["linear"]))


@pytest.mark.parametrize("dtype", ["uint1", "int2", "int12", "int16", "uint16", "fp16", "int32", "float16_e3m12fn"])
@pytest.mark.parametrize("mode", ["groups+svd", "matmul"])
def test_rare_widths_in_every_layer(tmp_path, dtype, mode):
    assert check_case(write_case(tmp_path, {"weights_dtype": dtype} | MODES[mode])) <= TWO_FACED


@pytest.mark.parametrize(
    "settings",
    [
        {"weights_dtype": "uint4", "use_codebook": True},
        {"weights_dtype": "uint2", "use_codebook": True, "group_size": 16} | SVD | HADAMARD | MATMUL,
        {"weights_dtype": "uint8", "use_codebook": True, "group_size": -2},
        {"weights_dtype": "uint3", "use_codebook": True, "group_size": -2},
        {"weights_dtype": "uint16", "use_codebook": True, "group_size": -2},
        {"weights_dtype": "int8", "group_size": -2},
        {"weights_dtype": "uint8", "group_size": -2} | MATMUL | SVD,
        {"weights_dtype": "float8_e4m3fn", "group_size": -2, "use_quantized_matmul_conv": True},
        {"weights_dtype": "int4", "group_size": -2} | HADAMARD,
        {"weights_dtype": "uint4", "scale_dtype": "uint8"},
        {"weights_dtype": "int8", "scale_dtype": "float8_e4m3fn"} | MATMUL,
        {"weights_dtype": "uint4", "scale_dtype": "uint6", "zero_point_dtype": "int5"},
        {"weights_dtype": "uint8", "scale_dtype": "uint4", "zero_point_dtype": "none", "group_size": 16},
        {"weights_dtype": "uint4", "zero_point_dtype": "bfloat16"},
        {"weights_dtype": "uint4", "scale_dtype": "uint4", "use_codebook_scale": True},
        {"weights_dtype": "uint2", "use_codebook": True, "scale_dtype": "int8"},
        {"weights_dtype": "uint3", "use_dynamic_quantization": True, "dynamic_loss_threshold": 0.05} | SVD | MATMUL,
        {"weights_dtype": "int3", "modules_dtype_dict": {"minimum_6bit": ["conv*"], "UINT8": [".up"], "2bit": ["odd"]}},
        {"modules_quant_config": {"linear": {"weights_dtype": "uint4"} | HADAMARD, "conv*": {"group_size": 16}}},
    ],
    ids=lambda settings: ",".join(str(value) for value in settings.values())[:50],
)
def test_rarer_features(tmp_path, settings):
    check_case(write_case(tmp_path, settings))


@pytest.mark.parametrize("settings", [{"group_size": -2}, {"scale_dtype": "uint4"}])
def test_a_hidden_shape_is_found_from_the_bias_or_not_guessed(tmp_path, settings):
    settings = settings | {"weights_dtype": "int4", "quant_conv": False}
    assert check_case(write_case(tmp_path, settings, ["linear", "square"])) == {"square.weight"}


def test_16_bit_scales_and_factors_keep_their_size(tmp_path):
    settings = {"weights_dtype": "uint4", "dequantize_fp32": False} | SVD
    check_case(write_case(tmp_path, settings, ["linear", "conv2d"], torch.bfloat16))
    for key in ("linear.weight", "conv2d.weight"):
        entry = open_checkpoint(tmp_path).entries[key]
        assert entry.dtype == torch.bfloat16 and entry.nbytes == entry.stored_bytes


def test_only_layers_without_a_packed_form_are_dense(tmp_path):
    hints, _ = read_case(write_case(tmp_path, {"weights_dtype": "uint4"}))
    entries = open_checkpoint(tmp_path, hints=hints).entries
    assert [key for key in hints if not entries[key].packed] == ["up_square.weight"]
    assert len(hints) == len(LAYERS) - 1  # sdnq cannot group the other transposed convolution


@pytest.mark.parametrize("settings", [MATMUL, {"weights_dtype": "int5"}, {"weights_dtype": "int11"}])
def test_layers_that_are_converted_in_several_steps(tmp_path, monkeypatch, settings):
    monkeypatch.setattr(sdnq_layer, "rows_at_a_time", lambda columns: 32)
    check_case(write_case(tmp_path, settings))


def test_layers_that_should_not_use_quantized_matmul(tmp_path):
    write_case(tmp_path, MATMUL | {"modules_to_not_use_matmul": ["square"]}, ["linear", "square"])
    entries = open_checkpoint(tmp_path).entries
    assert entries["linear.weight"].matmul and not entries["square.weight"].matmul


@pytest.mark.parametrize(
    ("settings", "marked", "older"),
    [({"weights_dtype": "fp5"}, "0.2.2", "0.2.1"), (HADAMARD, "0.2.0", "0.1.9"), (HADAMARD, ..., "0.1.9")],
)
def test_an_ambiguous_version_warns_and_can_be_overridden(tmp_path, settings, marked, older):
    write_case(tmp_path, settings, ["linear"])
    assert not open_checkpoint(tmp_path).warnings
    edit_json(tmp_path / "quantization_config.json", sdnq_version=marked)
    check_case(tmp_path)
    newer, chosen = open_checkpoint(tmp_path), open_checkpoint(tmp_path, sdnq_version=older)
    assert f"sdnq_version to {older}" in newer.warnings[0] and not chosen.warnings
    assert error(chosen.read_dense("linear.weight"), newer.read_dense("linear.weight")) > 0.01


def test_the_convolutions_of_a_diffusers_unet_need_no_hints(tmp_path, sdnq):
    from support.diffusers_folders import tiny_unet

    model = tiny_unet()
    shapes = {key: tuple(value.shape) for key, value in model.state_dict().items()}
    model = sdnq.sdnq_post_load_quant(model, quant_conv=True, minimum_allowed_numel=0, **MATMUL)
    sdnq.save_sdnq_model(model, tmp_path, max_shard_size="200KB")
    checkpoint = open_checkpoint(tmp_path)
    assert len(checkpoint.files) > 2 and not checkpoint.warnings
    assert {key: entry.shape for key, entry in checkpoint.entries.items()} == shapes
    assert checkpoint.entries["mid_block.resnets.0.conv1.weight"].specs[0].kind == "conv"
    assert json.loads((tmp_path / "config.json").read_text())["_class_name"] == checkpoint.config["_class_name"]
    for key, expected in sdnq.dequantizer.dequantize_sdnq_model(model).state_dict().items():
        assert torch.allclose(checkpoint.read_dense(key), expected, atol=1e-7), key


def test_patterns_match_as_in_sdnq(sdnq):
    keys = ["proj_out.weight", "proj_out_2.weight", "blocks.1.proj_out.weight", "blocks.10.attn.to_q.weight"]
    patterns = [".proj_out", "proj_out", "attn.to_q", "blocks.1.*", "blocks.1*", "*.to_q.*", "*_2", "b.ocks*", keys[2]]
    for pattern in patterns:
        expected = [sdnq.utils.check_param_name_in(key, [pattern]) is not None for key in keys]
        assert [bool(Patterns([pattern], "").find(key)) for key in keys] == expected, pattern


@pytest.mark.parametrize("bits", range(1, 16))
def test_bit_layouts_over_more_than_one_chunk(sdnq, bits):
    kind = code_type(f"uint{bits}")
    codes = torch.randint(2**bits, ((2**16 + 3) * kind.block,), dtype=torch.uint8 if bits <= 8 else torch.int32)
    stored = codes if bits == 8 else sdnq.packed_int.pack_int(codes, f"uint{bits}")
    assert torch.equal(kind.codes(stored), codes)
    assert bits > 8 or torch.equal(kind.store(codes), stored)
