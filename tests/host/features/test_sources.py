"""Sources that are fp8 already, or in one of the host's quantized formats."""

import json

import pytest
import torch

from support import error
from support.models import FLUX, compiled, quantize, random_weights, report, sample, skeleton

# isort: split
import comfy.sd
from comfy.quant_ops import QUANT_ALGOS, QuantizedTensor

from comfyui_quench import gather
from support.graphs import BACKEND

FORMATS = {
    "float8_e4m3fn": {"scale": "recalculate"},
    "float8_e5m2": {"scale": "recalculate"},
    "nvfp4": {},
    "mxfp8": {},
    "int8_tensorwise": {"per_channel": True, "convrot": True, "convrot_groupsize": 64},
    "convrot_w4a4": {"convrot_groupsize": 64},
    "asym_w4a8_int8": {"convrot_groupsize": 64},
}


def weights():
    return random_weights(skeleton(("Flux", FLUX), torch.float32, "meta").diffusion_model, torch.float32)


def in_host_format(name, smooth=False):
    """A checkpoint's tensors, and the float tensors that they stand for."""
    tensors, meant = weights(), weights()
    for key in [key for key, value in tensors.items() if value.ndim == 2 and "_blocks." in key]:
        stem, smoothing = key.removesuffix("weight"), torch.rand(tensors[key].shape[1]) + 0.5 if smooth else 1.0
        packed = QuantizedTensor.from_float(tensors[key], QUANT_ALGOS[name]["comfy_tensor_layout"], **FORMATS[name])
        meant[key] = packed.dequantize() * smoothing
        config = {"format": name} | {k: v for k, v in FORMATS[name].items() if k.startswith("convrot")}
        tensors |= packed.state_dict(key) | ({stem + "pre_quant_scale": smoothing} if smooth else {})
        tensors[stem + "comfy_quant"] = torch.tensor(list(json.dumps(config).encode()), dtype=torch.uint8)
    return tensors, meant


@pytest.mark.parametrize(("name", "smooth"), [*((name, False) for name in FORMATS), ("nvfp4", True)])
def test_host_formats_are_decoded_first(name, smooth):
    tensors, meant = in_host_format(name, smooth)
    source = comfy.sd.load_diffusion_model_state_dict(tensors)
    model = quantize(source, matmul="off", overrides="double_blocks: int8\nsingle_blocks: int8")
    assert error(sample(model), sample(comfy.sd.load_diffusion_model_state_dict(meant))) < 0.02
    assert not [key for key in model.model.state_dict() if "_blocks." in key and ("quant" in key or "_scale" in key)]


@pytest.mark.parametrize("name", ["float8_e4m3fn", "nvfp4"])
def test_a_remembered_fit_decodes_nothing(name, monkeypatch):
    source = comfy.sd.load_diffusion_model_state_dict(in_host_format(name)[0])
    with gather(source.model.diffusion_model, memory_gb=0.02) as calibration:
        sample(source)
    options = {"weights_dtype": "uint4", "fit": "fast", "calibration": calibration}
    first = quantize(source, **options)
    with monkeypatch.context() as patch:
        patch.setattr(QuantizedTensor, "dequantize", None)
        second = quantize(source, **options)
    assert torch.equal(sample(second), sample(first))
    source.model.diffusion_model.double_blocks[0].img_mlp[0].weight._params.scale.mul_(2)
    assert not torch.equal(sample(quantize(source, **options)), sample(first)), "a scale is part of the weight"


def test_plain_fp8_is_decoded_first():
    source = comfy.sd.load_diffusion_model_state_dict(weights(), {"dtype": torch.float8_e4m3fn})
    assert source.model.diffusion_model.img_in.weight.dtype == torch.float8_e4m3fn
    assert error(sample(quantize(source)), sample(source)) < 0.02


def test_fp8_never_enters_a_compiled_graph():
    """Triton refuses the type on Ampere, even for a cast."""
    from support.graphs import graphs, start_counting

    start_counting()
    source = comfy.sd.load_diffusion_model_state_dict(weights(), {"dtype": torch.float8_e4m3fn})
    for model in (source, quantize(source, "float8_e4m3fn")):
        assert error(sample(compiled(model, backend=BACKEND, fullgraph=True)), sample(model)) < 1e-5
    values = [node.meta.get("example_value") for graph in graphs for node in graph.graph.nodes]
    assert {value.dtype for value in values if isinstance(value, torch.Tensor)} == {torch.float32, torch.uint8}


def test_the_hosts_own_int8_compiles():
    source = comfy.sd.load_diffusion_model_state_dict(in_host_format("int8_tensorwise")[0])
    model = compiled(source, backend=BACKEND)
    assert error(sample(model), sample(source)) < 1e-5
    assert "int8_tensorwise" in {layer["weights_dtype"] for layer in report(model)["layers"]}
