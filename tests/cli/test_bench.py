import functools
import json
import math

import pytest
import torch
from torch import nn

from comfyui_quench.cli import host
from comfyui_quench.cli.bench import device as bench_device
from comfyui_quench.cli.bench import step as bench_step
from comfyui_quench.cli.bench import work as bench_work
from comfyui_quench.cli.bench.timing import Contender, Timing, TimingLimits, race, race_table, summarize
from comfyui_quench.cli.bench.work import Blocks, block_work, lineup
from comfyui_quench.cli.main import main
from comfyui_quench.kernels.reference import Backend
from support.host import require_host

CPU = torch.device("cpu")


def bench(path, *more):
    return main(["bench", "--quick", "--rounds", "1", "--device", "cpu", "--json", str(path), *more])


def test_a_quick_run_checks_times_and_reports(tmp_path, capsys):
    path = tmp_path / "bench.json"
    earlier = {"format_version": 1, "quick": True, "hardware": {}, "checks": [], "ceilings": {}, "benchmarks": []}
    path.write_text(json.dumps(earlier))
    assert bench(path, "--no-step") == 0
    report, printed = json.loads(path.read_text()), capsys.readouterr().out
    assert report["format_version"] == 2 and report["quick"] and report["hardware"]["processor"] in printed
    assert len(report["checks"]) == 20 and all(found["passed"] for found in report["checks"])
    assert {"bf16", "fp32"} <= set(report["ceilings"])
    assert [found["kind"] for found in report["benchmarks"]] == ["linear", "one_row", "conv", "block"]
    for found in report["benchmarks"]:
        base, _, int8, uint4 = found["results"]
        assert found["title"] in printed and [base["name"], int8["name"]] == ["bf16", "Quench int8"]
        assert int8["speedup"] == pytest.approx(base["ms"] / int8["ms"])
        assert 0.5 < int8["bytes_ratio"] < 0.6 and 0.25 < uint4["bytes_ratio"] < 0.4
        assert base["error"] < int8["error"] < 0.02 < uint4["error"] < 0.15
        assert any(kernel.startswith("int8") for kernel in int8["kernels"]) == (found["kind"] != "one_row")
    (found,) = report["attention"]
    assert found["title"] in printed and set(found["refused"]) == {"sage", "flash", "kitchen"}
    assert [row["name"] for row in found["results"]] == ["sdpa, bf16", "fp32", "quench"]
    assert found["results"][2]["kernels"][0].startswith("int16_cpu") and found["results"][2]["error"] < 0.005
    assert list(tmp_path.iterdir()) == [path] and report["step"] == {"skipped": "--no-step was given"}


@pytest.mark.slow
def test_a_whole_step_runs_in_the_real_host(tmp_path, capsys):
    path = tmp_path / "bench.json"
    assert bench(path, "--comfyui", str(require_host()), "--rounds", "2", "--w4a4") == 0
    step, printed = json.loads(path.read_text())["step"], capsys.readouterr().out
    stock, theirs, ours, narrow = step["results"]
    assert [row["name"] for row in step["results"][:3]] == ["stock float", "ComfyUI int8", "Quench Optimize"]
    assert "W4A4" in narrow["name"] and narrow["weight_bytes"] < ours["weight_bytes"] and narrow["error"] < 0.15
    assert step["title"] in printed and "against ComfyUI int8" in printed and "Goal balanced" in printed
    assert ours["speedup_over_host_int8"] == pytest.approx(theirs["ms"] / ours["ms"]) and ours["kernels"]
    assert stock["error"] == 0 and all(row["rounds"] == 2 for row in step["results"])
    assert all(
        1e-3 < row["error"] < 0.03 and row["weight_bytes"] < 0.7 * stock["weight_bytes"] for row in (theirs, ours)
    )


def test_a_step_that_cannot_be_measured_says_why(tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("COMFYUI_PATH", raising=False)
    monkeypatch.setattr(host, "_ROOT", tmp_path / "custom_nodes" / "quench")
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    step = bench_step.measure(host.find_host(None), CPU, 1, True)
    assert "no ComfyUI was found. Name its folder" in bench_step.text(step) and not bench_step.failures(step)
    step = bench_step.measure(tmp_path, CPU, 1, True)
    assert "cannot start ComfyUI (No module named 'comfy')" in bench_step.text(step) and not bench_step.failures(step)
    monkeypatch.setattr(host, "_SCRIPT", tmp_path / "absent.py")
    assert bench_step.failures(bench_step.measure(tmp_path, CPU, 1, True)) == ["the whole step"]
    assert bench(tmp_path / "bench.json", "--comfyui", str(tmp_path)) == 1 and "--comfyui" in capsys.readouterr().err


@pytest.mark.parametrize("factor", [1.05, math.nan])
def test_wrong_kernels_are_named_and_not_timed(factor, tmp_path, monkeypatch, capsys):
    class Wrong(Backend):
        def matmul(self, *arguments):
            ran = super().matmul(*arguments)
            return ran._replace(out=ran.out * factor)

    monkeypatch.setattr(bench_device, "backend_for", Wrong)
    assert bench(tmp_path / "bench.json") == 1
    message = capsys.readouterr().err
    assert "uint4 int8 matmul" in message and "float matmul" not in message
    text = (tmp_path / "bench.json").read_text()
    assert json.loads(text)["benchmarks"] == [] and "NaN" not in text


def test_bad_arguments_name_the_option_and_lose_nothing(tmp_path, capsys):
    precious = tmp_path / "workflow.json"
    precious.write_text('{"nodes": []}')
    for path in (precious, tmp_path, tmp_path / "absent" / "bench.json"):
        assert bench(path) == 1 and "--json" in capsys.readouterr().err
    for device in ("toaster", "cuda:99", "meta"):
        assert bench(tmp_path / "bench.json", "--device", device) == 1 and "--device" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        bench(tmp_path / "bench.json", "--rounds", "0")
    assert list(tmp_path.iterdir()) == [precious] and precious.read_text() == '{"nodes": []}'


def test_a_race_interleaves_and_survives_slow_and_broken_contenders():
    order, x = [], torch.ones(3)

    def noting(name):
        module = nn.Identity()
        module.register_forward_hook(lambda *_: None if order[-1:] == [name] else order.append(name))
        return Contender(name, lambda: module, x.dtype)

    broken, slow = Contender("broken", lambda: 1 / 0, x.dtype), noting("slow")._replace(estimate=1e4)
    entries = race([noting("a"), broken, slow, noting("b")], [x], 2 * x, TimingLimits(3, 1000))
    assert order == ["a", "b"] * 4  # warming up, and three rounds
    assert [len(entry.samples) for entry in entries] == [3, 0, 0, 3] and entries[0].error == pytest.approx(0.5)
    assert entries[1].failed and "ZeroDivisionError" in entries[1].note and "too slow" in entries[2].note
    assert "out of time" in race([noting("late")], [x], x, TimingLimits(3, 1000, deadline=-math.inf))[0].note


def test_ratios_come_from_medians():
    entries = [Timing("bf16", [4, 6, 90], 100), Timing("ours", [2, 3, 1], 51, 0.01), Timing("nan", [1], error=math.nan)]
    rows = summarize(entries, layers=2)
    assert (rows[1]["ms"], rows[1]["speedup"], rows[1]["bytes_ratio"]) == (1000, 3, 0.51)
    assert [row["failed"] for row in rows] == [False, False, True]
    assert "| ours | 1000 | 3.00x" in race_table(rows)


def test_the_blocks_have_the_size_of_those_in_flux():
    with torch.device("meta"):
        assert round(sum(p.numel() for p in Blocks(3072).parameters()) / 1e6) == 340 + 141


@pytest.mark.slow
def test_the_compiled_entry_runs_the_kernels(monkeypatch):
    monkeypatch.setattr(bench_work, "compile_blocks", functools.partial(bench_work.compile_blocks, backend="aot_eager"))
    work = block_work(128, 64, 40, CPU, torch.bfloat16)
    eager, compiled = (one for one in lineup(work, [("int8", "int8")], {}, compiled=True) if "Quench" in one.name)
    entries = race([eager, compiled], work.inputs, work.expected(), TimingLimits(1, 1000))
    assert [entry.note for entry in entries] == ["", ""]
    assert entries[1].kernels == entries[0].kernels != [] and entries[1].error < 0.02
