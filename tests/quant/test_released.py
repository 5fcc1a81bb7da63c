"""Pickles and state dicts of `quantize` results that version 0.2.1 (17f7b92) saved. Never write them again."""

import copy
import io

import pytest
import torch
from safetensors.torch import load, save
from torch import nn

from comfyui_quench import quantize
from support import ROOT, error

CALLS = {
    "default": {},
    "uint4": {"weights_dtype": "uint4"},
    "off": {"hadamard": False},
    "on": {"hadamard": True},
    "fp8 on": {"weights_dtype": "float8_e4m3fn", "hadamard": True},
    "algorithm on": {"algorithm": "NVFP4", "hadamard": True},
    "budget": {"budget_gb": 9e-6, "fit": "fast"},
}


def network():
    """From whole numbers, so that every machine has the same weights."""
    made = nn.Sequential(nn.Conv2d(16, 8, 3), nn.Flatten(), nn.Linear(128, 64), nn.Linear(64, 32))
    for tensor in made.requires_grad_(False).parameters():
        count = torch.arange(tensor.numel()).view(tensor.shape)
        tensor.copy_((count * count % 1009 + count * 7919 % 997 - 1002) / 4096)
    return made


def inputs():
    return torch.arange(3 * 576).view(3, 16, 6, 6).float().square().sin()


@pytest.fixture(scope="module")
def saved():
    """For each call with `matmul="off"`: the module, and its output."""
    return torch.load(ROOT / "tests" / "fixtures" / "quantized_0_2.pt", weights_only=False)


@pytest.mark.parametrize("call", CALLS)
def test_a_pickle_and_a_state_dict_give_what_they_gave(saved, call):
    module, expected = saved[call]
    assert error(module(inputs()), expected) < 1e-5
    ours = quantize(network(), matmul="off", **CALLS[call])
    before, own = ours(inputs()), copy.deepcopy(ours.state_dict())
    ours.load_state_dict(dict(module.named_parameters()) | dict(module.named_buffers()))
    assert error(ours(inputs()), expected) < 1e-5
    ours.load_state_dict(own)
    assert torch.equal(ours(inputs()), before)


@pytest.mark.parametrize("saved_with", [{}, {"hadamard": False}, {"hadamard": True}], ids=str)
@pytest.mark.parametrize("made_with", [{}, {"hadamard": False}], ids=str)
def test_a_state_dict_brings_its_rotation(saved_with, made_with):
    source, target = (quantize(network(), matmul="int8", **options) for options in (saved_with, made_with))
    target.load_state_dict(load(save(source.state_dict())))
    x = torch.randn(40, 16, 6, 6)
    assert torch.equal(target(x), source(x))
    torch.save(target, stream := io.BytesIO())
    assert torch.equal(torch.load(io.BytesIO(stream.getvalue()), weights_only=False)(x), source(x))


def test_a_state_dict_without_the_planes_leaves_them():
    module = quantize(network())
    before = module(inputs())
    module.load_state_dict({"2.bias": module[2].bias.clone()}, strict=False)
    assert torch.equal(module(inputs()), before)
