"""The nodes through /prompt on a real server, with the host's default settings."""

import json

import pytest
import torch

from support import ROOT, error
from support.host import require_host
from support.server import Refused, node, outputs, running, workflow

HOST = require_host()


def quantize(**inputs):
    return node("QuenchQuantize", **inputs)


def lora(strength=1.0):
    return node("LoraLoaderModelOnly", lora_name="tiny_flux.safetensors", strength_model=strength)


def small(prompt):
    """An example with the small Flux in place of the real one, and with no text encoder or VAE."""
    prompt = {key: value for key, value in prompt.items() if key not in ("4", "9", "10", "11", "12", "13")}
    prompt["1"]["inputs"]["unet_name"] = "tiny_flux.safetensors"
    prompt["5"] = node("LotusConditioning")
    prompt["7"]["inputs"] |= {"width": 128, "height": 128}
    prompt["8"]["inputs"]["steps"] = 2
    return prompt | outputs(["3", 0], ["8", 0])


def test_the_example_runs_on_int8_kernels_through_inductor(server):
    expected, _ = server.sample()
    prompt = small(json.loads((ROOT / "tests" / "fixtures" / "flux_prompt.json").read_text()))
    latent, report = server.results(server.run(prompt))
    assert 0 < error(latent, expected) < 0.02
    assert report["bytes"] < 0.4 * report["source_bytes"]
    assert (report["blocks_compiled"], report["blocks_eager"]) == (6, [])
    image_layers = [layer for layer in report["layers"] if ".img_attn." in layer["name"] or "linear1" in layer["name"]]
    assert len(image_layers) == 9 and all(layer["kernel"].startswith("int8") for layer in image_layers), image_layers

    for strength, settings in ((1.0, {"seed": 1}), (0.5, {"size": 192, "cfg": 2.0})):
        latent, later = server.sample(quantize(), node("QuenchCompile"), lora(strength), **settings)
        assert error(latent, server.sample(lora(strength), **settings)[0]) < 0.04
        assert later["graphs_compiled"] == report["graphs_compiled"] > 0


def test_alternating_branches_repeat_exactly(server):
    chains = [(), (quantize(),), (lora(),), (quantize(), lora()), (lora(), quantize(weights_dtype="uint4"))]
    first = [server.sample(*chain)[0] for chain in chains]
    for chain, latent in reversed(list(zip(chains, first, strict=True))):
        server.sample(*chain, seed=5)  # so that the next result does not come from the host's cache
        assert torch.equal(server.sample(*chain)[0], latent)
    assert error(first[3], first[2]) < 0.025 < error(first[0], first[2]) / 10
    assert error(first[4], first[2]) < 0.2


@pytest.mark.parametrize(
    ("link", "message"),
    [
        (quantize(weights_dtype="int44"), "weights_dtype: unknown type 'int44'. Did you mean int4"),
        (quantize(overrides="qkv = int4"), "overrides: cannot read"),
        (node("QuenchCompile", keys="blocks.7"), "keys: 'blocks.7' names no module"),
        (node("QuenchCompile", options="{oops}"), "options: not valid JSON"),
    ],
)
def test_bad_input_is_named_and_the_server_goes_on(server, link, message):
    with pytest.raises(Refused, match=message):
        server.sample(link)
    assert server.sample(quantize(weights_dtype="bool"))[0].isfinite().all()


def test_the_stock_save_node_refuses(server):
    prompt = workflow(quantize()) | {"store": node("ModelSave", model=["m1", 0], filename_prefix="stock/model")}
    with pytest.raises(Refused, match="quantized by Quench"):
        server.run(prompt)
    assert not list((server.base / "output").rglob("stock/*"))


def test_node_inputs_are_only_ever_appended(server):
    """released_nodes.json is what users' workflows rely on. Add to it; never change what it has."""
    released = json.loads((ROOT / "tests" / "fixtures" / "released_nodes.json").read_text())
    found = {name: info for name, info in server.request("/object_info").items() if name.startswith("Quench")}
    assert found.keys() == released.keys()
    for name, info in found.items():
        assert info["description"] and as_released(describe(info), released[name]) == released[name]
        assert all(
            entry[1].get("tooltip")
            for group in ("required", "optional")
            for entry in info["input"].get(group, {}).values()
        )


def as_released(now, then):
    """Without the optional inputs and the choices that were appended. Saved workflows hold `hadamard` themselves."""

    def inputs(group):
        return [
            [name, kind, old[2] if name == "hadamard" else default, choices and choices[: len(old[3] or choices)]]
            for (name, kind, default, choices), old in zip(now[group], then[group], strict=False)
        ] + (now[group][len(then[group]) :] if group == "required" else [])

    return now | {group: inputs(group) for group in ("required", "optional")}


def describe(info):
    def inputs(group):
        entries = info["input"].get(group, {})
        return [
            [name, kind, settings.get("default"), choices(name, settings)] for name, (kind, settings) in entries.items()
        ]

    def choices(name, settings):
        """Not those that list the installation's files or ComfyUI's own types."""
        return None if "_name" in name or name in ("type", "scheduler") else settings.get("options")

    return {"required": inputs("required"), "optional": inputs("optional"), "outputs": info["output"]}


@pytest.mark.slow
def test_without_triton_or_a_compiler_every_node_registers_and_samples(server, tmp_path):
    from support.models import write_files

    write_files("flux", tmp_path / "models")
    (tmp_path / "blocked").mkdir()
    (tmp_path / "blocked" / "sitecustomize.py").write_text("import sys\nsys.modules['triton'] = None\n")
    env = {"PYTHONPATH": str(tmp_path / "blocked"), "PATH": "", "QUENCH_CACHE_DIR": str(tmp_path / "cache")}
    with running(HOST, tmp_path, env=env) as bare:
        assert bare.request("/object_info").keys() == server.request("/object_info").keys()
        assert error(bare.sample(quantize())[0], server.sample()[0]) < 0.02
        with pytest.raises(Refused, match=r"needs a C\+\+ compiler"):
            bare.sample(quantize(), node("QuenchCompile"))
