"""Whether Quench Optimize's error ranks settings as the PSNR of the finished pictures does, on the demo's model."""

import argparse
import itertools
import statistics
from pathlib import Path

import peers
import torch
from pictures import JUDGED_SEED, STEPS, noise

from comfyui_quench import quantize
from comfyui_quench.cli.bench import positive
from comfyui_quench.cli.bench.timing import table
from comfyui_quench.cli.demo import save_sheet
from comfyui_quench.cli.demo_models import MODEL, ddim, load_ddpm, psnr
from comfyui_quench.tuning import search
from comfyui_quench.tuning.trials import prediction_error

TYPES = ("int8", "float8_e4m3fn", "w6a8", "uint5", "w4a8", "uint3")


def ranks(values):
    return torch.tensor(values).argsort().argsort().float()


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="default: the GPU if there is one")
    parser.add_argument("--images", type=positive, default=16)
    parser.add_argument("--output", type=Path, metavar="PNG", help="write the pictures here")
    args = parser.parse_args()
    device, _ = peers.start(args)
    network, start, calls = load_ddpm().to(device), noise(args.images, JUDGED_SEED, device), []
    with network.register_forward_hook(lambda _, given, out: calls.append((given, [out[0]]))):
        ddim(network, noise(1, JUDGED_SEED + 2, device), search.SCHEDULE)  # one picture, which is none of those judged
    calls = [calls[level] for level in search.LEVELS]
    expected, found, sheet = ddim(network, start, STEPS), {}, {}
    for dtype, matmul in (*itertools.product(TYPES, ("int8",)), ("int8", "off"), ("w6a8", "off")):
        model, name = quantize(network, dtype, matmul=matmul), f"{dtype}, matmul {matmul}"
        error = prediction_error([[model(*given)[0]] for given, _ in calls], [out for _, out in calls])
        images = ddim(model, start, STEPS)
        found[name] = error, statistics.mean(map(psnr, images, expected)), psnr(images, expected)
        sheet[f"{name}: {error:.1%}"] = images.cpu()
    ordered = sorted(found.items(), key=lambda item: item[1])
    rows = [[name, f"{error:.2%}", *(f"{each:.1f}" for each in decibels)] for name, (error, *decibels) in ordered]
    errors, *columns = map(ranks, zip(*found.values(), strict=True))
    rows.append(
        ["Spearman's correlation", "", *(f"{-torch.stack([errors, each]).corrcoef()[0, 1]:.2f}" for each in columns)]
    )
    print(f"\n{table(['Setting', 'Error', 'Mean PSNR, dB', 'PSNR of all images'], rows)}")
    if args.output:
        save_sheet({"float32": expected.cpu()} | sheet, MODEL, args.output)


if __name__ == "__main__":
    main()
