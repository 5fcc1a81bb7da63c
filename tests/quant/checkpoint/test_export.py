"""Packed weights in ComfyUI's formats, against comfy-kitchen's eager back end."""

import dataclasses
import inspect
import json
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file

from comfyui_quench.errors import QuenchError
from comfyui_quench.kernels.formats import FORMATS
from comfyui_quench.kernels.spec import Spec
from comfyui_quench.quant.checkpoint import Entry, open_checkpoint
from comfyui_quench.quant.checkpoint.export import Export
from comfyui_quench.quant.fit import fit
from support import ROOT, error
from support.checkpoints import same

kitchen = pytest.importorskip("comfy_kitchen.tensor")

SHAPE = 160, 512  # more than one tile of scales, and a part of one
KEY = "blocks.0.fc.weight"
FIXTURE = ROOT / "tests" / "fixtures" / "comfyui1.safetensors"


def spec(name, shape=SHAPE, **changes):
    return Spec.of(FORMATS[name], shape, **changes)


def packed(spec):
    smooth = torch.rand(spec.shape[1]) + 0.5 if spec.smooth else None
    return fit(torch.randn(spec.shape) * (torch.rand(spec.shape[0], 1) + 0.1), [spec], smooth=smooth)


def write(path, weight, **options):
    Export({KEY: Entry.of(weight)}, **options).write(path, {}, lambda _: weight)
    return {key.rpartition(".")[2]: value for key, value in load_file(path).items()}


def by_kitchen(tensors):
    note = json.loads(bytes(tensors["comfy_quant"].tolist()))
    name, scale = note.pop("format"), tensors.get("weight_scale")
    if "weight_s_rel" in tensors:
        layout, scale = "AsymW4A8Int8Layout", tensors["weight_s_rel"]
        note |= {"s_channel": tensors["weight_s_channel"], "codebook": tensors.get("weight_codebook")}
    elif name == "nvfp4":
        layout, scale, note = "TensorCoreNVFP4Layout", tensors["weight_scale_2"], {"block_scale": scale}
    elif name == "mxfp8":
        layout, scale = "TensorCoreMXFP8Layout", scale.view(torch.float8_e8m0fnu)
    else:
        layouts = {"int8_tensorwise": "TensorWiseINT8Layout", "convrot_w4a4": "TensorCoreConvRotW4A4Layout"}
        layout = layouts.get(name, "TensorCoreFP8Layout")
    params = getattr(kitchen, layout).Params(scale=scale, orig_dtype=torch.float32, orig_shape=SHAPE, **note)
    return kitchen.QuantizedTensor(tensors["weight"], layout, params).dequantize() * tensors.get("pre_quant_scale", 1)


@pytest.mark.parametrize(
    "spec",
    [
        *(spec("int8", hadamard=size) for size in (0, 16, 64, 256)),
        *(spec(name, hadamard=256) for name in ("int4", "w4a8", "w6a8")),
        spec("w4a8", hadamard=256, group=32),
        *map(spec, ("FP8", "FP8_E5M2", "MXFP8", "NVFP4")),
        spec("NVFP4", smooth=True),
    ],
    ids=lambda spec: f"{spec.algorithm or spec.dtype}-{spec.hadamard}-{spec.group}",
)
def test_the_same_codes_for_comfyui_and_for_us(spec, tmp_path):
    weight = packed(spec)
    tensors = write(tmp_path / "out.safetensors", weight)
    assert Export({KEY: Entry.of(weight)}).difference is None
    assert same(open_checkpoint(tmp_path / "out.safetensors").read(KEY), weight)
    if spec.dtype == "w6a8" and "bits" not in inspect.signature(kitchen.AsymW4A8Int8Layout.quantize).parameters:
        pytest.skip("this comfy-kitchen has no W6A8")
    assert error(by_kitchen(tensors), weight.decode()) < 1e-6


@pytest.mark.parametrize(
    ("spec", "options", "name"),
    [
        (dataclasses.replace(spec("int8", hadamard=64), dtype="int5"), {}, "int8_tensorwise"),
        (spec("w4a8", hadamard=64), {}, "int8_tensorwise"),
        (spec("w6a8", hadamard=256), {"full_width": [KEY]}, "int8_tensorwise"),
        (spec("int4"), {}, "int8_tensorwise"),
        (spec("int4", hadamard=256), {"adapt": True}, "asym_w4a8_int8"),
    ],
)
def test_another_type_holds_the_same_values(spec, options, name, tmp_path):
    weight = packed(spec)
    tensors = write(tmp_path / "out.safetensors", weight, **options)
    assert name.encode() in bytes(tensors["comfy_quant"].tolist())
    assert error(by_kitchen(tensors), weight.decode()) < 1e-6
    assert Export({KEY: Entry.of(weight)}, **options).difference


@pytest.mark.parametrize(
    "specs",
    [
        [spec("int8", hadamard=128)],
        [spec("int8", hadamard=-64)],
        [spec("int8", smooth=True)],
        [spec("int8", (30, 512))],
        [spec("FP8", hadamard=64)],
        [spec("NVFP4", (40, 512))],
        [spec("Q8_0")],
        [spec("Q6_K")],
        [spec("int8"), spec("FP8")],
    ],
)
def test_what_comfyui_cannot_hold_is_float(specs):
    export = Export({KEY: Entry((sum(spec.shape[0] for spec in specs), 512), torch.bfloat16, tuple(specs))})
    assert not export.entries[KEY].packed and export.difference
    with pytest.raises(QuenchError, match="100% of the quantized linear weights"):
        export.check()


def test_scales_by_row_are_never_taken_for_one(tmp_path):
    with pytest.raises(QuenchError, match="a scale for each row"):
        write(tmp_path / "out.safetensors", packed(spec("FP8", algorithm="")))
    assert not list(tmp_path.iterdir())


def test_one_weight_is_held_at_a_time(tmp_path):
    made, one = [], spec("int8", hadamard=256)

    def produce(key):
        assert not any(storage() for storage in made)
        weight = packed(one)
        made.append(weakref.ref(weight.planes[0].untyped_storage()))
        return weight

    entries = {f"{number}.weight": Entry(SHAPE, torch.float32, (one,)) for number in range(3)}
    Export(entries).write(tmp_path / "out.safetensors", {}, produce)
    assert len(made) == 3


def test_the_lasting_file_with_settings_of_version_1():
    """Never write this file again."""
    file = open_checkpoint(FIXTURE)
    assert (file.format, file.version, file.config) == ("comfy", 1, {"width": 256})
    assert file.settings == {"matmul": "int8", "lora": "merge"} and file.metadata == {"format": "pt"}
    for name in ("blocks.0.img_mod.lin", "blocks.0.fc"):
        assert file.entries[f"{name}.weight"].matmul and file.entries[f"{name}.weight"].dtype == torch.bfloat16
        assert error(file.read_dense(f"{name}.weight"), file.read(f"{name}.decoded")) < 1e-6


@pytest.mark.parametrize(
    ("entry", "message"),
    [('{"format_version": 2}', "Update Quench"), ('{"format_version": 1}', "is damaged"), ("[", "not valid JSON")],
)
def test_settings_that_cannot_be_followed_cost_no_weights(entry, message, tmp_path):
    save_file(load_file(FIXTURE), tmp_path / "other.safetensors", {"comfyui_quench": entry})
    file = open_checkpoint(tmp_path / "other.safetensors")
    assert message in file.warnings[0] and not file.settings and not file.entries["blocks.0.img_mod.lin.weight"].matmul
    assert same(file.read(KEY), open_checkpoint(FIXTURE).read(KEY))
