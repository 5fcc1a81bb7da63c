"""How close sampled pictures stay to float32's, beside sdnq and ComfyUI, and how much of the work ran in integers."""

import argparse
import collections
import contextlib
import copy
import fnmatch
import functools
import os
from pathlib import Path

import peers
import torch
from torch import nn
from trained import layers_under

from comfyui_quench import gather, quantize
from comfyui_quench.cli.bench import positive
from comfyui_quench.cli.bench.timing import table
from comfyui_quench.cli.demo import save_sheet
from comfyui_quench.cli.demo_models import MODEL, ddim, load_ddpm, psnr
from comfyui_quench.kernels.trace import recording
from comfyui_quench.quant.api import size_of

STEPS, BATCH = 20, 8
JUDGED_SEED, CALIBRATION_SEED = 0, 1


def noise(images, seed, device):
    return torch.randn(images, 3, 32, 32, generator=torch.Generator().manual_seed(seed)).to(device)


@contextlib.contextmanager
def counting(network):
    """Multiply-adds of every call, by the first four letters of the kernel that ran. Attention's own are float."""
    counts, trace = collections.Counter(), {}

    def layer_ran(layer, inputs, out):
        kernel = next((kernel for kernel, _ in trace.values()), "int4" if hasattr(layer, "packed") else "")
        counts[kernel[:4]] += out.numel() * layer.weight.shape[1:].numel()
        trace.clear()

    def attention_ran(layer, inputs, out):
        counts[""] += 2 * out.numel() * out.shape[2:].numel()

    with contextlib.ExitStack() as stack:
        stack.enter_context(recording(trace))
        for module in network.modules():
            if isinstance(module, (nn.Linear, nn.Conv2d)) or hasattr(module, "packed"):
                stack.enter_context(module.register_forward_hook(layer_ran))
            elif type(module).__name__ == "Attention":
                stack.enter_context(module.register_forward_hook(attention_ran))
        yield counts


def contenders(network, device, hadamard):
    @functools.cache
    def calibration():
        with gather(network) as gathered:
            ddim(network, noise(4, CALIBRATION_SEED, device), STEPS)
        return gathered

    def theirs(dtype):
        sdnq = peers.import_sdnq(device)
        return sdnq.sdnq_post_load_quant(copy.deepcopy(network), weights_dtype=dtype, quant_conv=True)

    def ours(dtype, calibrated):
        return quantize(network, dtype, hadamard=hadamard, calibration=calibration() if calibrated else None)

    for dtype in ("int8", "uint4"):
        yield f"sdnq {dtype}", functools.partial(theirs, dtype)
        yield f"Quench {dtype}", functools.partial(ours, dtype, False)
    for dtype in ("uint4", "int8"):
        yield f"Quench {dtype}, calibrated", functools.partial(ours, dtype, True)

    def comfy_w4a4(modulation):
        from comfy_formats import KitchenLinear

        model = copy.deepcopy(network)
        for name, layer in layers_under(model, ("down_blocks.", "mid_block.", "up_blocks.")).items():
            if isinstance(layer, nn.Linear) and (modulation or "time_emb_proj" not in name):
                model.set_submodule(name, KitchenLinear(layer, "W4A4"))
        return model

    def linear_layers(**options):
        return quantize(network, **{"quant_conv": False, "calibration": calibration()} | options)

    # ComfyUI's formats hold no convolution, so these compare on the linear layers alone.
    yield "ComfyUI W4A4", functools.partial(comfy_w4a4, True)
    yield "ComfyUI W4A4, attention only", functools.partial(comfy_w4a4, False)
    yield "Quench w4a8", functools.partial(linear_layers, weights_dtype="w4a8", matmul="int8")
    yield "Quench W4A4_SVD", functools.partial(linear_layers, algorithm="W4A4_SVD", matmul="int4")
    yield (
        "Quench W4A4_SVD, int8 convs",
        functools.partial(linear_layers, algorithm="W4A4_SVD", matmul="int4", quant_conv=True),
    )


def safeguards(network):
    found = collections.defaultdict(list)
    for name, layer in network.named_modules():
        if said := [text for key in ("quench_remark", "quench_exact") if (text := getattr(layer, key, None))]:
            found["; ".join(said)].append(name)
    return "".join(f"\n  {why}: {', '.join(names)}" for why, names in found.items())


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="default: the GPU if there is one")
    parser.add_argument("--images", type=positive, default=4)
    parser.add_argument("--only", nargs="+", metavar="GLOB", default=["*"], help="contenders, such as '*uint4*'")
    parser.add_argument("--no-hadamard", dest="hadamard", action="store_false", help="as sdnq, rotate nothing")
    parser.add_argument("--output", type=Path, metavar="PNG", help="write the pictures here")
    args = parser.parse_args()
    os.environ.setdefault("SDNQ_USE_TORCH_COMPILE", "0")  # nothing is timed
    device, _ = peers.start(args)
    network, batches = load_ddpm().to(device), noise(args.images, JUDGED_SEED, device).split(BATCH)

    def sample(model):
        return torch.cat([ddim(model, batch, STEPS) for batch in batches])

    expected, rows, sheet = sample(network), [], {}
    for name, make in contenders(network, device, args.hadamard):
        if not any(fnmatch.fnmatch(name, glob) for glob in args.only):
            continue
        model = make()
        with counting(model) as counts:
            images = sample(model)
        each = sorted(map(psnr, images, expected))
        figures = (psnr(images, expected), each[len(each) // 2], each[0])
        shares = (f"{counts[kind] / counts.total():.1%}" for kind in ("int8", "int4"))
        sheet[f"{name}: {figures[0]:.1f} dB"] = images.cpu()
        size = "" if name.startswith("ComfyUI") else f"{size_of(model) / 1e6:.1f}"  # its layers keep their floats here
        rows.append([name, size, *(f"{figure:.1f}" for figure in figures), *shares])
        print(f"\n{' | '.join(rows[-1])}{safeguards(model)}", flush=True)
    print(f"\n{MODEL}, {args.images} images, {STEPS} DDIM steps; float32 takes {size_of(network) / 1e6:.1f} MB\n")
    print(table(["", "MB", "PSNR, dB", "median image", "worst image", "multiply-adds in int8", "in int4"], rows))
    if args.output:
        save_sheet({"float32": expected.cpu()} | sheet, MODEL, args.output)


if __name__ == "__main__":
    main()
