"""Format 3: coded scales, grids, and weights for 4-bit activations."""

import hashlib
import json

import pytest
import torch

from comfyui_quench.errors import QuenchError
from comfyui_quench.quant.algorithms import algorithm_spec, for_int8_activations
from comfyui_quench.quant.checkpoint import open_checkpoint, save_checkpoint
from comfyui_quench.quant.fit import fit
from comfyui_quench.quant.formats import make_spec, rotated
from support import ROOT, error
from support.algorithms import FOUR_BITS, stats_of, trained_like, uneven
from support.checkpoints import join_file, split_file
from support.format1 import decode_file
from support.formats import CODED, random_weight

FIXTURE = ROOT / "tests" / "fixtures" / "format3.safetensors"


def zoo():
    weights = {f"{name}.weight": random_weight(name, (2, 512)) for name in (*CODED, "FP8_E5M2")}
    return weights | {"wide.weight": random_weight("w4a8", (2, 64), group=32, scale_dtype="float32", smooth=True)}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def check_against_numpy(path, count=13):
    checkpoint, expected = open_checkpoint(path), decode_file(path)
    assert checkpoint.version == 3 and checkpoint.entries.keys() == expected.keys() and len(expected) >= count
    for key, array in expected.items():
        assert error(checkpoint.read_dense(key), torch.from_numpy(array)) < 1e-6, key


def test_a_new_file_decodes_as_the_docs_say_and_loses_nothing(path):
    save_checkpoint(path, weights := zoo())
    check_against_numpy(path)
    for key, weight in weights.items():
        loaded = open_checkpoint(path).read(key)
        assert loaded.specs == weight.specs and all(map(torch.equal, loaded.planes, weight.planes))


def for_four_bits():
    specs = [rotated(algorithm_spec(name, (3, 128), "linear", svd_rank=2)[0]) for name in FOUR_BITS]
    specs += [for_int8_activations(specs[0], True), rotated(make_spec((3, 128), "linear", "w4a4", -1))]
    stats = stats_of(uneven(64, 128))
    return {f"{at}.weight": fit(trained_like(3, 128), [spec], stats=stats) for at, spec in enumerate(specs)}


def test_weights_for_four_bits_decode_as_the_docs_say(path):
    save_checkpoint(path, weights := for_four_bits())
    for file in (path, FIXTURE.with_name("format3_w4a4.safetensors")):  # never write the fixture again
        check_against_numpy(file, 4)
        assert [entry.specs for entry in open_checkpoint(file).entries.values()] == [w.specs for w in weights.values()]


def test_the_lasting_fixture_still_loads():
    assert hashlib.sha256(FIXTURE.read_bytes()).hexdigest().startswith("ff18b7f7f7b08c7d"), "never write this again"
    check_against_numpy(FIXTURE)


@pytest.mark.parametrize("listed", ['{"tensors": 5}', '{"tensors": [[]]}', "[" * 2000, '{"tensors": []}'])
def test_a_damaged_list_of_signposts_is_refused(path, listed):
    save_checkpoint(path, {"a.weight": random_weight("Q4_1", (2, 256))})
    header, data = split_file(path)
    header["__metadata__"]["quench.signposts"] = listed
    join_file(path, header, data)
    with pytest.raises(QuenchError, match="copy it again"):
        open_checkpoint(path)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("Q4_K", {"scale_dtype": "int8"}, "scale_dtype"),
        ("Q4_K", {"shape": [2, 288]}, "scale_dtype"),
        ("w4a8", {"scale_dtype": "uint6"}, "scale_dtype"),
        ("MXFP8", {"group": 16}, "algorithm"),
        ("Q8_0", {"algorithm": "Q8_0"}, "unknown algorithm"),
    ],
)
def test_a_damaged_record_is_refused(path, name, changes, message):
    save_checkpoint(path, {"a.weight": random_weight(name, (2, 256)), "b.weight": random_weight("w4a8", (2, 256))})
    header, data = split_file(path)
    records = json.loads(header["__metadata__"]["quench.weights"])
    records["a.weight"]["segments"][0] |= changes
    header["__metadata__"]["quench.weights"] = json.dumps(records)
    join_file(path, header, data)
    with pytest.raises(QuenchError, match=rf"a\.weight.*{message}"):
        open_checkpoint(path)


@pytest.mark.parametrize(
    ("name", "plane", "value", "message"),
    [("MXFP8", "scale", 255, "scales"), ("Q4_K", "outer_zero", torch.nan, "zero"), ("w6a8", "levels", 9, "uneven")],
)
def test_damaged_planes_are_refused(path, name, plane, value, message):
    weight = random_weight(name, (2, 256))
    weight.segments[0].planes[plane].view(-1)[0] = value
    save_checkpoint(path, {"a.weight": weight})
    with pytest.raises(QuenchError, match=rf"a\.weight.*{message}"):
        open_checkpoint(path).read("a.weight")
