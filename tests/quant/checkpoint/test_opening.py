"""The forms that a checkpoint comes in, and bad input."""

import json
import os

import pytest
import torch
from safetensors.torch import save_file

from comfyui_quench.errors import QuenchError
from comfyui_quench.quant.checkpoint import Hint, list_components, open_checkpoint
from support import error
from support.checkpoints import (
    INDEX,
    SDNQ_CONFIG,
    WEIGHTS,
    edit_json,
    join_file,
    same,
    sdnq_tensors,
    split_file,
    write_sdnq,
)

SHARD = WEIGHTS.replace(".", "-00002-of-00003.")
SETTINGS = "quantization_config.json"


@pytest.fixture
def tensors():
    return sdnq_tensors()


@pytest.fixture
def folder(tmp_path, tensors):
    return write_sdnq(tmp_path / "pipe [模型] é" / "transformer", tensors, shards=3)


def check(checkpoint, tensors):
    assert list(checkpoint.entries) == ["a.bias", "a.weight", "b.weight", "norm.weight"]
    codes = torch.stack([tensors["a.weight"] & 15, tensors["a.weight"] >> 4], 1).view(16, 2, 128)
    expected = (codes * tensors["a.scale"] + tensors["a.zero_point"]).flatten(1)
    assert error(checkpoint.read_dense("a.weight"), expected + tensors["a.svd_up"] @ tensors["a.svd_down"]) < 1e-6
    assert same(checkpoint.read_dense("b.weight"), tensors["b.weight"] * tensors["b.scale"])
    assert same(checkpoint.read("a.bias"), tensors["a.bias"]) and checkpoint.config == {"_class_name": "Mödel"}


def refused(path, *words, **options):
    with pytest.raises(QuenchError) as caught:
        open_checkpoint(path, **options)
    assert all(word in str(caught.value) for word in words), caught.value


def test_every_way_to_name_a_model(folder, tensors, tmp_path):
    single = write_sdnq(tmp_path / "single", tensors)
    for path in (folder.parent, folder, str(folder), folder / INDEX, folder / SHARD, single, single / WEIGHTS):
        check(open_checkpoint(path), tensors)
    (folder / INDEX).unlink()
    (folder / f"._{SHARD}").write_text("left by macOS")
    with torch.device("meta"):
        bias = open_checkpoint(folder).read("a.bias")
    assert same(bias, tensors["a.bias"])


def test_components(folder, tensors):
    pipeline = folder.parent
    write_sdnq(pipeline / "text_encoder", tensors)
    (pipeline / "scheduler").mkdir()
    assert list_components(pipeline) == ("text_encoder", "transformer") and list_components(folder) == ()
    assert open_checkpoint(pipeline).component == "transformer"
    assert open_checkpoint(pipeline, "text_encoder").path == pipeline / "text_encoder" / WEIGHTS
    refused(pipeline, "no vae", "text_encoder, transformer", component="vae")


def test_variants(tmp_path):
    for variant in ("fp16", "bf16"):
        save_file({variant: torch.ones(1)}, tmp_path / f"model.{variant}-00001-of-00001.safetensors")
        index = {"weight_map": {variant: f"model.{variant}-00001-of-00001.safetensors"}}
        (tmp_path / f"model.safetensors.index.{variant}.json").write_text(json.dumps(index))
        assert list(open_checkpoint(tmp_path, variant=variant).entries) == [variant]
    refused(tmp_path, "several sets", "fp16", "bf16")
    refused(tmp_path, "no variant 'ema'", variant="ema")
    save_file({"plain": torch.ones(1)}, tmp_path / "model.safetensors")
    assert list(open_checkpoint(tmp_path).entries) == ["plain"]


def test_a_hugging_face_cache(folder, tensors, tmp_path):
    (tmp_path / "blobs").mkdir()
    for number, file in enumerate(sorted(folder.iterdir())):
        file.rename(tmp_path / "blobs" / str(number))
        try:
            file.symlink_to(os.path.join("..", "..", "blobs", str(number)))
        except OSError:
            pytest.skip("this account cannot make links")
    for path in (folder.parent, folder / SHARD):
        check(open_checkpoint(path), tensors)
    (folder / SHARD).resolve().unlink()
    refused(folder, SHARD, "broken link")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_configs_as_editors_save_them(folder, tensors, encoding):
    for file in folder.glob("*.json"):
        text = json.dumps(json.loads(file.read_text()), indent=2, ensure_ascii=False)
        file.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    check(open_checkpoint(folder), tensors)


def test_settings_inside_config_json(folder, tensors):
    edit_json(folder / "config.json", quantization_config=SDNQ_CONFIG)
    edit_json(folder / SETTINGS, weights_dtype="uint2")
    refused(folder, SETTINGS, "contradicts config.json", "weights_dtype")
    (folder / SETTINGS).unlink()
    check(open_checkpoint(folder), tensors)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-1], "truncated"),
        (lambda data: data[:30], "truncated"),
        (lambda data: b"", "truncated"),
        (lambda data: data + b"\0", "after its last tensor"),
        (lambda data: (2**40).to_bytes(8, "little") + data[8:], "beyond the limit"),
        (lambda data: data[:9] + b"\xff" + data[10:], "not valid JSON"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "git lfs pull"),
        (lambda data: b"<!DOCTYPE html><html></html>", "web page"),
        (lambda data: b"PK\x03\x04" + bytes(range(60)), "never unpickles"),
        (lambda data: b"GGUF" + bytes(range(1, 60)), "GGUF"),
    ],
)
def test_a_damaged_shard(folder, damage, cause):
    (folder / SHARD).write_bytes(damage((folder / SHARD).read_bytes()))
    refused(folder, SHARD, cause)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"shape": [2**30, 2**30]}, "beyond the limits"),
        ({"shape": [2**30]}, "offsets"),
        ({"shape": [-4, -4]}, "invalid shape"),
        ({"dtype": "F4"}, "unknown type 'F4'"),
        ({"data_offsets": [-32, 0]}, "overlaps"),
    ],
)
def test_a_damaged_record(folder, change, cause):
    header, body = split_file(folder / SHARD)
    header["b.scale"] |= change
    join_file(folder / SHARD, header, body)
    refused(folder, SHARD, "b.scale", cause)


def test_missing_files(folder, tmp_path):
    refused(tmp_path / "nothing", "nothing does not exist")
    refused(tmp_path, "no .safetensors file")
    (tmp_path / "model.bin").write_bytes(b"\x80\x02.")
    for path in (tmp_path, tmp_path / "model.bin"):
        refused(path, "model.bin", "never unpickles")
    (folder / SETTINGS).unlink()
    refused(folder, "config is missing", SETTINGS)
    (folder / SHARD).unlink()
    refused(folder, SHARD, "is missing")
    (folder / INDEX).unlink()
    refused(folder, SHARD, "is missing")


@pytest.mark.parametrize("name", ["../{}", "sub/../../{}", "..\\{}", "C:{}", "{folder}/{}"])
def test_an_index_cannot_leave_its_folder(folder, name):
    (folder / SHARD).rename(folder.parent / SHARD)
    text = (folder / INDEX).read_text()
    (folder / INDEX).write_text(text.replace(f'"{SHARD}"', json.dumps(name.format(SHARD, folder=folder.parent))))
    refused(folder, INDEX, "outside its folder")


def test_an_index_must_agree_with_its_shards(folder):
    places = json.loads((folder / INDEX).read_text())["weight_map"]
    edit_json(folder / INDEX, weight_map=places | {"c.weight": SHARD})
    refused(folder, SHARD, "lacks 'c.weight'")
    edit_json(folder / INDEX, weight_map={key: name for key, name in places.items() if key != "b.scale"})
    refused(folder, SHARD, "leftover tensor b.scale")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"weights_dtype": "int44"}, "unknown type 'int44'"),
        ({"weights_dtype": "int8"}, "cannot hold int8 codes"),
        ({"weights_dtype": "int4"}, "leftover zero_point"),
        ({"weights_dtype": "uint2"}, "is no uint2 layer"),
        ({"weights_dtype": "uint6"}, "cannot hold uint6 codes"),
        ({"group_size": 32}, "group_size 32"),
        ({"use_codebook": True}, "contradicts"),
        ({"scale_dtype": "int8"}, "lacks the scale_2"),
        ({"use_hadamard": "false"}, "use_hadamard must be of type bool"),
        ({"modules_dtype_dict": []}, "cannot hold uint4 codes"),
        ({"modules_to_not_use_matmul": ["(*"]}, "unusable pattern"),
        ({"modules_to_not_use_matmul": ["*(a{99}){99}"]}, "counts are beyond the limit"),
        ({"quant_method": "bitsandbytes"}, "'bitsandbytes'"),
        ({"sdnq_version": "new"}, "must look like"),
    ],
)
def test_a_wrong_config(folder, change, cause):
    edit_json(folder / SETTINGS, **change)
    refused(folder, SETTINGS, cause)


@pytest.mark.parametrize("text", ["", "{", "[]", "[" * 100_000, '{"a": 1, "a": 2}'], ids=len)
def test_a_broken_config(folder, text):
    (folder / SETTINGS).write_text(text)
    refused(folder, SETTINGS, "JSON")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"c.zero_point": torch.ones(2, 1)}, "leftover tensor c.zero_point"),
        ({"c.scale": torch.ones(2, 1)}, "leftover tensor c.scale"),
        ({"b.svd_up": torch.ones(8, 1)}, "lacks the svd_down"),
        ({"a.zero_point": None}, "lacks the zero_point"),
        ({"a.zero_point": torch.ones(16, 1, 2)}, "unusable zero_point"),
        ({"a.svd_down": torch.ones(4, 255)}, "a.weight"),
        ({"a.weight": None}, "leftover tensor a."),
        ({"b.scale": None}, "b.weight holds int8 codes but no scale"),
        ({"b.scale": torch.ones(7, 1)}, "b.weight"),
    ],
)
def test_missing_and_leftover_tensors(tmp_path, tensors, change, cause):
    write_sdnq(tmp_path, {key: value for key, value in (tensors | change).items() if value is not None})
    refused(tmp_path, WEIGHTS, cause)


def test_a_norm_may_have_a_scale_of_its_own(tmp_path, tensors):
    write_sdnq(tmp_path, tensors | {"norm.scale": torch.ones(16), "q_norm.scale": torch.ones(16)})
    assert {"norm.weight", "norm.scale", "q_norm.scale"} < open_checkpoint(tmp_path).entries.keys()


def test_an_architecture_that_contradicts_the_file(folder):
    refused(folder, "a.weight", "shape (32, 128)", hints={"a.weight": Hint("linear", (32, 128))})
    refused(folder, "unknown kind", hints={"a.weight": Hint("Linear", (16, 256))})


@pytest.mark.parametrize("name", ["a.scale", "a.zero_point", "a.svd_down"])
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_nan_is_refused_by_layer(tmp_path, tensors, name, value):
    tensors[name].view(-1)[5] = value
    checkpoint = open_checkpoint(write_sdnq(tmp_path, tensors))
    with pytest.raises(QuenchError, match=r"safetensors: a\.weight has NaN or infinite"):
        checkpoint.read("a.weight")


def test_a_file_that_changes_after_opening(folder):
    checkpoint = open_checkpoint(folder)
    (folder / SHARD).write_bytes((folder / SHARD).read_bytes()[:-4])
    with pytest.raises(QuenchError, match=f"{SHARD} changed"):
        checkpoint.read("b.weight")


def note(**fields):
    return torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8)


@pytest.mark.parametrize("style", ["marker", "tensor", "header"])
def test_comfy_scaled_fp8(tmp_path, style):
    codes, scale = (torch.randn(4, 8) * 50).to(torch.float8_e4m3fn), torch.tensor(0.03)
    fields = {"format": "float8_e4m3fn", "full_precision_matrix_mult": True}
    extras = {
        "marker": {"m.scaled_fp8": torch.empty(2), "m.fc.scale_weight": scale, "m.fc.scale_input": torch.ones(())},
        "tensor": {"m.fc.comfy_quant": note(**fields), "m.fc.weight_scale": scale, "m.fc.input_scale": torch.ones(())},
        "header": {"m.fc.weight_scale": scale},
    }[style]
    metadata = {"_quantization_metadata": json.dumps({"layers": {"m.fc": fields}})} if style == "header" else None
    save_file({"m.fc.weight": codes} | extras, tmp_path / "a.safetensors", metadata)
    found = open_checkpoint(tmp_path / "a.safetensors")
    assert list(found.entries) == ["m.fc.weight"] and not found.metadata and not found.entries["m.fc.weight"].matmul
    assert same(found.read("m.fc.weight").decode(), codes.float() * scale)


@pytest.mark.parametrize(
    ("dtype", "extras", "cause"),
    [
        (torch.uint8, {"fc.comfy_quant": note(format="nvfp4"), "fc.weight_scale": torch.ones(4, 1)}, "is nvfp4"),
        (torch.int8, {"fc.weight_scale": torch.ones(())}, "int8 codes"),
        (torch.float8_e4m3fn, {"fc.weight_scale": torch.ones(4, 2)}, "weight_scale cannot be"),
        (torch.float8_e4m3fn, {"fc.weight_scale_inv": torch.ones(1, 1)}, "fc.weight_scale_inv"),
        (torch.uint8, {}, "uint8 codes but no scale"),
    ],
)
def test_other_codes_are_never_read_as_numbers(tmp_path, dtype, extras, cause):
    save_file({"fc.weight": torch.ones(4, 8).to(dtype)} | extras, tmp_path / "a.safetensors")
    refused(tmp_path / "a.safetensors", "a.safetensors", cause)
