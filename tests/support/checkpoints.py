"""Small checkpoints for tests, ways to damage them, and the comparison with sdnq's decoding."""

import importlib
import json
import os
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file

from comfyui_quench.errors import QuenchError
from comfyui_quench.quant.checkpoint import open_checkpoint
from comfyui_quench.quant.packed import PackedWeight

from . import error
from .sdnq_files import read_case

WEIGHTS = "diffusion_pytorch_model.safetensors"
INDEX = f"{WEIGHTS}.index.json"
SDNQ_CONFIG = {
    "quant_method": "sdnq",
    "sdnq_version": "0.3.0",
    "weights_dtype": "uint4",
    "modules_dtype_dict": {"int8": ["b"]},
}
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


def random_weight(*specs):
    """Any bytes are valid codes, so these also reach the codes that rounding never gives."""
    planes = [
        torch.randint(256, shape, dtype=dtype) if dtype == torch.uint8 else torch.randn(shape).to(dtype)
        for spec in specs
        for shape, dtype in spec.planes.values()
    ]
    return PackedWeight.from_planes(specs, planes)


def sdnq_tensors():
    """A uint4 layer with factors, an int8 layer and a norm, for the config SDNQ_CONFIG."""
    return {
        "a.weight": torch.randint(256, (16 * 256 // 2,), dtype=torch.uint8),
        "a.scale": torch.rand(16, 2, 1),
        "a.zero_point": torch.rand(16, 2, 1),
        "a.svd_up": torch.rand(16, 4),
        "a.svd_down": torch.rand(4, 256),
        "a.bias": torch.rand(16),
        "b.weight": torch.randint(-128, 128, (8, 32), dtype=torch.int8),
        "b.scale": torch.rand(8, 1),
        "norm.weight": torch.rand(16),
    }


def write_sdnq(folder, tensors=None, shards=1):
    """An SDNQ folder made without sdnq. Tensors are dealt out in turn, so that a layer spans shards."""
    tensors = sdnq_tensors() if tensors is None else tensors
    folder.mkdir(parents=True, exist_ok=True)
    names = [WEIGHTS.replace(".", f"-{n + 1:05}-of-{shards:05}.") for n in range(shards)] if shards > 1 else [WEIGHTS]
    places = {key: names[n % shards] for n, key in enumerate(tensors)}
    for name in names:
        save_file({key: tensors[key] for key in tensors if places[key] == name}, folder / name)
    if shards > 1:
        (folder / INDEX).write_text(json.dumps({"weight_map": places}))
    (folder / "config.json").write_text(json.dumps({"_class_name": "Mödel"}))
    (folder / "quantization_config.json").write_text(json.dumps(SDNQ_CONFIG))
    return folder
