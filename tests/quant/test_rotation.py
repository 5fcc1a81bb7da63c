"""Which layers `hadamard` rotates, and that without it the codes are those of the first release."""

import hashlib

import pytest
import torch
from torch import nn

from comfyui_quench import quantize
from support import error


def blocks(module):
    return [layer.quench_specs[0].hadamard for layer in module]


@pytest.fixture
def network():
    linear = [nn.Linear(columns, 64) for columns in (512, 384, 96, 72)]
    return nn.ModuleList([*linear, nn.Conv2d(64, 64, 3), nn.ConvTranspose2d(64, 64, 2)])


@pytest.mark.parametrize("options", [{}, {"weights_dtype": "uint4"}, {"matmul": "off"}, {"budget_gb": 1e-4}], ids=str)
def test_integer_linear_layers_are_rotated_in_comfyuis_blocks(network, options):
    assert blocks(quantize(network, **options)) == [256, 64, 16, 0, 0, 0]
    assert not any(blocks(quantize(network, hadamard=False, **options)))


def test_float_codes_and_algorithms_are_not_but_their_overrides_are(network):
    for options in ({"weights_dtype": "float8_e4m3fn"}, {"algorithm": "NVFP4"}):
        assert blocks(quantize(network, overrides="1: int8", **options)) == [0, 64, 0, 0, 0, 0]


def test_the_default_is_as_close_as_comfyuis_rotated_int8():
    kitchen = pytest.importorskip("comfy_kitchen.tensor")
    layer, x = nn.Linear(512, 256).requires_grad_(False), torch.randn(256, 512)
    layer.weight[:, 7] *= 20
    x[:, 100] *= 40
    theirs = kitchen.QuantizedTensor.from_float(layer.weight, "TensorWiseINT8Layout", per_channel=True, convrot=True)
    peer = error(nn.functional.linear(x, theirs, layer.bias), layer(x))
    assert error(quantize(layer, matmul="int8")(x), layer(x)) < 1.03 * peer


def made_up():
    """From whole numbers, so that every machine has the same weights."""
    network = nn.ModuleDict({"a": nn.Linear(512, 64), "b": nn.Linear(384, 96), "c": nn.Conv2d(32, 64, 3)})
    for tensor in network.requires_grad_(False).parameters():
        count = torch.arange(tensor.numel()).view(tensor.shape)
        tensor.copy_((count * count % 1009 + count * 7919 % 997 - 1002) / 4096)
    return network


@pytest.mark.parametrize(
    ("options", "digest"),
    [
        ({}, "e5c51a19e1f30d71"),
        ({"weights_dtype": "uint4"}, "989b852c6b13e6a1"),
        ({"budget_gb": 52e-6}, "2da13561c080f4f1"),
        ({"budget_gb": 75e-6}, "2b2016e2dcb9b1d5"),
    ],
)
def test_without_it_the_planes_are_the_released_ones(options, digest):
    """The digests come from version 17f7b92."""
    state = quantize(made_up(), hadamard=False, fit="fast", **options).state_dict()
    planes = b"".join(state[key].view(torch.uint8).numpy().tobytes() for key in sorted(state))
    assert hashlib.sha256(planes).hexdigest()[:16] == digest
