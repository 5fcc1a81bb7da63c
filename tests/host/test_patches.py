"""Other nodes' patches either work on our MODEL or are refused by name."""

import types

import pytest
import torch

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
import comfy.ops
import comfy.sd
from comfy.ldm.modules.attention import attention_pytorch
from comfy_api.torch_helpers import set_torch_compile_wrapper

from comfyui_quench import QuenchError
from support.graphs import BACKEND, calls, graphs, start_counting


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


def test_a_bypass_lora_works_after_and_is_refused_before():
    source, lora = build(), make_lora()

    def bypass(model):
        return comfy.sd.load_bypass_lora_for_models(model, None, lora, 1.0, 0)[0]

    plain = sample(quantize(source))
    sibling = bypass(source)
    expected = sample(sibling)
    assert torch.equal(sample(quantize(source)), plain), "the sibling's injected forwards must not be copied"
    assert error(sample(bypass(compiled(quantize(source), backend=BACKEND))), expected) < 0.025
    with pytest.raises(QuenchError, match=r"bypass LoRA comes before.*Move that node after"):
        quantize(sibling)


def test_patches_that_hold_float_layers_are_refused():
    source = build()
    block = source.get_model_object("diffusion_model.double_blocks.0")
    holder, closure, harmless, multigpu = (source.clone() for _ in range(4))
    holder.add_object_patch("diffusion_model.double_blocks.0", torch.nn.Sequential(block))
    closure.set_model_patch_replace(lambda args, extra: block(**args), "dit", "double_block", 0)
    multigpu.set_additional_models("multigpu", [build()])
    for model, name in (
        (holder, "object patch 'diffusion_model.double"),
        (closure, "patches_replace"),
        (multigpu, "GPU"),
    ):
        with pytest.raises(QuenchError, match=f"{name}.*Move that node after"):
            quantize(model)
    harmless.set_model_sampler_post_cfg_function(lambda args: args["denoised"] * bool(source.model))
    assert torch.equal(sample(quantize(harmless)), sample(quantize(source)))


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
