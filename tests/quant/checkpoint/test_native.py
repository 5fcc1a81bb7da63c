"""Format 1: what is written, and how."""

import errno
import hashlib
import json
import os
import shutil
import threading
import weakref

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from comfyui_quench.errors import QuenchError
from comfyui_quench.kernels.encodings import FP8_NAMES
from comfyui_quench.kernels.spec import Spec
from comfyui_quench.quant.checkpoint import AlreadyExists, Entry, Hint, open_checkpoint, save_checkpoint
from comfyui_quench.quant.storage.atomic import new_folder
from support import ROOT, error
from support.checkpoints import join_file, random_weight, same, split_file
from support.format1 import decode_file, unpack_rows

FIXTURE = ROOT / "tests" / "fixtures" / "format1.safetensors"
TYPES = [
    *(f"int{bits}" for bits in range(2, 17)),
    *(f"uint{bits}" for bits in range(1, 17)),
    *FP8_NAMES,
    *("float4_e2m1fn", "float5_e2m2fn_nosub", "float6_e3m3fnu", "float8_e4m3fn_sdnq", "float11_e5m5fn", "codebook3"),
]


def zoo():
    tensors = {f"{name}.weight": random_weight(Spec(name, "linear", (3, 20), 10)) for name in TYPES}
    return tensors | {
        "qkv.weight": random_weight(
            Spec("int8", "linear", (2, 32), 32, hadamard=16, rank=2),
            Spec("uint4", "linear", (3, 32), 8, hadamard=-16, scale_dtype="bfloat16"),
            Spec("int3", "linear", (1, 32), 16, hadamard=32, rank=1, scale_dtype="float16", factor_dtype="float32"),
        ),
        "conv.weight": random_weight(Spec("uint5", "conv", (3, 8, 2, 3), 4, hadamard=8, rank=2)),
        "whole_rows.weight": random_weight(Spec("int8", "conv", (3, 2, 3), 6)),
        "up.weight": random_weight(Spec("int6", "conv_transpose", (6, 4, 3), 3, hadamard=4, rank=2)),
        "norm.weight": torch.randn(5).bfloat16(),
        "steps": torch.arange(3),
    }


@pytest.fixture
def path(tmp_path):
    return tmp_path / "mödel 1.safetensors"


def check_against_numpy(path):
    checkpoint, expected = open_checkpoint(path), decode_file(path)
    assert checkpoint.entries.keys() == expected.keys() == zoo().keys()
    for key, array in expected.items():
        assert error(checkpoint.read_dense(key), torch.from_numpy(array)) < 1e-6, key


def test_a_new_file_decodes_as_the_docs_say(path):
    save_checkpoint(path, zoo())
    check_against_numpy(path)
    assert unpack_rows(np.array([[0x39, 0x39, 0x78]], np.uint8), 3, 8).tolist() == [[1, 2, 3, 4, 5, 6, 7, 0]]


def test_the_lasting_fixture_still_loads_and_is_written_the_same(path):
    assert hashlib.sha256(FIXTURE.read_bytes()).hexdigest().startswith("d9e51d7d4d073f87"), (
        "never write this file again"
    )
    check_against_numpy(FIXTURE)
    old = open_checkpoint(FIXTURE)
    save_checkpoint(path, old.entries, old.settings, produce=old.read, metadata=old.metadata)
    assert open_checkpoint(path).entries == old.entries
    assert all(same(tensor, load_file(path)[name]) for name, tensor in load_file(FIXTURE).items())


def test_everything_comes_back(path):
    tensors = zoo() | {"empty": torch.empty(0, 3), "scalar": torch.tensor(True), "view": torch.randn(4, 3).t()[1:]}
    entries = {key: Entry.of(value, torch.bfloat16, key != "qkv.weight") for key, value in tensors.items()}
    extras = {"metadata": {"config": '{"a": "é"}', "quench.format_version": "9"}, "config": {"layers": 2}}
    save_checkpoint(path, entries, {"matmul": "off"}, produce=tensors.get, **extras)
    (path.parent / "config.json").write_text("a stray file")
    found = open_checkpoint(path)
    assert all(same(found.read(key), value) for key, value in tensors.items()) and len(found.entries) == len(tensors)
    assert (found.format, found.settings, found.config) == ("quench", {"matmul": "off"}, {"layers": 2})
    assert found.metadata == {"format": "pt", "config": '{"a": "é"}'}
    assert [key for key, entry in found.entries.items() if not entry.matmul] == ["qkv.weight"]
    assert found.entries["qkv.weight"].dtype == torch.bfloat16
    assert same(load_file(path)["qkv.weight.1.zero"], tensors["qkv.weight"].segments[1].planes["zero"])


def test_one_tensor_is_alive_at_a_time(path):
    made, seen = [], []

    def produce(key):
        assert all(reference() is None for reference in made)
        tensor = torch.ones(4)
        made.append(weakref.ref(tensor))
        return tensor

    entries = dict.fromkeys("abc", Entry((4,), torch.float32))
    save_checkpoint(path, entries, produce=produce, progress=lambda *state: seen.append(state))
    assert seen == [(16, 48), (32, 48), (48, 48)]


def test_a_layer_of_another_kind_than_was_thought_is_read_dense(path):
    weight = random_weight(Spec("int8", "conv", (4, 4, 3), 4))
    save_checkpoint(path, {"up.weight": weight})
    assert same(open_checkpoint(path, hints={"up.weight": Hint("conv", (4, 4, 3))}).read("up.weight"), weight)
    hinted = open_checkpoint(path, hints={"up.weight": Hint("conv_transpose", (4, 4, 3))})
    assert not hinted.entries["up.weight"].packed and same(hinted.read("up.weight"), weight.decode())


@pytest.fixture(params=["links", "no links"])
def file_system(request, monkeypatch):
    def refuse(*args):
        raise OSError(errno.EPERM, "Operation not permitted")

    if request.param == "no links":
        monkeypatch.setattr(os, "link", refuse)


def test_one_of_many_racing_writers_wins(path, file_system):
    barrier, winners, losers = threading.Barrier(4, timeout=60), [], []

    def write(number):
        try:
            save_checkpoint(path, {"x": torch.full((9,), number)}, progress=lambda *_: barrier.wait())
            winners.append(number)
        except AlreadyExists:
            losers.append(number)

    threads = [threading.Thread(target=write, args=(number,)) for number in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert len(losers) == 3 and load_file(path)["x"].tolist() == winners * 9
    assert os.listdir(path.parent) == [path.name]


def test_a_folder_that_fills_meanwhile_is_not_replaced(tmp_path):
    (tmp_path / "out").mkdir()
    with pytest.raises(AlreadyExists), new_folder(tmp_path / "out", 0) as draft:
        (draft / "ours").touch()
        (tmp_path / "out" / "theirs").touch()
    assert [path.name for path in tmp_path.rglob("*")] == ["out", "theirs"]


@pytest.mark.parametrize("when", ["before", "flush", "cancel"])
def test_a_full_disk_or_a_cancel_leaves_nothing(tmp_path, monkeypatch, when):
    def fail(*args):
        raise KeyboardInterrupt if when == "cancel" else OSError(errno.ENOSPC, "No space left on device")

    if when == "before":
        usage = shutil.disk_usage(tmp_path)
        monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=10))
    else:
        monkeypatch.setattr(os, "fsync", fail)
    expected = (
        pytest.raises(KeyboardInterrupt) if when == "cancel" else pytest.raises(QuenchError, match="disk is full")
    )
    with expected:
        save_checkpoint(tmp_path / "new" / "folder" / "a.safetensors", zoo())
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("tensors", "options", "message"),
    [
        ({"x": Entry((3,), torch.float32)}, {"produce": lambda key: torch.ones(4)}, "was announced"),
        ({"x": Entry((3,), torch.float32)}, {}, "needs `produce`"),
        ({"x": torch.ones(2, device="meta")}, {}, "no plain data"),
        ({"x": torch.ones(2)}, {"settings": {"a": object()}}, "not JSON"),
        ({"x": torch.ones(2)}, {"metadata": {"a": 1}}, "must be text"),
        ({"x": random_weight(Spec("int8", "linear", (2, 8), 8)), "x.0.scale": torch.ones(1)}, {}, "plane"),
        ({"x": random_weight(Spec("int8", "linear", (2, 8), 8)), "x.0.zero": torch.ones(1)}, {}, "plane"),
    ],
)
def test_what_cannot_be_saved(path, tensors, options, message):
    with pytest.raises(QuenchError, match=message):
        save_checkpoint(path, tensors, **options)
    assert not os.listdir(path.parent)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dtype": "int99"}, "unknown type 'int99'"),
        ({"dtype": "uint8"}, r"x\.0\.zero .* is missing"),
        ({"shape": [2, 2**40]}, "beyond the limits"),
        ({"shape": [4, 8]}, r"needs x\.0\.codes"),
        ({"group": 0}, "group 0"),
        ({"hadamard": 3}, "hadamard 3"),
        ({"rank": 0}, r"leftover tensor x\.0\.(up|down)"),
        ({"kind": "conv"}, "cannot be a 'conv' weight"),
        ({"smoothing": True}, "invalid segment"),
    ],
)
def test_a_header_that_contradicts_the_tensors(path, change, message):
    save_checkpoint(path, {"x": random_weight(Spec("int8", "linear", (2, 8), 8, rank=1))})
    header, body = split_file(path)
    records = json.loads(header["__metadata__"]["quench.weights"])
    records["x"]["segments"][0] |= change
    header["__metadata__"]["quench.weights"] = json.dumps(records)
    join_file(path, header, body)
    with pytest.raises(QuenchError, match=f"{path.name}.*{message}"):
        open_checkpoint(path)


@pytest.mark.parametrize(
    ("metadata", "message"), [({"quench.format_version": "4"}, "version 4.*Update Quench"), (None, "their metadata")]
)
def test_a_newer_or_missing_version(path, metadata, message):
    save_file(load_file(FIXTURE), path, metadata)
    with pytest.raises(QuenchError, match=f"{path.name}.*{message}"):
        open_checkpoint(path)


def test_nan_scales_are_refused_by_layer(path):
    weight = random_weight(Spec("int4", "linear", (2, 8), 4))
    weight.planes[1][1, 1] = torch.nan
    save_checkpoint(path, {"fc.weight": weight})
    with pytest.raises(QuenchError, match=r"fc\.weight has NaN or infinite scales"):
        open_checkpoint(path).read("fc.weight")
