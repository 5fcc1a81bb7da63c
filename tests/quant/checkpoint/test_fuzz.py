"""Whatever a file holds, the readers raise QuenchError or give exactly what they announced."""

import copy
import json
import math
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from comfyui_quench.errors import QuenchError
from comfyui_quench.quant.checkpoint import Entry, open_checkpoint
from comfyui_quench.quant.checkpoint.sdnq.codes import code_type
from support import ROOT
from support.checkpoints import INDEX, SDNQ_CONFIG, WEIGHTS, join_file, sdnq_tensors, split_file, write_sdnq

fuzz = settings(max_examples=60)

TYPES = ["int8", "uint8", "int4", "uint4", "uint2", "int6", "uint1", "fp4", "ufp8", "fp8", "fp16", "int12", "uint16"]
WORDS = [
    *TYPES,
    "none",
    "fp99",
    "codebook4",
    "8bit",
    "minimum_99",
    "F32",
    "U8",
    "conv",
    "a",
    "*",
    "..",
    "0.1.0",
    "\ud800",
]
VALUES = st.recursive(
    st.sampled_from([None, True, False, 0, 1, 2, -1, -2, 3, 16, 2**31, 2**70, 0.5, math.inf, "", *WORDS]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=2),
    max_leaves=4,
)
SETTINGS = {
    "sdnq_version": st.sampled_from([None, "0.1.0", "0.1.9", "0.3.0"]),
    "group_size": st.sampled_from([0, -1, -2, 2, 4]),
    "scale_dtype": st.sampled_from([None, None, "int8", "uint4"]),
    **dict.fromkeys(["use_hadamard", "use_codebook", "use_codebook_scale", "quant_conv"], st.booleans()),
    **dict.fromkeys(["quant_embedding", "use_quantized_matmul", "use_quantized_matmul_conv"], st.booleans()),
}
SHAPES = st.lists(st.sampled_from([1, 1, 2, 3, 4, 4, 16, 0]), max_size=4)


def exercise(path, **options):
    try:
        checkpoint = open_checkpoint(path, **options)
        for key, entry in checkpoint.entries.items():
            found = Entry.of(checkpoint.read(key), entry.dtype)
            assert (found.shape, found.dtype, found.specs) == (entry.shape, entry.dtype, entry.specs)
            assert checkpoint.read_dense(key).shape == entry.shape
    except QuenchError as refusal:
        assert str(path if path.is_dir() else path.parent) in str(refusal)


def mutate(data, tree):
    """Replace or remove one value somewhere in a JSON tree."""
    node = tree = copy.deepcopy(tree)
    while node:
        key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
        if isinstance(node[key], (dict, list)) and node[key] and data.draw(st.integers(0, 5)) < 5:
            node = node[key]
            continue
        if data.draw(st.integers(0, 5)) < 5:
            node[key] = data.draw(VALUES)
        else:
            del node[key]
        break
    return tree


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    root = tmp_path_factory.mktemp("fuzz")
    return lambda: Path(tempfile.mkdtemp(dir=root))


@fuzz
@given(st.data())
def test_damaged_bytes(scratch, data):
    file = write_sdnq(scratch()) / WEIGHTS
    content = bytearray(file.read_bytes())
    for _ in range(data.draw(st.integers(1, 3))):
        content[data.draw(st.integers(0, 700))] = data.draw(st.sampled_from(b'0123456789-",[]\0\xff'))
    file.write_bytes(content[: data.draw(st.none() | st.integers(0, len(content)))])
    exercise(file)


@fuzz
@given(st.data())
def test_damaged_header(scratch, data):
    file = write_sdnq(scratch()) / WEIGHTS
    header, body = split_file(file)
    join_file(file, mutate(data, header), body)
    exercise(file)


@fuzz
@given(st.data(), st.sampled_from(["quantization_config.json"] * 3 + [INDEX]))
def test_damaged_config_or_index(scratch, data, name):
    folder = write_sdnq(scratch(), shards=2)
    more = {
        "modules_quant_config": {"a": {"group_size": 128}},
        "modules_to_not_use_matmul": ["b*"],
        "scale_dtype": None,
    }
    more |= {"use_hadamard": True, "hadamard_group_size": 16, "group_size": 0, "quantized_matmul_dtype": "int8"}
    tree = json.loads((folder / INDEX).read_text()) if name == INDEX else SDNQ_CONFIG | more
    (folder / name).write_text(json.dumps(mutate(data, tree)))
    exercise(folder)


@fuzz
@given(st.data())
def test_damaged_quench_records(scratch, data):
    header, body = split_file(ROOT / "tests" / "fixtures" / "format1.safetensors")
    records = json.loads(header["__metadata__"]["quench.weights"])
    key = data.draw(st.sampled_from(["qkv.weight", "conv.weight", "up.weight", "codebook3.weight"]))
    header["__metadata__"]["quench.weights"] = json.dumps(records | mutate(data, {key: records[key]}))
    file = scratch() / "a.safetensors"
    join_file(file, header, body)
    exercise(file)


@fuzz
@given(st.data(), st.sampled_from(sorted(sdnq_tensors())), SHAPES)
def test_one_tensor_of_another_shape_or_type(scratch, data, name, shape):
    dtype = data.draw(st.sampled_from([torch.float32, torch.float64, torch.uint8, torch.bool, torch.float8_e5m2]))
    name = data.draw(st.sampled_from([name, "a.scale_2", "b.weight_scale", "b.comfy_quant"]))
    folder = write_sdnq(scratch(), sdnq_tensors() | {name: torch.ones(shape).to(dtype)})
    exercise(folder)
    (folder / "quantization_config.json").unlink()
    exercise(folder)


@settings(max_examples=200)
@given(st.data(), st.sampled_from(TYPES), st.fixed_dictionaries({}, optional=SETTINGS), SHAPES)
def test_layers_that_are_nearly_right(scratch, data, name, fields, shape):
    """Random tensors hardly ever pass the first checks, so these are built from one shape of codes."""

    def stored(name, shape):
        return torch.ones(code_type(name).stored_shape(tuple(shape))).to(code_type(name).storage)

    kind, scale_type = code_type(name), fields.get("scale_dtype")
    levels = 2 ** min(kind.bits, 8) if fields.get("use_codebook") else 1
    axis = data.draw(st.sampled_from([None, 0, 1, 2]))
    scales = [levels if at == axis else 1 if axis is None else size for at, size in enumerate(shape)]
    tensors = {"a.weight": stored(name, shape), "a.scale": stored(scale_type or "float32", scales)}
    if not kind.signed and levels == 1:
        tensors["a.zero_point"], fields["zero_point_dtype"] = torch.ones(scales), "none"
    if scale_type:
        tensors["a.scale_2"] = torch.ones(16 if fields.get("use_codebook_scale") else 1)
    if scale_type == "uint4" and not fields.get("use_codebook_scale"):
        tensors["a.scale_zero_point"] = torch.ones(1)
    if shape and data.draw(st.booleans()):
        tensors |= {"a.svd_up": torch.ones(shape[0], 2), "a.svd_down": torch.ones(2, math.prod(shape[1:]))}
    folder = write_sdnq(scratch(), tensors)
    (folder / "quantization_config.json").write_text(json.dumps(fields | {"weights_dtype": name}))
    exercise(folder)
    for layer in ("linear", "conv", "conv_transpose"):
        exercise(folder, hints={"a.weight": (layer, shape)})
