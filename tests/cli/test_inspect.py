import os
import subprocess
import sys

import pytest

from comfyui_quench.cli.main import main
from comfyui_quench.quant.storage.tensorfile import Stored
from support import ROOT
from support.checkpoints import edit_json, write_sdnq


def test_types_bits_and_size_come_from_the_headers(tmp_path, capsys, monkeypatch):
    write_sdnq(tmp_path / "transformer", shards=2)
    monkeypatch.setattr(Stored, "read", lambda self: pytest.fail("data was read"))
    assert main(["inspect", str(tmp_path), "--layers"]) == 0
    rows = {line.split()[0]: line.split()[1:] for line in capsys.readouterr().out.splitlines() if line}
    size = 16 * 256 // 2 + 4 * (2 * 32 + 16 * 4 + 4 * 256)
    assert rows["uint4"] == ["1", "4,096", f"{size * 8 / 4096:.2f}", f"{size / 1000:.2f}", "kB"]
    assert rows["int8"][:3] == ["1", "256", "9.00"] and rows["total"][:2] == ["4", "4,384"]
    assert rows["format:"] == ["SDNQ", "0.3.0"] and rows["component:"][0] == "transformer"
    assert " ".join(rows["a.weight"]) == "uint4 16x256 groups of 128, rank 4"


def test_our_own_format(capsys):
    assert main(["inspect", str(ROOT / "tests" / "fixtures" / "format1.safetensors")]) == 0
    printed = capsys.readouterr().out
    assert "Quench format 1" in printed and "int8+uint4+int3" in printed


def test_warnings_and_errors_go_to_stderr(tmp_path, capsys):
    edit_json(write_sdnq(tmp_path) / "quantization_config.json", sdnq_version="0.2.0", use_hadamard=True)
    assert main(["inspect", str(tmp_path)]) == 0 and "sdnq_version to 0.1.9" in capsys.readouterr().err
    assert main(["inspect", str(tmp_path), "--sdnq-version", "0.1.9"]) == 0 and not capsys.readouterr().err
    assert main(["inspect", str(tmp_path / "typo")]) == 1 and "typo does not exist" in capsys.readouterr().err


def test_it_needs_no_host_or_peer_and_prints_any_path(tmp_path):
    script = (
        "import runpy, sys; runpy.run_path(sys.argv[1]); from comfyui_quench.cli.main import main;"
        "assert main(['inspect', sys.argv[2]]) == 0; import comfyui_quench.cli.convert;"
        "assert not {'comfy', 'sdnq', 'diffusers', 'transformers'} & sys.modules.keys()"
    )
    command = [sys.executable, "-c", script, str(ROOT / "__init__.py"), str(write_sdnq(tmp_path / "模型"))]
    result = subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONIOENCODING": "cp1252"}, capture_output=True)
    assert result.returncode == 0 and b"uint4" in result.stdout, result.stderr
