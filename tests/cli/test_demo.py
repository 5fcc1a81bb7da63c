import re

import pytest
from PIL import Image

from comfyui_quench.cli import demo
from comfyui_quench.cli.demo_models import load_ddpm
from comfyui_quench.cli.main import main


def figures(text):
    sizes = [float(size) for size in re.findall(r"size +([\d.]+) MB, time +[\d.]+ s", text)]
    return sizes, float(re.search(r"PSNR: ([\d.]+) dB", text)[1])


def test_a_failed_download_is_said_and_an_untrained_network_runs(tmp_path, capsys, monkeypatch):
    def offline():
        raise OSError("no route to the hub")

    monkeypatch.setattr(demo, "load_ddpm", offline)
    assert main(["demo", "--output", str(tmp_path / "a b.png"), "--no-compile", "--steps", "4"]) == 0
    out, bars = capsys.readouterr()
    (before, after), psnr = figures(out)
    assert "Could not download" in out and "no route to the hub" in out and "(untrained)" in out
    assert after < 0.35 * before and psnr > 25 and bars.count("100%") >= 2
    assert Image.open(tmp_path / "a b.png").size == (560, 592)


def test_a_bad_output_path_is_refused_before_any_work(tmp_path, capsys):
    assert main(["demo", "--output", str(tmp_path / "missing" / "a.png")]) == 1
    assert "--output: cannot write" in capsys.readouterr().err


@pytest.mark.slow
def test_the_real_model_quantized_and_compiled(tmp_path, capsys):
    try:
        load_ddpm()
    except OSError as error:
        pytest.skip(f"the model could not be downloaded: {error}")
    assert main(["demo", "--output", str(tmp_path / "demo.png")]) == 0
    out = capsys.readouterr().out
    (before, after), psnr = figures(out)
    assert "google/ddpm-cifar10-32" in out and "int8, compiled" in out
    assert psnr >= 29 and after < 0.3 * before
