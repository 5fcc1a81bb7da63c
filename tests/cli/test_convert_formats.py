"""`quench convert --format`, and sources in ComfyUI's formats."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from comfyui_quench.cli.main import main
from comfyui_quench.quant.checkpoint import open_checkpoint
from comfyui_quench.quant.checkpoint.convert import convert_to_file
from support import error
from support.checkpoints import same

KEY = "blocks.0.attn.weight"


@pytest.fixture
def source(tmp_path):
    shapes = {"attn": (64, 256), "ffn": (16, 64), "conv": (16, 16, 3, 3)}
    tensors = {f"blocks.{n}.{name}.weight": torch.randn(shape) for n in range(2) for name, shape in shapes.items()}
    save_file(tensors, tmp_path / "in.safetensors")
    return tmp_path / "in.safetensors"


def convert(source, flags=""):
    target = source.with_name(f"{len(list(source.parent.iterdir()))}.safetensors")
    assert main(["convert", str(source), str(target), *flags.split()]) == 0
    return open_checkpoint(target)


def test_auto_says_which_format_it_wrote_and_why(source, capsys):
    ours = convert(source)
    assert ours.format == "quench" and "no quantized convolutions" in capsys.readouterr().out
    theirs = convert(source, "--no-quant-conv")
    assert theirs.format == "comfy" and "in ComfyUI's format" in capsys.readouterr().out
    assert (
        same(theirs.read(KEY), ours.read(KEY)) and convert(source, "--no-quant-conv --format quench").format == "quench"
    )


def test_python_callers_still_get_our_format(source, tmp_path):
    convert_to_file(convert(source, "--format comfyui"), tmp_path / "out.safetensors", None)
    assert open_checkpoint(tmp_path / "out.safetensors").format == "quench"


@pytest.mark.parametrize(("flag", "size"), [("", 256), ("--hadamard", 256), ("--no-hadamard", 0)])
def test_it_rotates_unless_told_not_to(source, flag, size):
    assert convert(source, flag).entries[KEY].specs[0].hadamard == size


def test_layers_are_fitted_to_what_comfyui_runs(source, capsys):
    result, original = convert(source, "--format comfyui --weights-dtype w4a8"), load_file(source)
    types = [result.entries[f"blocks.0.{name}.weight"].stored_type for name in ("attn", "ffn", "conv")]
    assert types == ["asym_w4a8_int8", "int8_tensorwise", ""]
    assert error(result.read_dense("blocks.0.ffn.weight"), original["blocks.0.ffn.weight"]) < 0.01
    assert torch.equal(result.read("blocks.0.conv.weight"), original["blocks.0.conv.weight"])
    assert "2 layers are int8, since" in capsys.readouterr().err
    assert convert(source, "--format comfyui --weights-dtype float8_e4m3fn").entries[KEY].specs[0].algorithm == "FP8"


def test_codes_are_kept_unless_fewer_bits_are_asked_for(source, tmp_path):
    first = convert(source, "--format comfyui --no-hadamard")
    for flags in ("", "--format quench", "--weights-dtype int8", "--weights-dtype float8_e4m3fn"):
        assert same(convert(first.path, flags).read(KEY), first.read(KEY))
    assert convert(first.path, "--weights-dtype w4a8").entries[KEY].specs[0].dtype == "w4a8"
    assert main(["dequantize", str(first.path), str(tmp_path / "float.safetensors")]) == 0
    floats = load_file(tmp_path / "float.safetensors")
    assert floats.keys() == load_file(source).keys() and error(floats[KEY], load_file(source)[KEY]) < 0.01


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--format comfyui --weights-dtype uint4", "no zero points, so 100%"),
        ("--format comfyui --overrides attn:int4", "no integer codes in groups"),
        ("--format gguf", "format: unknown value"),
    ],
)
def test_refusals(source, tmp_path, capsys, flags, message):
    assert main(["convert", str(source), str(tmp_path / "out.safetensors"), *flags.split()]) == 1
    assert message in capsys.readouterr().err and list(tmp_path.iterdir()) == [source]


def test_diffusers_keys_are_not_given_to_the_stock_loader(tmp_path, capsys):
    source = tmp_path / "in.safetensors"
    save_file({f"single_transformer_blocks.{n}.attn.to_q.weight": torch.randn(64, 64) for n in range(2)}, source)
    assert convert(source).format == "quench" and "diffusers' keys" in capsys.readouterr().out
    assert main(["convert", str(source), str(tmp_path / "out.safetensors"), "--format", "comfyui"]) == 1
    assert "Quench Save Model" in capsys.readouterr().err
