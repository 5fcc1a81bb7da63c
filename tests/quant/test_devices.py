"""Algorithms, the budget and the safeguards with weights on another device, and the memory that fitting takes there."""

import copy

import pytest
import torch
from torch import nn

from comfyui_quench import gather, quantize
from comfyui_quench.quant.algorithms import algorithm_spec
from comfyui_quench.quant.api import size_of
from comfyui_quench.quant.fit import fit, refit
from comfyui_quench.quant.formats import make_spec
from comfyui_quench.quant.options import QuantOptions
from comfyui_quench.quant.recipe import Recipe, Weights
from comfyui_quench.quant.selection import LayerInfo
from support import error
from support.algorithms import FOUR_BITS, NAMES, stats_of, trained_like, uneven
from support.meta import Answering, Peak


@pytest.mark.parametrize("effort", ["fast", pytest.param("auto", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", [*NAMES, *FOUR_BITS])
def test_an_algorithm_follows_the_weight_to_another_device(name, effort):
    """The meta device simulates a GPU."""
    stats, weight = stats_of(uneven(16, 64)), torch.empty(8, 64, device="meta")
    with Answering():
        result = fit(weight, [algorithm_spec(name, (8, 64), "linear")[0]], effort=effort, stats=stats)
        assert all(plane.is_meta for plane in result.planes + refit(weight, result, None).planes)


def test_a_grid_follows_the_weight_to_another_device():
    """The meta device simulates a GPU."""
    weight, spec = torch.empty(8, 32, device="meta"), make_spec((8, 32), "linear", "w4a8")
    with Answering():
        for stats in (None, stats_of(uneven(16, 32))):
            result = fit(weight, [spec], effort="auto", stats=stats)
            assert all(plane.is_meta for plane in result.planes + refit(weight, result, None).planes)


def test_a_safeguards_smoothing_follows_the_weight_to_another_device():
    """The meta device simulates a GPU. The safeguards measure on the CPU, so they read the real weight."""
    network = nn.Sequential(nn.Conv1d(32, 16, 3))
    network[0].weight.data[:, 7] *= 10
    weights = Weights({"0": LayerInfo("conv", (16, 32, 3))}, lambda name: network[0].weight, lambda: (0, {}))
    recipe = Recipe(weights, QuantOptions())
    with Answering():
        planes = recipe.fit("0", network[0].weight.to("meta"), "0").segments[0].planes
    assert "smooth" in planes and all(plane.is_meta for plane in planes.values())


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"weights_dtype": "w4a8"},
        {"weights_dtype": "w6a8", "fit": "fast"},
        pytest.param({"weights_dtype": "w4a8", "fit": "best"}, marks=pytest.mark.slow),
        *(pytest.param(more, marks=pytest.mark.slow) for more in ({"fit": "best"}, {"fit": "best", "group_size": 16})),
    ],
    ids=str,
)
def test_fitting_stays_within_the_memory_that_is_freed_for_it(options):
    """The meta device simulates a GPU, and counts tensors only."""
    weight = torch.empty(4096, 4096, device="meta", dtype=torch.bfloat16)
    weights = Weights({"layer": LayerInfo("linear", (4096, 4096))}, lambda name: weight, lambda: (0, {}))
    recipe = Recipe(weights, QuantOptions.parse(**{"weights_dtype": "uint4"} | options))
    with Answering(), Peak() as peak:
        recipe.fit("layer", weight, "layer")
    assert 2 * weight.nbytes < peak.nbytes <= recipe.scratch_bytes


def calibrated():
    """A network whose inputs have outliers, its calibration, and other inputs."""
    network = nn.Sequential(nn.Linear(256, 128), nn.GELU(), nn.Linear(128, 256)).requires_grad_(False)
    network[0].weight.copy_(trained_like(128, 256))
    network[0].weight[:, 3::29] /= 20
    with gather(network) as calibration:
        network(uneven(256, 256))
    return network, calibration, uneven(64, 256)


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_a_gpu_follows_an_algorithm_as_well_as_a_cpu(name):
    weight, stats, x = trained_like(192, 384), stats_of(uneven(256, 384)), uneven(64, 384)
    spec = algorithm_spec(name, (192, 384), "linear")[0]
    for effort in ("fast", "auto"):
        here, there = (fit(weight.to(at), [spec], effort=effort, stats=stats).decode().cpu() for at in ("cpu", "cuda"))
        assert error(x @ there.t(), x @ weight.t()) == pytest.approx(error(x @ here.t(), x @ weight.t()), rel=0.1)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("options", [{}, {"budget_gb": 5e-5}], ids=str)
def test_the_budget_and_the_safeguards_choose_alike_wherever_the_weights_are(options, device):
    network, calibration, x = calibrated()
    here, there = (
        quantize(copy.deepcopy(network).to(at), calibration=calibration, hadamard=False, **options)
        for at in ("cpu", device)
    )
    for index in (0, 2):
        for field in ("quench_specs", "quench_remark", "quench_exact"):
            assert getattr(there[index], field) == getattr(here[index], field)
    assert size_of(there) <= 50_000 if options else "outliers" in there[0].quench_remark
    assert error(there(x.to(device)), network(x)) < 0.1
