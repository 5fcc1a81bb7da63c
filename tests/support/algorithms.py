"""Weights of each algorithm, calibrated on inputs with a few large channels."""

import torch

from comfyui_quench.kernels import ops
from comfyui_quench.kernels.spec import dump_specs
from comfyui_quench.quant.algorithms import ALGORITHMS, algorithm_spec
from comfyui_quench.quant.calibration import gather
from comfyui_quench.quant.fit import fit

NAMES = ALGORITHMS[1:7]  # those that file format 2 has
FOUR_BITS = {"W4A4_SVD": "int4", "W4A4_SVD_NVFP4": "nvfp4"}
OWN_ACTIVATIONS = dict(zip(NAMES, ("fp8", "fp8_block", "nvfp4", "float", "fp8", "int8"), strict=True))


def uneven(count, columns):
    x = torch.randn(count, columns)
    x[:, 3::29] *= 20
    return x


def stats_of(x, layer=None):
    network = torch.nn.Sequential(layer or torch.nn.Linear(x.shape[1], 1024))
    with torch.no_grad(), gather(network) as calibration:
        network(x)
    return calibration["0"]


def trained_like(*shape):
    """Rows and columns of different sizes, so that a scale in the wrong place shows."""
    rows, columns = (torch.rand(size) + 0.2 for size in shape[:2])
    return torch.randn(shape) * (rows[:, None] * columns / 16).view(*shape[:2], *[1] * (len(shape) - 2))


def packed_as(name, weight, x=None, effort="fast", **options):
    spec, reason = algorithm_spec(name, tuple(weight.shape), "linear", **options)
    assert reason is None
    stats = stats_of(uneven(64, weight.shape[1]) if x is None else x) if spec.smooth else None
    return fit(weight, [spec], effort=effort, stats=stats)


def linear(x, packed, activations, bias=None, branch=None):
    return ops.linear(x, [], packed.planes, bias, branch, dump_specs(packed.specs), activations, "layer")
