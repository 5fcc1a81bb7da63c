"""`budget_gb`. The weights are made up, so these prove the rules; benchmarks/settings.py has trained ones."""

import itertools
import random
import re

import pytest
import torch
from torch import nn

from comfyui_quench import QuenchError, gather, quantize
from comfyui_quench.quant.budget import TYPES, Way, budget_bytes, spend
from comfyui_quench.quant.formats import GRID_TYPES, make_spec
from support import error


def size(module):
    return sum(tensor.nbytes for tensor in module.state_dict().values())


def types(module):
    return {
        name: layer.quench_specs[0].dtype for name, layer in module.named_modules() if hasattr(layer, "quench_specs")
    }


def bits(dtype):
    return int(dtype[-1])


class Branches(nn.ModuleDict):
    def forward(self, x):
        return torch.cat([layer(x) for layer in self.values()], -1)


@pytest.fixture
def network():
    """Layer `spiky` has heavy tails, which cost narrow codes far more."""
    torch.manual_seed(0)
    made = Branches({name: nn.Linear(256, 64) for name in ("a", "b", "c", "d", "spiky")}).requires_grad_(False)
    made.spiky.weight.normal_().pow_(3).mul_(0.01)
    return made


@pytest.mark.filterwarnings("ignore:budget_gb")
@pytest.mark.parametrize("hadamard", [False, True])
def test_it_fits_and_beats_every_single_type_that_fits(network, hadamard):
    """Rotated, the layers are alike, so a single type that fills the budget may be the best plan."""
    x, options = torch.randn(64, 256), {"matmul": "off", "fit": "fast", "hadamard": hadamard}
    singles = [quantize(network, dtype, **options) for dtype in (*TYPES, *(GRID_TYPES if hadamard else ()))]
    for budget in (37_000, 41_000, 52_000, 64_000, 80_000, 150_000):
        result = quantize(network, budget_gb=budget / 1e9, **options)
        best = min(error(one(x), network(x)) for one in singles if size(one) <= budget)
        found = error(result(x), network(x))
        assert size(result) <= budget and (found <= best if hadamard else found < best)


def test_the_sensitive_layer_gets_the_spare_bytes(network):
    room = size(quantize(network, "uint4", fit="fast")) + 2200
    chosen = types(quantize(network, budget_gb=room / 1e9, fit="fast", hadamard=False))
    assert bits(chosen.pop("spiky")) > max(map(bits, chosen.values()))


@pytest.mark.parametrize("busy", "abcd")
def test_calibration_favours_the_layer_that_sees_more_tokens(network, busy):
    del network["spiky"]
    with gather(network) as calibration:
        network(torch.randn(32, 256))
        network[busy](torch.randn(1024, 256))
    room = size(quantize(network, "uint4", fit="fast")) + 2200
    chosen = types(quantize(network, budget_gb=room / 1e9, fit="fast", hadamard=False, calibration=calibration))
    assert bits(chosen[busy]) == 5 and sum(map(bits, chosen.values())) <= 18


def test_skip_and_overrides_come_first_and_are_counted(network):
    with pytest.warns(UserWarning, match="algorithm FP8 is not used"):
        result = quantize(network, "uint1", budget_gb=110e-6, skip="a", overrides="a: int2, b: uint7", algorithm="FP8")
    assert "a" not in types(result) and types(result)["b"] == "uint7" and 107_000 < size(result) <= 110_000
    chosen = types(quantize(network, "uint1", overrides="b: uint7", algorithm="FP8"))
    assert (chosen["a"], chosen["b"]) == ("float8_e4m3fn", "uint7")


@pytest.mark.parametrize("options", [{}, {"svd_rank": 4, "hadamard": True}, {"group_size": 16, "skip": "a"}])
def test_the_smallest_budget_is_named_and_works(network, options):
    with pytest.raises(QuenchError, match="smallest possible budget") as refusal:
        quantize(network, budget_gb=1e-6, **options)
    least = float(re.search(r"budget is ([\d.]+) GB", str(refusal.value))[1])
    with pytest.warns(UserWarning, match="under 3 bits"):
        assert size(quantize(network, budget_gb=least, **options)) <= least * 1e9
    with pytest.raises(QuenchError, match="smallest possible budget"):
        quantize(network, budget_gb=least * 0.99, **options)


def test_any_named_figure_can_be_typed_back():
    rng = random.Random(0)
    for smallest in (*(int(10 ** rng.uniform(3, 12)) for _ in range(2000)), *range(10**7, 10**11, 10**7)):
        with pytest.raises(QuenchError) as refusal:
            budget_bytes(1e-9, smallest, 0)
        named = float(str(refusal.value).split("budget is ")[1].split()[0])
        assert smallest <= budget_bytes(named, smallest, 0) <= smallest * 1.01


def test_spending_is_near_the_optimum_of_a_full_search():
    rng, specs = random.Random(0), [make_spec((8, 8), "linear", f"uint{width}") for width in range(2, 7)]
    for _ in range(30):
        ways = {}
        for name in "abcde":
            weights, gain = rng.randint(8, 12), 10 ** rng.uniform(0, 2)
            ways[name] = [Way(weights * bits(spec.dtype), gain * 4.0 ** -bits(spec.dtype), spec) for spec in specs]
        room = rng.randint(130, 260)
        plans = [plan for plan in itertools.product(*ways.values()) if sum(way.nbytes for way in plan) <= room]
        chosen = spend(ways, room)
        cost = sum(ways[name][specs.index(way.spec)].cost for name, way in chosen.items())
        singles = [plan for plan in plans if len({way.spec for way in plan}) == 1]
        least, single = (min(sum(way.cost for way in plan) for plan in some) for some in (plans, singles))
        assert sum(way.nbytes for way in chosen.values()) <= room and cost <= min(single, 1.3 * least)


def test_every_kind_of_layer_and_a_dead_one():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(32, 64, 3), nn.Conv2d(64, 64, 3, groups=2), nn.ConvTranspose2d(64, 48, 2, 2))
    network.append(nn.Conv2d(48, 32, 1)).requires_grad_(False)[3].weight.zero_()
    x = torch.randn(2, 32, 8, 8)
    with gather(network) as calibration:
        network(x)
    result = quantize(network, budget_gb=45e-6, calibration=calibration, skip="3")
    assert size(result) <= 45_000 and len(types(result)) == 3 and error(result[:3](x), network[:3](x)) < 0.1
    with pytest.warns(UserWarning, match="under 3 bits"):
        assert torch.equal(quantize(network, budget_gb=45e-6)(x), network(x))


@pytest.mark.parametrize(
    "options",
    [{"budget_gb": value} for value in (-1, float("nan"), float("inf"), "8", True)]
    + [{"fit": "slow"}, {"algorithm": "AWQ"}, {"calibration": 3}, {"algorithm": "W4A16_AWQ"}],
)
def test_bad_values_name_their_input(network, options):
    with pytest.raises(QuenchError, match=next(iter(options))):
        quantize(network, **options)
