"""What W4A4_SVD takes of time, memory and space, on a few Flux blocks at full width, and what that makes for all 57.

The weights are random, and the statistics have the room that the whole model's layers would get.
"""

import argparse
import math
import time

import peers
import torch
from common import reset_peak, resident
from torch import nn

from comfyui_quench import gather
from comfyui_quench.cli.bench.timing import table
from comfyui_quench.quant.api import work_device
from comfyui_quench.quant.calibration import MEMORY_GB
from comfyui_quench.quant.options import QuantOptions
from comfyui_quench.quant.recipe import Recipe, Weights
from comfyui_quench.quant.selection import LayerInfo, select

WIDTH, OUTSIDE_BLOCKS = 3072, 67_179_584  # the weights of FLUX.1-dev that stay in float
STREAM = {"mod.lin": (6, 1), "attn.qkv": (3, 1), "attn.proj": (1, 1), "mlp.0": (4, 1), "mlp.2": (1, 4)}
BLOCKS = {  # how many there are, and each layer's outputs and inputs in widths
    "double_blocks": (19, {f"{side}_{name}": shape for side in ("img", "txt") for name, shape in STREAM.items()}),
    "single_blocks": (38, {"modulation.lin": (3, 1), "linear1": (7, 1), "linear2": (1, 5)}),
}


def columns(layers):
    return sum(inputs for _, inputs in layers.values())


def block_layers(kind, index):
    return {
        f"{kind}.{index}.{name}": LayerInfo("linear", (WIDTH * n, WIDTH * k))
        for name, (n, k) in BLOCKS[kind][1].items()
    }


def whole_size(settings):
    """In bytes, packed and in bfloat16. It follows from the shapes."""
    layers = {
        name: layer
        for kind, (count, _) in BLOCKS.items()
        for at in range(count)
        for name, layer in block_layers(kind, at).items()
    }
    specs = select(layers, QuantOptions(**settings, calibration=dict.fromkeys(layers))).specs
    floats = {name: 2 * math.prod(layer.shape) for name, layer in layers.items()}
    packed = sum(specs[name].nbytes if name in specs else size for name, size in floats.items())
    return packed + 2 * OUTSIDE_BLOCKS, sum(floats.values()) + 2 * OUTSIDE_BLOCKS


def peak_bytes(device, reset=False):
    """Of the card, or of this process's RAM on Linux."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        if reset:
            torch.cuda.reset_peak_memory_stats(device)
        return torch.cuda.max_memory_allocated(device)
    if reset:
        reset_peak()
    return resident("VmHWM")


def measure(kind, device, settings):
    """Seconds for one block, and the peak of bytes beyond its float weights and statistics."""
    infos = block_layers(kind, 1)
    layers = nn.ModuleList(nn.Linear(*info.shape[::-1], bias=False, dtype=torch.bfloat16) for info in infos.values())
    share = columns(BLOCKS[kind][1]) / sum(count * columns(each) for count, each in BLOCKS.values())
    with gather(layers, MEMORY_GB * share) as calibration:
        for layer in layers:
            layer(torch.randn(512, layer.in_features).mul_(torch.rand(layer.in_features) + 0.2).bfloat16())
    calibration.layers = dict(zip(infos, calibration.values(), strict=True))
    weights = {name: layer.weight for name, layer in zip(infos, layers, strict=True)}
    before, start = peak_bytes(device, reset=True), time.perf_counter()
    options = QuantOptions.parse(**settings, calibration=calibration)
    recipe = Recipe(Weights(infos, weights.__getitem__, lambda: (0, {}), device=device), options)
    for name, weight in weights.items():
        recipe.fit(name, weight.to(device), name)
    peak = peak_bytes(device) - before
    return time.perf_counter() - start, peak


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="default: the GPU if there is one")
    parser.add_argument("--peer", action="store_true", help="also fit calibrated w4a8")
    args = parser.parse_args()
    device, rows = work_device(peers.start(args)[0]), []
    contenders = {"W4A4_SVD": {"algorithm": "W4A4_SVD"}} | ({"w4a8": {"weights_dtype": "w4a8"}} if args.peer else {})
    for name, settings in contenders.items():
        seconds, peaks = zip(*(measure(kind, device, settings) for kind in BLOCKS), strict=True)
        minutes = sum(each * count for each, (count, _) in zip(seconds, BLOCKS.values(), strict=True)) / 60
        size, floats = whole_size(settings)
        cells = (f"{value:.0f}" for value in (*seconds, minutes))
        rows.append([name, *cells, f"{max(peaks) / 1e9:.2f}", f"{size / 1e9:.2f}", f"{size / floats:.3f}"])
    heads = ["", "Double block, s", "Single block, s", "All 57, minutes", "Peak GB", "Size, GB", "Of bfloat16"]
    print(f"\n{table(heads, rows)}")


if __name__ == "__main__":
    main()
