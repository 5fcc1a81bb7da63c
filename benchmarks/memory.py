"""Peak memory of one call at some tokens and at ten times as many, and what stays afterwards.

On a CPU it is resident memory, so that the C kernels' own buffers count. That needs Linux.
"""

import argparse
import ctypes
import sys

import peers
import torch
from common import reset_peak, resident

from comfyui_quench.cli.bench import positive
from comfyui_quench.cli.bench.timing import table
from comfyui_quench.cli.bench.work import block_work, conv_work, linear_work, quantized
from comfyui_quench.kernels.dispatch import backend_for

_MMAP_THRESHOLD = -3  # of glibc's mallopt


def extra_bytes(module, inputs):
    """Above the level before the call: the peak, and what is left once the result is dropped."""
    device = inputs[0].device
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        module(*inputs)
        return torch.cuda.max_memory_allocated(device) - before, torch.cuda.memory_allocated(device) - before
    ctypes.CDLL(None).malloc_trim(0)
    reset_peak()
    before = resident("VmRSS")
    module(*inputs)
    ctypes.CDLL(None).malloc_trim(0)
    return resident("VmHWM") - before, resident("VmRSS") - before


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="default: the GPU if there is one")
    parser.add_argument("--tokens", type=positive, default=128)
    args = parser.parse_args()
    device, dtype = peers.start(args)
    if device.type != "cuda":
        if device.type != "cpu" or sys.platform != "linux":
            sys.exit("Memory can be measured on a CUDA or ROCm device, or on a CPU under Linux.")
        ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, 1 << 16)  # so that what is freed leaves the process at once
    works = {
        "Linear 3072 x 3072": lambda n: linear_work((n, 3072, 3072), device, dtype),
        "Conv2d 3 x 3, 320 channels, 10 pixels a token": lambda n: conv_work(
            320, round((10 * n) ** 0.5), device, dtype
        ),
        "Flux-shaped blocks, width 512": lambda n: block_work(512, n, max(1, n // 4), device, dtype),
    }
    rows = []
    for title, make in works.items():
        few, many = make(args.tokens), make(10 * args.tokens)
        modules = {f"Quench {name}": quantized(few, name) for name in ("int8", "uint4")}
        if backend_for(device).float_dtype(dtype) == dtype:  # emulated, the float layers would take many minutes
            modules["float"] = few.module
        for name, module in modules.items():
            first = extra_bytes(module, few.inputs)  # it also loads code and starts threads
            (small, _), (large, kept) = (extra_bytes(module, work.inputs) for work in (few, many))
            sizes = [f"{size / 2**20:.1f}" for size in (small, large, max(0, first[1] + kept))]
            rows.append([title, name, *sizes[:2], f"{large / max(small, 1):.1f}x", sizes[2]])
    header = ["Work", "", f"MiB at {args.tokens} tokens", f"at {10 * args.tokens}", "growth", "MiB kept"]
    print(f"\n{table(header, rows)}")


if __name__ == "__main__":
    main()
