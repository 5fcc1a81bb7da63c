"""The tuner's rules, with plain functions as kernels and a scripted clock."""

import logging

import pytest
import torch

from comfyui_quench.kernels.gpu import probe, tuning
from comfyui_quench.kernels.gpu.tuning import KernelTrial, Tuner


class Kernel:
    def __init__(self, seconds=(1, 1), factor=2, error=None):
        self.seconds, self.factor, self.error, self.calls = seconds, factor, error, 0

    def __call__(self, value):
        self.calls += 1
        if self.error:
            raise self.error
        return value * self.factor


@pytest.fixture(autouse=True)
def stored(monkeypatch, tmp_path):
    def times(device, calls):
        return [call.func.seconds[tuning.bucket(*call.args)] for call in calls]

    monkeypatch.setenv("QUENCH_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "best_times", times)
    probe.warn_once.cache_clear()
    return lambda: list(tmp_path.rglob("*.json"))


def trial():
    return KernelTrial((5,), lambda result: result == 10, lambda rows: (rows,))


def new_process(machine="card"):
    return Tuner(torch.device("cpu"), machine)


def run(tuner, kernels, rows=100, trial=trial):
    return tuner.run(("op",), kernels, trial, (rows,), rows)


def test_the_fastest_right_kernel_wins_in_each_bucket():
    kernels = {
        "wrong": Kernel((0, 0), factor=3),
        "unbuildable": Kernel((0, 0), error=RuntimeError("out of resource: shared memory")),
        "large": Kernel((3, 1)),
        "small": Kernel((1, 3)),
    }
    tuner = new_process()
    assert run(tuner, kernels, 77) == ("small", 154)
    assert run(tuner, kernels, 30000) == ("large", 60000)
    assert kernels["wrong"].calls == kernels["unbuildable"].calls == 1


def test_no_later_row_count_or_process_tunes_again():
    run(new_process(), {"a": Kernel((2, 2)), "b": Kernel()})
    kernels, tuner = {"a": Kernel((0, 0)), "b": Kernel()}, new_process()
    assert {run(tuner, kernels, rows)[0] for rows in (32, 77, 1025, 99999)} == {"b"}
    assert (kernels["a"].calls, kernels["b"].calls) == (0, 4)
    assert run(new_process("another card"), kernels)[0] == "a"


@pytest.mark.parametrize("damage", ['"gone"', "7", "[]"])
def test_a_damaged_entry_is_decided_again(stored, damage):
    kernels = {"a": Kernel()}
    run(new_process(), kernels)
    (path,) = stored()
    path.write_text(path.read_text().replace('["a"]', f"[{damage}]", 1))
    assert run(new_process(), kernels) == ("a", 200)


def test_when_nothing_works_it_says_why_once_and_stores_nothing(stored, caplog):
    kernels, tuner = {"a": Kernel(factor=3)}, new_process()
    with caplog.at_level(logging.WARNING):
        assert run(tuner, kernels) is None and run(tuner, kernels) is None
    assert len(caplog.records) == 1 and "differs from the reference" in caplog.text
    assert kernels["a"].calls == 1 and not stored()


def test_a_kernel_that_cannot_be_checked_does_not_run(stored):
    kernels, tuner = {"a": Kernel()}, new_process()
    assert run(tuner, kernels, trial=lambda: 1 / 0) is None
    assert "could not be checked" in tuner.failure(("op",)) and not kernels["a"].calls and not stored()


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("full"),
        RuntimeError("Triton Error [CUDA]: out of memory"),
        RuntimeError("CUBLAS_STATUS_ALLOC_FAILED"),
    ],
)
def test_running_out_of_memory_is_no_verdict(stored, error):
    kernels = {"a": Kernel((2, 2)), "b": Kernel(error=error)}
    assert run(new_process(), kernels) == ("a", 200) and not stored()
    kernels["b"].error, tuner = None, new_process()
    assert run(tuner, kernels)[0] == "b"
    kernels["b"].error = error
    with pytest.raises(type(error)):  # the host may free memory and try again
        run(tuner, kernels)


def test_graph_capture_tunes_nothing_but_uses_what_is_stored(stored, monkeypatch):
    kernels, tuner = {"a": Kernel((2, 2)), "b": Kernel()}, new_process()
    monkeypatch.setattr(tuning, "capturing", lambda device: True)
    assert run(tuner, kernels)[0] == "a" and kernels["a"].calls == 1 and not kernels["b"].calls and not stored()
    monkeypatch.setattr(tuning, "capturing", lambda device: False)
    assert run(tuner, kernels)[0] == "b"
    monkeypatch.setattr(tuning, "capturing", lambda device: True)
    assert run(new_process(), kernels)[0] == "b"


def test_a_winner_that_fails_later_hands_over_and_is_dropped_only_if_it_keeps_failing():
    kernels, tuner = {"a": Kernel((2, 2)), "b": Kernel()}, new_process()
    run(tuner, kernels)
    for _ in range(4):
        kernels["b"].error = RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED")
        assert run(tuner, kernels) == ("a", 200)
        kernels["b"].error = None
        assert run(tuner, kernels)[0] == "b"
    kernels["b"].error, kernels["b"].calls = RuntimeError("no compiler"), 0
    assert {run(tuner, kernels)[0] for _ in range(9)} == {"a"} and kernels["b"].calls == 3
