"""The error of whole trained transformers in Quench's types, beside ComfyUI's formats in comfy-kitchen."""

import argparse
import contextlib
import copy
import fnmatch
import inspect
import time
from unittest import mock

import comfy_kitchen
import peers
import torch
import torch.nn.functional as F
from comfy_kitchen.tensor import AsymW4A8Int8Layout, QuantizedTensor
from torch import nn
from trained import TRANSFORMERS

from comfyui_quench import gather, quantize
from comfyui_quench.cli.bench.timing import table
from comfyui_quench.kernels.formats import FORMATS
from comfyui_quench.quant import recipe, selection
from comfyui_quench.quant.algorithms import algorithm_spec
from comfyui_quench.quant.api import size_of

PEERS = {  # the layout, and what it is told beside the rotation
    "rotated int8": ("TensorWiseINT8Layout", {"per_channel": True, "convrot": True}),
    "W4A8": ("AsymW4A8Int8Layout", {}),
    "W6A8": ("AsymW4A8Int8Layout", {"bits": 6}),
    "W4A4": ("TensorCoreConvRotW4A4Layout", {}),
}
SETTINGS = {  # the peer, and our options
    "int8": ("rotated int8", {}),
    "int8, hadamard off": ("rotated int8", {"hadamard": False}),
    "int8, calibrated": ("rotated int8", {"calibration": True}),
    "w6a8": ("W6A8", {"weights_dtype": "w6a8"}),
    "w6a8, calibrated": ("W6A8", {"weights_dtype": "w6a8", "calibration": True}),
    "uint4": ("W4A8", {"weights_dtype": "uint4"}),
    "w4a8": ("W4A8", {"weights_dtype": "w4a8"}),
    "w4a8, calibrated": ("W4A8", {"weights_dtype": "w4a8", "calibration": True}),
    "int4, matmul int4": ("W4A4", {"weights_dtype": "int4", "matmul": "int4"}),
    "int4, matmul int4, calibrated": ("W4A4", {"weights_dtype": "int4", "matmul": "int4", "calibration": True}),
    "W4A4_SVD": ("W4A4", {"algorithm": "W4A4_SVD", "matmul": "int4", "calibration": True}),
    "W4A4_SVD, every layer": ("W4A4", {"algorithm": "W4A4_SVD", "matmul": "int4", "calibration": True}),
    "W4A4_SVD on NVFP4": ("W4A4", {"algorithm": "W4A4_SVD", "matmul": "int4", "calibration": True}),
    "W4A4_SVD, matmul int8": ("W4A4", {"algorithm": "W4A4_SVD", "calibration": True}),
}
CHANGED = {  # what no option asks for
    "W4A4_SVD, every layer": mock.patch.object(recipe, "sensitive_layers", lambda risks: ()),
    "W4A4_SVD on NVFP4": mock.patch.object(
        selection, "algorithm_spec", lambda name, *rest, **named: algorithm_spec(FORMATS[name].twin, *rest, **named)
    ),
}


class KitchenLinear(nn.Module):
    def __init__(self, layer, peer):
        super().__init__()
        layout, options = PEERS[peer]
        block = next(size for size in (256, 64, 16) if layer.in_features % size == 0)
        self.packed = QuantizedTensor.from_float(layer.weight.detach(), layout, convrot_groupsize=block, **options)
        self.weight, self.bias = layer.weight, layer.bias  # T5 reads the weight's dtype

    def forward(self, x):
        return F.linear(x, self.packed, self.bias)


class Judge:
    """Replays the float model's held-out inputs. Both sides quantize the same layers, and round their activations."""

    def __init__(self, trained):
        self.trained, self.calls, self.calibration = trained, [], None
        with trained.network.register_forward_hook(lambda _, *call: self.calls.append(call), with_kwargs=True):
            trained.run(True)
        self.weights = sum(layer.weight.numel() for layer in trained.layers.values())
        self.rest = size_of(trained.network) - sum(layer.weight.nbytes for layer in trained.layers.values())

    def error(self, model):
        noise = sum((model(*args, **kwargs)[0] - out[0]).square().sum() for args, kwargs, out in self.calls)
        return (noise / sum(out[0].square().sum() for *_, out in self.calls)).sqrt().item()

    def theirs(self, peer):
        """The error, and the seconds of the fit."""
        network, start = self.trained.network, time.perf_counter()
        model = copy.deepcopy(network, {id(tensor): tensor for tensor in network.parameters()})
        with comfy_kitchen.use_backend("eager"):
            for name, layer in self.trained.layers.items():
                model.set_submodule(name, KitchenLinear(layer, peer))
            seconds = time.perf_counter() - start
            return self.error(model), seconds

    def ours(self, calibration=False, matmul="int8", **options):
        """The same, the bits for each weight, and the share of the multiply-adds that have 4-bit activations."""
        if calibration and self.calibration is None:
            with gather(self.trained.network) as self.calibration:
                self.trained.run(False)
        start, given = time.perf_counter(), self.calibration if calibration else None
        model = quantize(self.trained.network, matmul=matmul, calibration=given, **options)
        seconds = time.perf_counter() - start
        packed = {name: layer for name, layer in model.named_modules() if hasattr(layer, "quench_specs")}
        assert packed.keys() == self.trained.layers.keys()
        narrow = sum(layer.weight.numel() for layer in packed.values() if layer.quench_kernel.activations == "int4")
        return self.error(model), seconds, (size_of(model) - self.rest) * 8 / self.weights, narrow / self.weights


def rows(judge, settings):
    theirs = {}
    for name, (peer, options) in settings.items():
        if peer not in theirs:
            theirs[peer] = judge.theirs(peer)
        with CHANGED.get(name, contextlib.nullcontext()):
            (error, seconds, bits, share), (other, other_seconds) = judge.ours(**options), theirs[peer]
        cells = f"{bits:.2f}", f"{share:.0%}", f"{error:.2%}", peer, f"{other:.2%}", f"{error / other:.3f}"
        yield [name, *cells, f"{seconds:.1f} / {other_seconds:.1f}"]


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="default: the GPU if there is one")
    parser.add_argument("--models", nargs="+", choices=TRANSFORMERS, default=["Flan-T5", "SmolLM2"])
    parser.add_argument("--only", nargs="+", metavar="GLOB", default=["*"], help="rows such as 'w4a8*'")
    args = parser.parse_args()
    device, _ = peers.start(args)
    settings = {name: one for name, one in SETTINGS.items() if any(fnmatch.fnmatch(name, glob) for glob in args.only)}
    if "bits" not in inspect.signature(AsymW4A8Int8Layout.quantize).parameters:
        print("\nThis comfy-kitchen has no W6A8, so those rows are left out. 0.2.44 has it.")
        settings = {name: one for name, one in settings.items() if one[0] != "W6A8"}
    for name in args.models:
        heads = [
            name,
            "Bits",
            "In 4 bits",
            "Error",
            "ComfyUI's format",
            "Its error",
            "Ratio",
            "Seconds to fit, ours / its",
        ]
        print(f"\n{table(heads, list(rows(Judge(TRANSFORMERS[name](device)), settings)))}", flush=True)


if __name__ == "__main__":
    main()
