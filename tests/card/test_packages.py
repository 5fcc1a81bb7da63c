"""Saved packages of a full-size model, built in one process on the null card and run in the next."""

import pytest

from support.null_card import Card, models

# isort: split
import folder_paths

from comfyui_quench.nodes import QuenchCompile

pytestmark = pytest.mark.slow


def from_packages(folder, family, rank=None):
    folder_paths.user_directory = str(folder)
    model = QuenchCompile.execute(models.optimized(models.load(family)), save_packages=True, strict_packages=True)
    return models.observe(models.with_lora(model.result[0], rank) if rank else model.result[0])


def test_a_restart_compiles_nothing(tmp_path):
    card = Card(env={"QUENCH_CACHE_DIR": tmp_path / "cache"})
    first, second = card.run(from_packages, tmp_path, "wan"), card.run(from_packages, tmp_path, "wan", rank=16)
    assert first.report["packages_built"] == second.report["packages_loaded"] > 0
    assert second.report["packages_built"] == second.report["graphs_compiled"] == 0
    for run in first, second:
        assert run.report["blocks_compiled"] == 40 and run.report["blocks_eager"] == []
        assert run.steady.count("matmul_kernel") >= 200 and run.steady.waits == 1  # in Wan's own forward
        assert run.steady.count("^triton_") == first.steady.count("^triton_") > 40
