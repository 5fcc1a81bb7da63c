"""Options, patterns and the default choice of layers."""

import pytest
import torch
from torch import nn

from comfyui_quench import QuenchError, quantize
from comfyui_quench.quant.options import QuantOptions
from comfyui_quench.quant.patterns import matches
from comfyui_quench.quant.selection import LayerInfo, activations_for, select

# For each family under its diffusers names: what stays in float, and what is quantized.
DEFAULTS = {
    "flux": (
        "single_transformer_blocks.0.norm.linear time_text_embed.text_embedder.linear_1 context_embedder x_embedder "
        "proj_out norm_out.linear",
        "single_transformer_blocks.1.norm.linear single_transformer_blocks.0.proj_out transformer_blocks.0.attn.to_q",
    ),
    "chroma": (
        "distilled_guidance_layer.layers.0.linear_1 distilled_guidance_layer.layers.1.linear_1 proj_out",
        "transformer_blocks.0.ff.net.2",
    ),
    "qwen": (
        "transformer_blocks.0.img_mod.1 txt_in img_in",
        "transformer_blocks.0.txt_mod.1 transformer_blocks.10.img_mod.1",
    ),
    "wan": ("patch_embedding condition_embedder.image_embedder.ff.net.0.proj proj_out", "blocks.0.ffn.net.0.proj"),
    "nadit": ("emb_in.proj_in txt_in vid_in.proj vid_out.proj", "blocks.0.mlp.vid.proj_in"),
    "unet": ("conv_in time_embedding.linear_1 conv_out", "mid_block.resnets.0.conv1 up_blocks.0.upsamplers.0.conv"),
    "unknown": ("stem.0 stem.2 head", "stages.0.mix stages.0.out stages.1.mix stages.1.out"),
    "no blocks": ("", "x_embedder hidden proj_out"),
}


def layers(names, kind="linear", shape=(64, 64)):
    return dict.fromkeys(names.split(), LayerInfo(kind, shape))


@pytest.mark.parametrize("family", DEFAULTS)
def test_defaults(family):
    kept, quantized = DEFAULTS[family]
    selection = select(layers(f"{kept} {quantized}"), QuantOptions())
    assert (list(selection.skipped), list(selection.specs)) == (kept.split(), quantized.split())


def test_skip_beats_overrides_which_beat_the_defaults():
    options = QuantOptions.parse(skip="blocks.0", overrides="blocks.*.a: uint4\nblocks: int6\nhead: int7")
    selection = select(layers("blocks.0.a blocks.1.a blocks.1.b head stem"), options)
    assert {name: spec.dtype for name, spec in selection.specs.items()} == {
        "blocks.1.a": "uint4",
        "blocks.1.b": "int6",
        "head": "int7",
    }
    assert selection.skipped["blocks.0.a"] == "skip: blocks.0"


def test_convs_can_be_left_and_tiny_layers_are():
    given = layers("conv", "conv", (64, 64, 3, 3)) | layers("tiny", shape=(8, 8)) | layers("thin", shape=(900, 2))
    assert list(select(given, QuantOptions()).specs) == ["conv"]
    assert select(given, QuantOptions(quant_conv=False)).skipped["conv"] == "quant_conv is off"


def test_modulation_keeps_float_activations():
    specs = tuple(select(layers("a"), QuantOptions()).specs.values())
    for name, expected in (("b.1.img_mod.lin", "float"), ("b.1.norm1.linear", "float"), ("b.1.model.lin", "int8")):
        assert activations_for(name, specs, 1, "int8")[0] == expected


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        *[
            (p, True)
            for p in ("qkv", "img_attn.qkv", "double_blocks.1", "*attn*", "double_blocks.*.img_attn", ".double_blocks")
        ],
        *[
            (p, True)
            for p in ("diffusion_model.double_blocks.1.img_attn.qkv.weight", "double_blocks.1.", "double_blocks.[0-3]")
        ],
        *[(p, False) for p in ("attn", "double_blocks.10", "blocks.1", ".img_attn", "*mod*", "qkv.bias", "(")],
    ],
)
def test_patterns(pattern, expected):
    assert matches(pattern, "double_blocks.1.img_attn.qkv") == expected


def test_text_as_people_type_it():
    options = QuantOptions.parse(
        weights_dtype=" UINT4 ", skip='\ufeff"a", b ;c\r\n\r\n# d\ne,', overrides="a : Int6 # why\r\n'b': bool, c:int8"
    )
    assert (options.weights_dtype, options.skip) == ("uint4", ("a", "b", "c", "e"))
    assert options.overrides == (("a", "int6"), ("b", "uint1"), ("c", "int8"))
    assert QuantOptions.parse(**vars(options)) == options
    assert QuantOptions.parse(weights_dtype=torch.int8) == QuantOptions()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights_dtype": "int88"}, "weights_dtype: unknown type 'int88'. Did you mean int8"),
        ({"matmul": "fast"}, "matmul: unknown value 'fast'. Choose one of auto, int8, fp8, off"),
        ({"group_size": -2}, "group_size: -2 is not allowed. Use 0"),
        ({"svd_rank": 1.5}, "svd_rank: 1.5 is not allowed"),
        ({"hadamard": "maybe"}, "hadamard: unknown value"),
        ({"skip": 3}, "skip: expected names"),
        ({"overrides": "attn int8"}, "overrides: cannot read 'attn int8'. Write one `pattern: type`"),
        ({"overrides": "attn: nf4"}, r"overrides \(attn\): unknown type 'nf4'"),
        ({"groupsize": 32}, "Unknown option 'groupsize'. Did you mean group_size"),
    ],
)
def test_bad_options_name_the_field_and_the_remedy(options, message):
    with pytest.raises(QuenchError, match=message):
        quantize(nn.Linear(64, 64), **options)


def test_a_pattern_that_matches_nothing_is_reported():
    with pytest.warns(UserWarning, match="skip: 'tail' matches no layer. Layer names look like 'head'"):
        quantize(nn.ModuleDict({"head": nn.Linear(64, 64)}), skip="tail")
