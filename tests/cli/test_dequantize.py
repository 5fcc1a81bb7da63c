import os

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from comfyui_quench.cli.main import main
from support import ROOT, error
from support.checkpoints import need_sdnq, same, sdnq_tensors, write_sdnq
from support.format1 import decode_file
from support.sdnq_files import MATMUL, read_case, write_case


def run(*args):
    return main(["dequantize", *map(str, args)])


def test_it_agrees_with_sdnq(tmp_path):
    need_sdnq()
    settings = {"weights_dtype": "int5", "use_svd": True, "svd_rank": 4, "use_hadamard": True} | MATMUL
    hints, expected = read_case(write_case(tmp_path / "in", settings, ["linear", "table", "conv2d", "up"]))
    assert run(tmp_path / "in", tmp_path / "out.safetensors") == 0
    found = load_file(tmp_path / "out.safetensors")
    assert found.keys() == {*hints, "linear.bias", "conv2d.bias", "up.bias"}
    assert all(error(found[key], expected[key]) < 2e-6 for key in hints)


def test_our_own_format_becomes_a_plain_file(tmp_path):
    fixture = ROOT / "tests" / "fixtures" / "format1.safetensors"
    assert run(fixture, tmp_path / "out.safetensors") == 0
    found, expected = load_file(tmp_path / "out.safetensors"), decode_file(fixture)
    assert found.keys() == expected.keys() and found.pop("steps").dtype == torch.int64
    assert all(
        t.dtype == torch.float32 and error(t, torch.from_numpy(expected[key])) < 1e-6 for key, t in found.items()
    )
    with safe_open(tmp_path / "out.safetensors", "pt") as file:
        assert file.metadata() == {"format": "pt", "config": "{}"}


def test_floats_are_widened_exactly(tmp_path):
    tensors = {"a.weight": torch.randn(3, 4).to(torch.float8_e4m3fn), "a.bias": torch.randn(3).half()}
    save_file(tensors, tmp_path / "in.safetensors")
    assert run(tmp_path / "in.safetensors", tmp_path / "out.safetensors") == 0
    assert all(same(load_file(tmp_path / "out.safetensors")[key], value.float()) for key, value in tensors.items())


def test_refusals_leave_nothing(tmp_path, capsys):
    source = write_sdnq(tmp_path / "in", sdnq_tensors() | {"b.scale": torch.full((8, 1), torch.nan)})
    (tmp_path / "taken.safetensors").write_text("mine")
    for name, cause in {"a.safetensors": "b.weight has NaN", "a.pt": "must end", "taken.safetensors": "exists"}.items():
        assert run(source, tmp_path / name) == 1 and cause in capsys.readouterr().err
    assert sorted(os.listdir(tmp_path)) == ["in", "taken.safetensors"]
    assert (tmp_path / "taken.safetensors").read_text() == "mine"
