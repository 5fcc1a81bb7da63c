"""Quench's error beside sdnq's at the same settings, each against the float32 layer."""

import argparse
import os

import peers
import torch

from comfyui_quench.cli.bench.timing import relative_error, table
from comfyui_quench.cli.bench.work import conv_work, linear_work, quantized

TYPES = ("int8", "uint8", "int7", "int6", "uint5", "int4", "uint4", "uint3", "uint2", "float8_e4m3fn")
EXTRAS = (  # a title, our options and sdnq's
    ("groups of 32", {"group_size": 32}, {"group_size": 32}),
    ("SVD rank 32", {"svd_rank": 32}, {"use_svd": True, "svd_rank": 32}),
    ("Hadamard", {"hadamard": True}, {"use_hadamard": True}),
)


def with_outliers(work):
    """Trained layers have a few input channels that are far larger than the rest."""
    work.inputs[0][:, ::97] *= 8
    if work.inputs[0].ndim == 2:  # a convolution with such weights would keep float activations
        work.module.layers[0].weight[:, 5::89] *= 4
    return work


def row(work, expected, dtype, matmul, title="", ours=None, theirs=None):
    """sdnq's fp8 weights take int8 activations too, so that the two do the same thing."""
    modules = (
        quantized(work, dtype, "int8" if matmul else "off", **{"hadamard": False} | (ours or {})),
        peers.sdnq_module(work, dtype, matmul=matmul, quantized_matmul_dtype="int8", **theirs or {}),
    )
    own = relative_error(modules[0](*work.inputs), expected)
    cells = [", ".join(filter(None, (dtype, title))), "int8" if matmul else "float", f"{own:.2%}"]
    try:
        other = relative_error(modules[1](*work.inputs), expected)
    except Exception as error:  # sdnq cannot run every convolution that it quantizes
        return [*cells, f"raises {type(error).__name__}", ""]
    return [*cells, f"{other:.2%}", f"{own / other:.2f}"]


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="default: the GPU if there is one")
    os.environ.setdefault("SDNQ_USE_TORCH_COMPILE", "0")  # nothing is timed
    device, half = peers.start(parser.parse_args())
    linear, conv = linear_work((64, 3072, 512), device, half), conv_work(320, 12, device, half)
    for work, types, extras in ((linear, TYPES, EXTRAS), (conv, ("int8", "int6", "uint4"), ())):
        expected = with_outliers(work).expected()
        rows = [row(work, expected, dtype, matmul) for dtype in types for matmul in (True, False)]
        rows += [row(work, expected, dtype, True, *extra) for extra in extras for dtype in ("int8", "uint4")]
        if extras:  # at 2 bits the automatic groups differ: 32 here, 16 in sdnq
            rows.append(row(work, expected, "uint2", True, "groups of 16", {"group_size": 16}, {"group_size": 16}))
        print(f"\n{work.title}\n\n{table(['Weights', 'Activations', 'Quench', 'sdnq', 'ratio'], rows)}", flush=True)


if __name__ == "__main__":
    main()
