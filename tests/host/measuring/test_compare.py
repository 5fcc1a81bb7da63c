"""Quench Compare."""

import math

import pytest
import torch

from support import error
from support.models import TEXT_DIM, build, compiled, make_lora, quantize, report, with_lora

# isort: split
import folder_paths

import nodes
from comfyui_quench import QuenchError
from comfyui_quench.nodes import QuenchCompare
from comfyui_quench.nodes.host.measuring.compare.measure import compare
from comfyui_quench.nodes.host.measuring.compare.picture import as_picture, as_text
from support.graphs import BACKEND, graphs, start_counting
from support.server import node, workflow


def inputs(width=TEXT_DIM, channels=16, size=16):
    prompt = [[torch.randn(1, 40, width), {"pooled_output": torch.randn(1, 768)}]]
    return prompt, prompt, {"samples": torch.zeros(1, channels, size, size)}


class Decoder:
    """Any object that turns latents into pixels will do as the VAE."""

    def decode(self, latent):
        return latent[:, :3].movedim(1, -1).sigmoid()


def test_the_figures_are_those_of_the_stock_sampler():
    a, given = build(), inputs()
    b = quantize(a, "uint4")
    found = compare(a, b, *given, seed=3, steps=3, cfg=2.0, vae=Decoder())
    first, second = (
        Decoder().decode(nodes.KSampler().sample(model, 3, 3, 2.0, "euler", "simple", *given)[0]["samples"])
        for model in (a, b)
    )
    assert torch.equal(found.a.image, first[0]) and torch.equal(found.b.image, second[0])
    assert found.psnr == pytest.approx(-10 * math.log10((first - second).square().mean()), abs=1e-3)
    assert (found.a.weight_bytes, found.b.weight_bytes) == (a.model_size(), b.model_size())
    assert found.b.seconds_per_step > 0


def test_the_chart_finds_the_layer_at_fault_and_compiles_nothing_more():
    a, name = build(), "double_blocks.1.img_mlp.0"
    start_counting()
    b = compiled(quantize(a, overrides=f"{name}: uint3"), backend=BACKEND, fullgraph=True)
    found = compare(a, b, *inputs(), steps=2)
    packed, exact = (model.model.diffusion_model.get_submodule(name).weight for model in (b, a))
    assert found.errors.pop(name) == pytest.approx(error(packed.dequantize(), exact), rel=0.25)
    assert 0.003 < max(found.errors.values()) < 0.03 and found.errors["img_in"] == 0
    assert len(graphs) <= 4 and not report(b)["blocks_eager"] and not report(b)["recompiles"][1:]
    assert not any(layer._forward_pre_hooks for model in (a, b) for layer in model.model.modules())


def test_a_lora_on_the_same_tree_shows_in_its_layers_alone():
    a = build("wan")
    found = compare(a, with_lora(a, make_lora("wan", only="ffn.0")), *inputs(), steps=1)
    assert {name for name, value in found.errors.items() if value} == {f"blocks.{n}.ffn.0" for n in range(3)}
    assert "of latents" in as_text(found) and "with loading" in as_text(found)


@pytest.mark.slow
def test_convolutions():
    a = build("sd15")
    found = compare(a, quantize(a), *inputs(768, 4, 8), steps=1)
    assert 0.002 < found.errors["input_blocks.1.0.in_layers.2"] < 0.03


def test_equal_broken_and_unlike_models(tmp_path, monkeypatch):
    monkeypatch.setattr(folder_paths, "temp_directory", str(tmp_path))
    a, broken = build(), build()
    picture, text = QuenchCompare.execute(a, a, *inputs(), steps=1).result
    assert text.startswith("Identical results") and picture.shape[::3] == (1, 3)
    broken.model.diffusion_model.single_blocks[1].linear2.weight[0, 0] = math.nan
    found = compare(a, broken, *inputs(), steps=1)
    assert as_text(found).startswith("B gave NaN") and "nan%  single_blocks.1.linear2" in as_text(found)
    assert as_picture(found).isfinite().all()
    with pytest.raises(QuenchError, match="of one family"):
        compare(a, build("wan"), *inputs())


def test_it_shows_its_picture_and_text_through_the_server(server):
    prompt = {
        key: value for key, value in workflow(node("QuenchQuantize")).items() if key in ("m0", "m1", "text", "latent")
    }
    links = dict(model_a=["m0", 0], model_b=["m1", 0], positive=["text", 0], negative=["text", 0])
    shown = server.run(prompt | {"compare": node("QuenchCompare", latent_image=["latent", 0], steps=2, **links)})
    assert shown["compare"]["text"][0].startswith("PSNR")
    assert (server.base / "temp" / shown["compare"]["images"][0]["filename"]).stat().st_size > 10_000
