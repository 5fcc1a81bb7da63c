"""Other nodes' patches either work on our MODEL or are refused by name."""

import functools
import types
import weakref

import pytest
import torch
from safetensors.torch import load_file

from support import error
from support.models import (
    build,
    compiled,
    flux_controlnet,
    make_lora,
    quantize,
    random_weights,
    report,
    sample,
    with_lora,
)

# isort: split
import comfy.cldm.cldm
import comfy.controlnet
import comfy.ldm.flux.controlnet
import comfy.model_management as management
import comfy.ops
import comfy.sd
from comfy.ldm.modules.attention import attention_pytorch
from comfy_api.torch_helpers import set_torch_compile_wrapper
from comfy_extras.nodes_lora_extract import LoraSave

import nodes
from comfyui_quench import QuenchError
from comfyui_quench.nodes import QuenchOffload
from support.graphs import BACKEND, calls, graphs, start_counting
from support.offload import limit_memory, on_card
from support.shelves import use_folders


def replace_block(model):
    def patch(args, extra):
        out = extra["original_block"](args)
        return out | {"img": out["img"] * 0.5}

    model.set_model_patch_replace(patch, "dit", "double_block", 1)


def patch_one_attention(model):
    model.set_model_attn1_output_patch(lambda out, options: out * (-3 if options["block_index"] == 1 else 1))


def override_attention(model):
    model.set_model_optimized_attention(lambda q, k, v, *a, **kw: attention_pytorch(q * 3, k, v, *a, **kw))


def patch_forward(path):
    def apply(model):
        module = model.get_model_object(f"diffusion_model.{path}")
        forward = types.MethodType(lambda self, *a, **k: type(self).forward(self, *a, **k) * 0.3, module)
        model.add_object_patch(f"diffusion_model.{path}.forward", forward)

    return apply


PATCHES = {
    "block": replace_block,
    "attention output": patch_one_attention,
    "attention override": override_attention,
    "block forward": patch_forward("single_blocks.1"),
    "layer forward": patch_forward("single_blocks.2.linear2"),
}


def patched(model, patch):
    model = model.clone()
    patch(model)
    return model


def ours(model):
    return compiled(quantize(model), backend=BACKEND, fullgraph=True)


@pytest.mark.parametrize("name", PATCHES)
def test_block_patches_work_before_and_after(name):
    source, patch = build(), PATCHES[name]
    expected, model = sample(patched(source, patch)), ours(source)
    plain = sample(model)  # first, so that there are graphs which a patch could wrongly reuse
    assert error(plain, expected) > 0.06
    for candidate in (patched(model, patch), ours(patched(source, patch))):
        assert error(sample(candidate), expected) < 0.025
        assert report(candidate)["blocks_compiled"] == 6
    assert torch.equal(sample(model), plain)


def test_a_forward_hook_in_one_block_is_not_lost():
    source = build()
    model = ours(source)
    sample(model)
    for each in (source, model):
        each.model.diffusion_model.double_blocks[2].img_mlp[2].register_forward_hook(lambda m, args, out: out * -4)
    assert error(sample(model), sample(source)) < 0.025


def test_flux_controlnet():
    control = flux_controlnet()
    source = build()
    expected = sample(source, positive={"control": control})
    assert error(sample(source), expected) > 0.1
    assert error(sample(ours(source), positive={"control": control}), expected) < 0.025


@pytest.mark.slow
def test_a_control_lora_borrows_the_quantized_weights():
    source = build("sd15")
    config = {k: v for k, v in source.model.model_config.unet_config.items() if k != "out_channels"}
    network = comfy.cldm.cldm.ControlNet(**config, hint_channels=3)
    own = {k: v for k, v in random_weights(network, torch.float32).items() if "zero_convs" in k or "hint" in k}
    own |= {k: v for k, v in random_weights(network, torch.float32).items() if k.startswith("middle_block")}
    control = comfy.controlnet.ControlLora(own).set_cond_hint(torch.rand(1, 3, 64, 64))
    expected = sample(source, positive={"control": control})
    assert error(sample(source), expected) > 0.1
    assert error(sample(quantize(source), positive={"control": control}), expected) < 0.03


def test_a_bypass_lora_works_before_and_after():
    source, lora = build(), make_lora()

    def bypass(model):
        return comfy.sd.load_bypass_lora_for_models(model, None, lora, 1.0, 0)[0]

    plain = sample(quantize(source))
    sibling = bypass(source)
    expected = sample(sibling)
    assert torch.equal(sample(quantize(source)), plain), "the sibling's injected forwards must not be copied"
    after = sample(bypass(quantize(source)))
    assert error(after, expected) < 0.025 < error(plain, expected) / 2
    sample(sibling)  # so that its forwards are in place
    for model in (
        quantize(sibling),
        quantize(quantize(sibling, "uint4")),
        compiled(quantize(sibling), backend=BACKEND),
    ):
        assert error(sample(model), after) < 1e-5
    assert torch.equal(sample(sibling), expected)


LAYER = "diffusion_model.double_blocks.1.img_mlp.2"
HELD = {}


class Slots:
    __slots__ = ("layer",)

    def __init__(self, layer):
        self.layer = layer

    def __call__(self, x):
        return self.layer(x)


def by_global(layer):
    HELD["forward"] = layer.forward
    return lambda x: HELD["forward"](x)


def by_recursion(layer):
    def call(x, again=True):
        return call(x, False) if again else layer(x)

    return call


HOLDERS = {
    "closure": lambda model, layer: lambda x: layer(x),
    "bound method": lambda model, layer: layer.forward,
    "keyword-only default": lambda model, layer: lambda x, *, layer=layer: layer(x),
    "slots": lambda model, layer: Slots(layer).__call__,
    "partial": lambda model, layer: functools.partial(lambda x, held: held["a"][0](x), held={"a": [layer]}),
    "module": lambda model, layer: torch.nn.Sequential(layer),
    "recursion": lambda model, layer: by_recursion(layer),
    "patcher": lambda model, layer: lambda x: model.get_model_object(LAYER)(x),
    "model": lambda model, layer: lambda x, held=model.model: held.get_submodule(LAYER).forward(x),
    "weak reference": lambda model, layer: lambda x, held=weakref.ref(layer): held()(x),  # noqa: B008
    "global": lambda model, layer: by_global(layer),
}


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("node", ["quantize", "compile", "offload"])
def test_a_layer_that_an_earlier_patch_holds_takes_a_later_lora(holder, node):
    source, lora = on_card(build()), make_lora(only=LAYER.partition(".")[2], size=1.0)
    model, classes = source.clone(), [type(module) for module in source.model.modules()]
    call = HOLDERS[holder](model, model.get_model_object(LAYER))

    def patch(args, extra):
        return {"img": args["img"] + call(args["img"].repeat(1, 1, 4)), "txt": args["txt"]}

    model.set_model_patch_replace(patch, "dit", "double_block", 1)
    plain, expected = sample(model), sample(with_lora(model, lora))
    management.unload_all_models()
    small = quantize(model, lora="side_branch")
    small = {
        "quantize": small,
        "compile": compiled(small, backend=BACKEND),
        "offload": QuenchOffload.execute(small).result[0],
    }
    assert error(sample(with_lora(small[node], lora)), expected) < 0.025 < error(plain, expected) / 4
    assert torch.equal(sample(model), plain) and classes == [type(module) for module in source.model.modules()]


def test_the_input_model_keeps_its_layers_while_both_sample():
    source = build()
    source.set_model_patch_replace(lambda args, extra: extra["original_block"](args), "dit", "double_block", 1)
    layer, x, small = source.get_model_object(LAYER), torch.randn(3, 512), quantize(source, "uint4")
    own = layer(x)
    small.pre_run()
    assert torch.equal(layer(x), small.get_model_object(LAYER)(x))
    source.pre_run()
    assert torch.equal(layer(x), own)
    source.cleanup()
    small.cleanup()
    assert torch.equal(layer(x), own)


class Wrapper(torch.nn.Sequential):
    pass


def test_what_cannot_be_carried_over_is_refused_by_name(monkeypatch):
    monkeypatch.setitem(nodes.NODE_CLASS_MAPPINGS, "WrapBlocks", Slots)
    source = build()
    block = source.get_model_object("diffusion_model.double_blocks.0")
    wrapped, generator, multigpu = (source.clone() for _ in range(3))
    wrapped.add_object_patch("diffusion_model.double_blocks.0", Wrapper(block))
    generator.set_model_patch(Slots(each for each in [block]), "double_block")
    multigpu.set_additional_models("multigpu", [build()])
    for model, name in ((wrapped, "WrapBlocks.*double_blocks.0"), (generator, "WrapBlocks"), (multigpu, "GPU")):
        with pytest.raises(QuenchError, match=f"{name}.*Move that node after"):
            quantize(model)


def test_a_patch_of_an_object_of_settings_stays_on_its_branch():
    source = build()

    def patch(model):
        model.add_object_patch("diffusion_model.params.guidance_embed", False)
        model.add_object_patch("latent_format.scale_factor", 2.0)

    plain, small = sample(source), sample(quantize(source))
    assert error(sample(branch := patched(quantize(source), patch)), small) > 0.1
    assert torch.equal(sample(source), plain)
    sample(sibling := patched(source, patch))
    assert torch.equal(sample(quantize(source)), small) and error(sample(branch), sample(sibling)) < 0.025


@pytest.mark.parametrize("share", [10, 0])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_stock_node_extracts_a_full_diff(share, dtype, monkeypatch, tmp_path):
    use_folders(monkeypatch, tmp_path)
    source, lora = build(dtype=dtype), make_lora(size=0.5)
    limit_memory(monkeypatch, share)
    for name, model in {"float": source, "ours": quantize(source, lora="side_branch")}.items():
        LoraSave.execute(name, 8, "full_diff", True, with_lora(model, lora))
    expected, found = (load_file(next(tmp_path.rglob(f"{name}*.safetensors"))) for name in ("float", "ours"))
    assert found.keys() == expected.keys() and max(error(found[key], expected[key]) for key in found) < 0.02


def test_object_patches_of_settings_carry_over():
    from comfy_extras.nodes_model_advanced import ModelSamplingFlux

    source = build()
    shifted = ModelSamplingFlux().patch(source, 5.0, 5.0, 128, 128)[0]
    expected = sample(shifted)
    assert error(sample(quantize(source)), sample(source)) < 0.02, "a sibling's object patch must not be copied"
    assert error(sample(quantize(shifted)), expected) < 0.02 < error(sample(source), expected) / 2


@pytest.mark.parametrize("order", ["SQ", "QS", "QCS", "QSC", "SCQ"])
def test_with_the_stock_compile_node_the_quantized_model_runs(order):
    def stock(model):
        model = model.clone()
        set_torch_compile_wrapper(model, backend=BACKEND, keys=["diffusion_model.single_blocks.1"])
        return model

    start_counting()
    model = source = build()
    for step in order:
        model = {"S": stock, "Q": quantize, "C": lambda m: compiled(m, backend=BACKEND)}[step](model)
    lora = make_lora()
    assert error(sample(with_lora(model, lora)), sample(with_lora(quantize(source), lora))) < 1e-5
    assert graphs and all(calls(graph, "quench.linear") for graph in graphs)
    result, last = report(model), order.replace("Q", "")[-1]
    assert result["blocks_compiled"] == (6 if last == "C" else 0)
    assert len(result["blocks_eager"]) == (6 if order == "QCS" else 0)
