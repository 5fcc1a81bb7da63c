"""Format 2: smoothing, scales for blocks of rows, and the algorithm of each weight."""

import dataclasses
import hashlib
import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from comfyui_quench.cli.main import main
from comfyui_quench.errors import QuenchError
from comfyui_quench.quant.checkpoint import open_checkpoint, save_checkpoint
from comfyui_quench.quant.checkpoint.sdnq.write import sdnq_refusal
from comfyui_quench.quant.fit import fit
from comfyui_quench.quant.formats import make_spec
from comfyui_quench.quant.packed import PackedWeight
from support import ROOT, error
from support.algorithms import NAMES, packed_as, trained_like
from support.checkpoints import join_file, split_file
from support.format1 import decode_file

FIXTURE = ROOT / "tests" / "fixtures" / "format2.safetensors"


def zoo():
    tensors = {f"{name}.weight": packed_as(name, trained_like(3, 256)) for name in NAMES}
    blocks = packed_as("FP8_BLOCK_SCALES", trained_like(130, 16))
    conv = dataclasses.replace(make_spec((3, 8, 2, 2), "conv", "int8", svd_rank=1, hadamard=True), smooth=True)
    return tensors | {
        "tall.weight": PackedWeight.join([blocks, blocks.rows(127, 130)]),
        "ragged.weight": packed_as("FP8_BLOCK_SCALES", trained_like(2, 160)),
        "rotated.weight": packed_as("NVFP4", trained_like(3, 32), svd_rank=1, hadamard=True),
        "conv.weight": fit(trained_like(*conv.shape), [conv], smooth=torch.rand(8) + 0.5),
    }


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def check_against_numpy(path):
    checkpoint, expected = open_checkpoint(path), decode_file(path)
    assert checkpoint.entries.keys() == expected.keys() and len(expected) == 10
    for key, array in expected.items():
        assert error(checkpoint.read_dense(key), torch.from_numpy(array)) < 1e-6, key


def test_a_new_file_decodes_as_the_docs_say_and_loses_nothing(path):
    save_checkpoint(path, weights := zoo())
    check_against_numpy(path)
    for key, weight in weights.items():
        loaded = open_checkpoint(path).read(key)
        assert loaded.specs == weight.specs and all(map(torch.equal, loaded.planes, weight.planes))


def test_the_lasting_fixture_still_loads_and_is_written_the_same(path):
    assert hashlib.sha256(FIXTURE.read_bytes()).hexdigest().startswith("4f0be04f901e4547"), "never write this again"
    check_against_numpy(FIXTURE)
    old = open_checkpoint(FIXTURE)
    assert old.version == 2
    save_checkpoint(path, {key: old.entries[key] for key in zoo()}, produce=old.read)
    assert split_file(path)[1] == split_file(FIXTURE)[1] and open_checkpoint(path).entries == old.entries


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("FP8", {"algorithm": "FP6"}, "unknown algorithm 'FP6'. Update Quench"),
        ("FP8", {"algorithm": "W4A8_AWQ"}, "cannot have the algorithm"),
        ("FP8", {"algorithm": 1}, "invalid segment"),
        ("FP8", {"smooth": True}, "smooth.*is missing"),
        ("FP8", {"block": 0}, "cannot have the block"),
        ("FP8_BLOCK_SCALES", {"block": 2**40}, "cannot have the block"),
        ("NVFP4", {"algorithm": ""}, "cannot have the scale_dtype"),
        ("NVFP4", {"group": 32}, "cannot have the algorithm"),
        ("W4A8_AWQ", {"smooth": False}, "leftover tensor"),
        ("FP8", None, "invalid segment"),
    ],
)
def test_a_header_that_is_wrong(path, key, change, message):
    header, body = split_file(FIXTURE)
    records = json.loads(header["__metadata__"]["quench.weights"])
    records[f"{key}.weight"]["segments"][0] |= change or {}
    header["__metadata__"] |= {"quench.weights": json.dumps(records), "quench.format_version": "2" if change else "1"}
    join_file(path, header, body)
    with pytest.raises(QuenchError, match=message):
        open_checkpoint(path)


@pytest.mark.parametrize(
    ("key", "plane", "value", "message"),
    [
        ("NVFP4", "scale", 255, "scales"),
        ("NVFP4", "outer", torch.inf, "scales"),
        ("conv", "smooth", torch.nan, "smooth"),
    ],
)
def test_scales_that_are_not_numbers(path, key, plane, value, message):
    tensors = {name: tensor.clone() for name, tensor in load_file(FIXTURE).items()}
    tensors[f"{key}.weight.0.{plane}"].view(-1)[1] = value
    save_file(tensors, path, split_file(FIXTURE)[0]["__metadata__"])
    with pytest.raises(QuenchError, match=f"{key}.weight has NaN or infinite {message}"):
        open_checkpoint(path).read(f"{key}.weight")


def test_sdnq_refuses_each_by_name():
    entries = open_checkpoint(FIXTURE).entries
    for key, name in (*zip(NAMES, NAMES, strict=True), ("conv", "smoothing")):
        assert sdnq_refusal(key, entries[f"{key}.weight"].specs[0], {}).endswith(f"cannot hold {name}")


def test_inspect_and_dequantize(path, capsys):
    assert main(["inspect", str(FIXTURE), "--layers"]) == main(["dequantize", str(FIXTURE), str(path)]) == 0
    text = capsys.readouterr().out
    assert all(part in text for part in ("Quench format 2", "blocks of 128x128", "smoothed", *NAMES))
    for key, array in decode_file(FIXTURE).items():
        assert error(load_file(path)[key], torch.from_numpy(array)) < 1e-6
