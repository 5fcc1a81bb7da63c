"""Small checkpoints for tests, ways to damage them, and the comparison with sdnq's decoding."""

import importlib
import json
import os
from unittest import mock

import pytest
import torch

from comfyui_quench.errors import QuenchError
from comfyui_quench.quant.checkpoint import open_checkpoint
from comfyui_quench.quant.packed import PackedWeight

from . import error
from .sdnq_files import read_case

WEIGHTS = "diffusion_pytorch_model.safetensors"
NO_COMPILE = {"SDNQ_USE_TORCH_COMPILE": "0"}


def need_sdnq():
    pytest.importorskip("diffusers")
    if importlib.util.find_spec("sdnq") is None:
        pytest.skip("sdnq is not installed")
    with mock.patch.dict(os.environ, NO_COMPILE):
        return importlib.import_module("sdnq")


def check_case(folder, **options):
    """Compare every layer with sdnq's decoding, with and without hints. Returns the keys that needed a hint."""
    hints, expected = read_case(folder)
    assert hints
    alone = open_checkpoint(folder, **options)
    hinted, unreadable = alone.with_hints(hints), set()
    for key, (_, shape) in hints.items():
        entry, value = hinted.entries[key], hinted.read(key)
        assert entry.shape == tuple(shape) and entry.doubt is None
        assert entry.specs == (value.specs if isinstance(value, PackedWeight) else ())
        assert entry.nbytes == value.nbytes
        weight = hinted.read_dense(key)
        if key in expected:
            assert error(weight, expected[key]) < 2e-6, key
        else:  # sdnq raises when it decodes its own 8-bit convolutions with factors or rotation
            assert error(weight, expected[f"original/{key}"]) < 0.06, key
        try:
            found = alone.read_dense(key)
        except QuenchError as refusal:
            assert "architecture" in str(refusal) and alone.entries[key].doubt and alone.warnings
            unreadable.add(key)
            continue
        if found.shape != weight.shape:
            assert found.shape == weight.flatten(1).shape and alone.entries[key].doubt and alone.warnings, key
        assert error(found.view_as(weight), weight) < 1e-6, key
    return unreadable


def split_file(path):
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    return json.loads(data[8:end]), data[end:]


def join_file(path, header, body):
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + body)


def edit_json(path, **changes):
    """A value of ... removes the field."""
    fields = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({name: value for name, value in fields.items() if value is not ...}))


def same(a, b):
    """Bit for bit, for tensors and packed weights."""
    if isinstance(a, PackedWeight):
        return a.specs == b.specs and all(map(same, a.planes, b.planes))
    alike = (a.shape, a.dtype) == (b.shape, b.dtype)
    return alike and torch.equal(*(t.reshape(-1).clone().view(torch.uint8) for t in (a, b)))
