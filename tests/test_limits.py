"""Input beyond the limits of docs/limits.md is refused quickly and in little memory."""

import json
import signal
import subprocess
import sys
import time

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from comfyui_quench import Calibration, QuenchError, compile_blocks, gather, quantize
from comfyui_quench.cli.job.reading import read_config
from comfyui_quench.cli.main import main
from comfyui_quench.compile.packages.store import Refused, read_manifest
from comfyui_quench.kernels.store import remembered
from comfyui_quench.quant.checkpoint import open_checkpoint
from comfyui_quench.quant.options import QuantOptions
from comfyui_quench.quant.selection import LayerInfo, select
from support import ROOT
from support.caps import capped
from support.checkpoints import edit_json, split_file, write_sdnq
from support.networks import Network


def nested(levels):
    return "[" * levels + "]" * levels


CONFIGS = {
    "a dotted key": (".".join("a" * 60_000) + " = 1", "beyond the limit of 64 dots"),
    "a dotted table": (f"[{'.'.join('a' * 60_000)}]", "beyond the limit of 64 dots"),
    "open comments": ("/* " * 300_000, "not valid"),
    "open quotes": ('a = "' + '\\"' * 400_000, "not valid"),
    "open long quotes": ('a = """' + '\\"""x' * 150_000, "not valid"),
    "commas": ('{"a": [' + "," + " " * 900_000 + "x", "not valid"),
    "brackets in JSON": (f'{{"a": {nested(2000)}}}', "not valid JSON"),
    "fewer brackets": (f'{{"a": {nested(300)}}}', "limit of 64 levels"),
    "brackets in TOML": (f"a = {nested(2000)}", "not valid TOML"),
    "size": ("# a comment\n" * 100_000, "the limit is 1 MiB"),
}


@pytest.mark.parametrize("kind", CONFIGS)
def test_a_config(kind, tmp_path):
    text, message = CONFIGS[kind]
    (tmp_path / "config").write_text(text)
    with capped(), pytest.raises(QuenchError, match=message) as refusal:
        read_config(tmp_path / "config")
    assert len(str(refusal.value)) < 800


@pytest.mark.parametrize(
    ("pattern", "message"),
    [(".{0,99}" * 12 + "*!", None), ("(.|.|..)+" * 12 + "*(?!)", None), ("*" + "(a{99}){99}" * 5, "counts are beyond")],
)
def test_an_sdnq_pattern_never_hangs(pattern, message, tmp_path):
    tensors = {f"{'transformer_blocks.' * 4}{name}": torch.ones(8, 1) for name in ("a.scale",)}
    tensors[f"{'transformer_blocks.' * 4}a.weight"] = torch.ones(8, 32, dtype=torch.int8)
    edit_json(
        write_sdnq(tmp_path, tensors) / "quantization_config.json",
        weights_dtype="int8",
        modules_to_not_use_matmul=[pattern],
    )
    with capped():
        try:
            outcome = str(list(open_checkpoint(tmp_path).entries))
        except QuenchError as refusal:
            outcome = str(refusal)
    assert message in outcome if message else "a.weight" in outcome or "limit of 3 seconds" in outcome


def test_thousands_of_patterns():
    layers = {f"blocks.{n}.attention.{part}": LayerInfo("linear", (256, 256)) for n in range(300) for part in "qkvo"}
    patterns = [*(f"*.other{n}.*" for n in range(3000)), "blocks.7"]
    with capped(seconds=5):
        selection = select(layers, QuantOptions.parse(skip=patterns))
    assert len(selection.specs) == len(layers) - 4 and len(selection.notes) == 11
    for skip, message in ((patterns * 4, "limit of 10,000"), ("*a" * 200, "limit of 256 characters")):
        with pytest.raises(QuenchError, match=f"skip: .*{message}"):
            QuantOptions.parse(skip=skip)


@pytest.mark.parametrize("levels", [500, 2000, 200_000])
def test_nested_brackets(levels, tmp_path, monkeypatch):
    text = f'{{"format_version": 1, "a": {nested(levels)}}}'
    with capped():
        with pytest.raises(QuenchError, match="options: not valid JSON"):
            compile_blocks(Network(), options=text)
        (tmp_path / "manifest.json").write_text(text)
        with pytest.raises(Refused):
            read_manifest(tmp_path)
        monkeypatch.setenv("QUENCH_CACHE_DIR", str(tmp_path / "cache"))
        remembered("key", lambda: 1, bool)
        next((tmp_path / "cache").rglob("*.json")).write_text(text)
        assert remembered("key", lambda: 2, bool) == 2


def test_a_calibration_without_rows_or_with_nan(tmp_path):
    path, layer = tmp_path / "calibration.safetensors", nn.Sequential(nn.Linear(8, 8))
    with gather(layer) as calibration:
        layer(torch.randn(9, 8))
    calibration.save(path)
    metadata, tensors = split_file(path)[0]["__metadata__"], load_file(path)
    for change, message in (
        ({"0.rows": torch.empty(0, 8)}, "do not fit together"),
        ({"0.mean": torch.full((8,), torch.nan)}, r"0\.mean has NaN"),
    ):
        save_file(tensors | change, tmp_path / "bad.safetensors", metadata)
        with pytest.raises(QuenchError, match=message):
            Calibration.load(tmp_path / "bad.safetensors")


def test_a_rank_that_makes_layers_larger_is_noted():
    with pytest.warns(UserWarning, match=r"svd_rank: \d+ layers are larger than in 16-bit float"):
        quantize(Network(), "uint4", svd_rank=1024)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["demo", "--images", "20000"], "--images: 20000 is not allowed. Use from 1 to 1024"),
        (["demo", "--seed", str(2**70)], "--seed"),
        (["convert", str(ROOT / "tests/fixtures/format1_model.safetensors"), "x", "--budget-gb", "1e308"], "budget_gb"),
    ],
)
def test_a_number_on_the_command_line(arguments, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with capped(gb=3, seconds=30):  # with the command's imports
        assert main(arguments) == 1
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_bench_leaves_another_programs_json(tmp_path, capsys):
    (path := tmp_path / "rooms.json").write_text(text := json.dumps({"ceilings": [2.4, 2.7], "format_version": 1}))
    assert main(["bench", "--quick", "--json", str(path)]) == 1
    assert "is not a report of quench bench" in capsys.readouterr().err and path.read_text() == text


@pytest.mark.skipif(sys.platform == "win32", reason="it sends SIGINT")
@pytest.mark.parametrize("delay", [0.0, 0.15, 0.5])
def test_ctrl_c_while_a_command_starts(delay, tmp_path):
    code = f"""
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.path.insert(0, {str(ROOT / "tests")!r})
import support.checkout
from comfyui_quench.cli.main import main
sys.addaudithook(lambda event, args: event == "import" and args[0] == "torch" and print(flush=True))
sys.exit(main(["bench", "--quick"]))
"""
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    with subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path, **pipes) as process:
        process.stdout.readline()
        time.sleep(delay)
        process.send_signal(signal.SIGINT)
        assert process.communicate()[1] == "quench bench: interrupted\n" and process.returncode == 130
