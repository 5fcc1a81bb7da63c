"""Checkpoints written by a real sdnq, each with sdnq's own decoding of it.

As a script it writes the cases given as JSON on standard input, with whichever sdnq is first on the path.
"""

import inspect
import json
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn

LAYERS = {
    "linear": ("linear", lambda: nn.Linear(256, 48)),
    "square": ("linear", lambda: nn.Linear(32, 32, bias=False)),
    "odd": ("linear", lambda: nn.Linear(300, 40, bias=False)),
    "table": ("embedding", lambda: nn.Embedding(48, 128)),
    "conv1d": ("conv", lambda: nn.Conv1d(64, 32, 4)),
    "conv2d": ("conv", lambda: nn.Conv2d(64, 48, 3)),
    "pointwise": ("conv", lambda: nn.Conv2d(128, 32, 1)),
    "conv3d": ("conv", lambda: nn.Conv3d(32, 48, (1, 2, 3))),
    "up": ("conv_transpose", lambda: nn.ConvTranspose2d(64, 32, 2)),
    "up_square": ("conv_transpose", lambda: nn.ConvTranspose1d(64, 64, 3)),
}
EVERY_LAYER = {
    "quant_conv": True,
    "quant_embedding": True,
    "add_skip_keys": False,
    "dequantize_fp32": True,
    "minimum_allowed_numel": 0,
    "svd_steps": 1,
    "codebook_steps": 2,
}
MATMUL = {"use_quantized_matmul": True, "use_quantized_matmul_conv": True}


def write_case(folder, settings, names=tuple(LAYERS), dtype=torch.float32):
    """Quantize each layer alone, as sdnq raises for some, and save those that it could do as one checkpoint."""
    tensors, expected, config, hints = {}, {}, {}, {}
    for name in names:
        kind, make = LAYERS[name]
        torch.manual_seed(len(name))
        model, key = nn.ModuleDict({name: make().to(dtype)}), f"{name}.weight"
        original = model[name].weight.detach().float().clone()
        try:
            model = _quantize(model, json.loads(json.dumps(EVERY_LAYER | settings)))
        except (RuntimeError, IndexError):
            continue
        _merge(config, json.loads(model.quantization_config.to_json_string(use_diff=False)))
        tensors |= {k: v.clone(memory_format=torch.contiguous_format) for k, v in model.state_dict().items()}
        if hasattr(model[name], "sdnq_dequantizer"):
            hints[key], expected[f"original/{key}"] = (kind, original.shape), original
            if (decoded := _decode(model[name])) is not None:
                expected[key] = decoded.reshape(original.shape).contiguous()
    folder = Path(folder)
    (folder / "expected").mkdir(parents=True)
    save_file(tensors, folder / "diffusion_pytorch_model.safetensors")
    save_file(expected, folder / "expected" / "weights.safetensors")
    (folder / "expected" / "hints.json").write_text(json.dumps(hints))
    (folder / "quantization_config.json").write_text(json.dumps(config))
    return folder


def read_case(folder):
    """The hints, and the weights: decoded by sdnq under their keys, and before quantizing under `original/`."""
    expected = Path(folder) / "expected"
    return json.loads((expected / "hints.json").read_text()), load_file(expected / "weights.safetensors")


def _quantize(model, settings):
    import sdnq

    accepted = inspect.signature(sdnq.sdnq_post_load_quant).parameters
    if "quantization_config" in accepted:
        return sdnq.sdnq_post_load_quant(model, quantization_config=sdnq.SDNQConfig(**settings))
    return sdnq.sdnq_post_load_quant(model, **{name: value for name, value in settings.items() if name in accepted})


def _merge(config, more):
    for name, value in more.items():
        if isinstance(value, dict) and name == "modules_dtype_dict":
            _merge(config.setdefault(name, {}), value)
        elif isinstance(value, list):
            config[name] = list(dict.fromkeys([*config.get(name, []), *value]))
        else:
            config[name] = value


def _decode(layer):
    """In fp32, whatever the type of the scales. None where sdnq cannot decode what it wrote."""
    decoder = layer.sdnq_dequantizer
    parts = {name: part.data.clone() for name, part in layer.named_parameters() if name != "bias"}
    parts = {name: p.float() if name != "weight" and p.dtype == torch.bfloat16 else p for name, p in parts.items()}
    parts = dict.fromkeys(("zero_point", "svd_up", "svd_down")) | parts
    try:
        return decoder(**parts, skip_quantized_matmul=decoder.use_quantized_matmul, dtype=torch.float32)
    except (RuntimeError, IndexError):
        return None


if __name__ == "__main__":
    import sdnq.quantizer

    sdnq.quantizer.check_torch_compile = lambda: True  # some releases refuse the matmul layout without a compiler
    for number, case in enumerate(json.load(sys.stdin)):
        write_case(Path(sys.argv[1]) / str(number), case)
