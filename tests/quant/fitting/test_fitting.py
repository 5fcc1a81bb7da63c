"""Searching scales, the low-rank rounds, GPTQ and merging. Random weights show that each does its sums right.

What they gain on trained models is in benchmarks/fitting.py.
"""

import gc
import weakref

import pytest
import torch
from torch import nn

from comfyui_quench import QuenchError, gather, quantize
from comfyui_quench.quant.fit import fit, refit
from comfyui_quench.quant.fitting import gptq
from comfyui_quench.quant.fitting.cache import remembered
from comfyui_quench.quant.formats import WEIGHT_TYPES, make_spec
from comfyui_quench.quant.layers import layer_kind
from support import error
from support.meta import Answering

LAYERS = {
    "linear": (lambda: nn.Linear(256, 48), (256,)),
    "odd linear": (lambda: nn.Linear(101, 37), (101,)),
    "conv": (lambda: nn.Conv2d(64, 24, 3, padding=1), (64, 4, 4)),
    "narrow conv": (lambda: nn.Conv1d(4, 24, 5, stride=2), (4, 24)),
    "grouped conv": (lambda: nn.Conv3d(64, 24, (1, 2, 2), groups=2), (64, 2, 3, 3)),
    "transposed conv": (lambda: nn.ConvTranspose2d(64, 12, 2, stride=2), (64, 2, 2)),
}


def packed(weight, dtype, effort="fast", stats=None, kind="linear", **options):
    return fit(weight, [make_spec(tuple(weight.shape), kind, dtype, **options)], effort=effort, stats=stats)


def correlated(shape, count=600):
    """Inputs that mostly lie in a few directions: some to calibrate on, and others to judge by."""
    x = torch.randn(2 * count, 6) @ torch.randn(6, torch.Size(shape).numel())
    return (x + 0.3 * torch.randn_like(x)).view(2, count, *shape)


def stats_of(layer, x, **options):
    with gather(layer, **options) as calibration:
        layer(x)
    return calibration[""]


def output_error(layer, x, weight):
    return error(torch.func.functional_call(layer, {"weight": weight.decode()}, x), layer(x))


@pytest.mark.parametrize(("dtype", "gain"), [("uint4", 0.91), ("uint3", 0.87), ("int4", 0.85), ("int2", 0.85)])
def test_best_nears_an_exhaustive_search_and_auto_has_most_of_its_gain(dtype, gain):
    weight = torch.randn(256, 128)
    fast, auto, best = (error(packed(weight, dtype, effort).decode(), weight) for effort in ("fast", "auto", "best"))
    assert best < gain * fast and fast - auto > 0.75 * (fast - best)
    groups, levels = weight.view(-1, make_spec((256, 128), "linear", dtype).group), 2 ** int(dtype[-1])
    low, high, least = groups.amin(1, True), groups.amax(1, True), torch.tensor(torch.inf)
    if dtype.startswith("u"):
        cuts = torch.linspace(-0.04, 0.2, 32)
        tries = [((high - low) * (1 - a - b) / (levels - 1), low + (high - low) * a) for a in cuts for b in cuts]
    else:
        steps = [torch.maximum(high, -low) * share / (levels / 2) for share in torch.linspace(-1.4, 1.4, 400)]
        tries = [(step, -step * levels / 2) for step in steps]
    for step, first in tries:
        decoded = ((groups - first) / step).round().clamp(0, levels - 1) * step + first
        least = torch.minimum(least, (decoded - groups).square().sum(1))
    assert best < 1.02 * least.sum().sqrt() / weight.norm()


@pytest.mark.parametrize("dtype", ["int8", "uint7", "int6", "float8_e4m3fn"])
def test_auto_rounds_wide_codes_plainly(dtype):
    weight = torch.randn(16, 256)
    assert torch.equal(packed(weight, dtype, "auto").decode(), packed(weight, dtype).decode())


@pytest.mark.parametrize("dtype", WEIGHT_TYPES)
def test_every_type_takes_every_effort_and_hard_rows(dtype):
    layer, (seen, unseen) = nn.Linear(128, 32, bias=False), correlated((128,))
    weight, stats = layer.weight.detach(), stats_of(layer, seen)
    plain = packed(weight, dtype)
    hard = torch.cat([torch.zeros(1, 128), torch.full((1, 128), -0.5), weight[:1] * 1e30, weight[:1] * 1e-30])
    for effort, given in (("auto", None), ("best", None), ("fast", stats), ("best", stats)):
        result = packed(weight, dtype, effort, given)
        assert result.specs == plain.specs
        if given:
            assert output_error(layer, unseen, result) < 0.7 * output_error(layer, unseen, plain)
        else:
            assert error(result.decode(), weight) < 1.01 * error(plain.decode(), weight)
        decoded = packed(hard, dtype, effort, given).decode()
        assert decoded.isfinite().all() and not decoded[0].any() and error(decoded[1], hard[1]) < 0.005
        assert all(error(decoded[row], hard[row]) < 2 * error(plain.decode()[0], weight[0]) for row in (2, 3))


@pytest.mark.parametrize("dtype", ["uint4", "int4", "int6"])
def test_weights_that_were_rounded_before_stay_exact(dtype):
    weight = packed(torch.randn(32, 256), dtype).decode()
    assert error(packed(weight, dtype, "best").decode(), weight) < 1e-5


@pytest.mark.parametrize("effort", ["auto", "best"])
@pytest.mark.parametrize("dtype", ["int6", "uint4", "int4", "uint3"])
def test_outlier_channels_are_not_clipped(dtype, effort):
    """Large weights meet large inputs in the same channels. Plain rounding holds them exactly."""
    weight, x = torch.randn(128, 1024), torch.randn(256, 1024)
    weight[:, 7::256] = 7 * torch.randn(128, 4).sign()
    x[:, 7::256] *= 20
    plain, fitted = (error(x @ packed(weight, dtype, e).decode().t(), x @ weight.t()) for e in ("fast", effort))
    assert fitted < 1.1 * plain


@pytest.mark.parametrize("dtype", ["int6", "uint4", "int3"])
def test_a_lone_large_weight_stays_exact_and_no_other_moves_by_more_than_a_step(dtype):
    weight = torch.randn(256, 2048)
    weight[3, 5] = 9
    step = packed(weight, dtype, group_size=-1).segments[0].planes["scale"]
    miss = (packed(weight, dtype, "best", group_size=-1).decode() - weight).abs()
    assert miss[3, 5] < 1e-5 and (miss < 1.01 * step).all()


@pytest.mark.parametrize("dtype", ["uint4", "int2", "int8"])
def test_alternating_beats_one_svd_and_repeats_exactly(dtype):
    weight, state = torch.randn(256, 256), torch.get_rng_state()
    first, second = (packed(weight, dtype, "best", svd_rank=16) for _ in range(2))
    assert all(map(torch.equal, first.planes, second.planes)) and torch.equal(state, torch.get_rng_state())
    assert error(first.decode(), weight) < 0.9 * error(packed(weight, dtype, "auto", svd_rank=16).decode(), weight)
    assert not packed(weight * 0, dtype, "best", svd_rank=16).decode().any()


@pytest.mark.parametrize("options", [{}, {"hadamard": True}, {"svd_rank": 2}, {"group_size": -1}], ids=str)
@pytest.mark.parametrize("kind", LAYERS)
def test_every_kind_of_layer_gains(kind, options):
    make, shape = LAYERS[kind]
    layer, (seen, unseen), options = make(), correlated(shape, 300), options | {"kind": layer_kind(make())}
    weight = nn.init.normal_(layer.weight).detach()
    plain, best = packed(weight, "uint4", **options), packed(weight, "uint4", "best", **options)
    assert error(best.decode(), weight) < 0.96 * error(plain.decode(), weight)
    calibrated = packed(weight, "uint4", "auto", stats_of(layer, seen), **options)
    taps_mix = kind in ("conv", "narrow conv", "grouped conv")  # each position has its own few directions
    assert output_error(layer, unseen, calibrated) < (0.93 if taps_mix else 0.8) * output_error(layer, unseen, plain)


@pytest.mark.parametrize("hadamard", [False, True])
def test_a_convolution_gains_from_neighbouring_pixels_also_when_cut_into_spans(monkeypatch, hadamard):
    monkeypatch.setattr(gptq, "_SPAN", 300)
    layer = nn.Conv2d(96, 16, 3, bias=False)
    seen, unseen = (torch.randn(300, 96, 1, 1) + 0.1 * torch.randn(300, 96, 4, 4) for _ in range(2))
    options = {"kind": "conv", "hadamard": hadamard}
    plain, calibrated = (packed(layer.weight, "uint4", "fast", s, **options) for s in (None, stats_of(layer, seen)))
    assert output_error(layer, unseen, calibrated) < 0.7 * output_error(layer, unseen, plain)


def test_gptq_is_the_published_update():
    """Frantar et al. 2022, equations 2 and 3, in fp64: round a column, correct the rest, drop it from the inverse."""
    layer, (x, _) = nn.Linear(300, 20), correlated((300,), 250)
    weight = layer.weight.detach().double()
    moments = x.double().t() @ x.double()
    inverse = (moments + gptq._DAMPING * moments.diagonal().median() * torch.eye(300)).inverse()
    step = weight.abs().amax(1) / 7
    for column in moments.diagonal().argsort(descending=True):
        miss = weight[:, column] - (weight[:, column] / step).round().clamp(-8, 7) * step
        weight -= torch.outer(miss / inverse[column, column], inverse[column])
        inverse = inverse - torch.outer(inverse[column], inverse[column]) / inverse[column, column]
    ours = packed(layer.weight, "int4", "fast", stats_of(layer, x), group_size=-1).decode()
    assert ((ours - weight).abs().amax(1) < 1e-5).sum() >= 19  # one tie changes the rest of its row


def test_little_memory_keeps_most_of_the_gain():
    layer, (seen, unseen) = nn.Linear(1024, 64, bias=False), correlated((1024,))
    small = stats_of(layer, seen, memory_gb=0.0003)
    assert small.gram.shape[1] <= 32
    plain, cheap, full = (
        output_error(layer, unseen, packed(layer.weight, "uint4", "auto", s))
        for s in (None, small, stats_of(layer, seen))
    )
    assert cheap < 1.2 * full and full < 0.4 * plain


@pytest.mark.parametrize("seen", [torch.zeros(4, 128), torch.ones(1, 128), torch.eye(128)[:3] * 1e15], ids=range(3))
def test_poor_statistics_do_little_harm(seen):
    layer = nn.Linear(128, 64)
    plain, fitted = (packed(layer.weight, "uint4", "auto", s).decode() for s in (None, stats_of(layer, seen)))
    assert error(fitted, layer.weight) < 1.5 * error(plain, layer.weight)


def test_wrong_statistics_and_efforts_are_refused():
    with pytest.raises(QuenchError, match=r"another model.*64 inputs, and 32"):
        packed(torch.randn(8, 64), "uint4", stats=stats_of(nn.Linear(32, 8), torch.randn(4, 32)))
    with pytest.raises(QuenchError, match="auto, fast, best"):
        packed(torch.randn(8, 64), "uint4", "hard")


@pytest.mark.parametrize("matmul", ["off", "int8"])
@pytest.mark.parametrize("group_size", [32, -1])
@pytest.mark.parametrize("dtype", ["int7", "int4", "int2"])
def test_the_kernels_take_negative_scales_and_the_lowest_code(dtype, group_size, matmul):
    layer, x = nn.Linear(256, 64, bias=False), torch.randn(40, 256)
    fitted = quantize(layer, dtype, fit="best", matmul=matmul, group_size=group_size, hadamard=False)
    weight = packed(layer.weight, dtype, "best", group_size=group_size)
    assert (weight.segments[0].planes["scale"] < 0).any()
    for rows in (x, x[:1]):
        assert error(fitted(rows), rows @ weight.decode().t()) < (0.02 if matmul == "int8" else 1e-5)


@pytest.mark.parametrize("options", [{}, {"svd_rank": 4, "hadamard": True}], ids=str)
@pytest.mark.parametrize("dtype", ["uint4", "int4", "uint2", "int8", "float8_e4m3fn"])
def test_merging_keeps_the_fit_where_weights_did_not_move(dtype, options):
    layer, (seen, _) = nn.Linear(512, 256), correlated((512,))
    first = packed(layer.weight, dtype, "best", stats_of(layer, seen), **options)
    base = first.decode()
    change = torch.randn_like(base) * (base - layer.weight).std() / 4
    change[:128] = 0
    merged = refit(base + change, first, seed=1)
    for name in first.segments[0].planes.keys() - {"down"}:
        assert torch.equal(merged.segments[0].planes[name][:128], first.segments[0].planes[name][:128])
    assert 0.95 < ((merged.decode() - base) * change).sum() / change.square().sum() < 1.05


@pytest.mark.parametrize("dtype", ["uint4", "int4"])
def test_a_patched_float_weight_is_rounded_once_on_the_fitted_levels(dtype):
    weight = torch.randn(128, 512)
    first = packed(weight, dtype, "best")
    near, far = weight + 0.02 * torch.randn_like(weight), 3 * torch.randn_like(weight)
    assert error(refit(near, first, None).decode(), near) < 0.95 * error(packed(near, dtype).decode(), near)
    assert error(refit(far, first, None).decode(), far) < 1.001 * error(packed(far, dtype).decode(), far)


def test_a_fit_is_remembered_until_its_weight_settings_or_owner_go():
    owner, weight, x = nn.Identity(), torch.randn(8, 16).bfloat16(), torch.randn(4, 16)
    stats, other = (stats_of(nn.Linear(16, 8), x) for _ in range(2))
    swapped = weight.clone()
    swapped[0, :2] = weight[0, :2].flip(0)

    def ask(weight=weight, settings="uint4", stats=stats):
        return remembered(owner, "layer", [weight], settings, lambda: torch.zeros(1), stats)

    for changed in ({"weight": swapped}, {"settings": "int4"}, {"stats": other}, {"stats": None}):
        first = ask()
        assert ask(weight.clone()) is first and ask(**changed) is not first
    kept, owner = weakref.ref(ask()), None
    gc.collect()
    assert kept() is None


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"svd_rank": 4, "hadamard": True}], ids=str)
@pytest.mark.parametrize("kind", LAYERS)
def test_a_gpu_fits_as_well_as_a_cpu(kind, options):
    make, shape = LAYERS[kind]
    layer, (seen, unseen), errors = make(), correlated(shape), []
    for device in ("cpu", "cuda"):
        layer = layer.to(device)
        for stats in (None, stats_of(layer, seen.to(device))):
            result = packed(layer.weight, "uint4", "best", stats, layer_kind(layer), **options)
            errors.append(output_error(layer, unseen.to(device), result))
    assert errors[2:] == pytest.approx(errors[:2], rel=0.15)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"svd_rank": 2, "hadamard": True, "group_size": -1}], ids=str)
def test_everything_follows_the_weight_to_another_device(options):
    """The meta device simulates a GPU: it refuses to compute with a tensor that was left on the CPU."""
    layer = nn.Conv1d(32, 8, 2)
    stats, weight = stats_of(layer, torch.randn(2, 32, 9), memory_gb=0.00002), layer.weight.to("meta")
    with Answering():
        for given in (None, stats):
            result = packed(weight, "uint4", "best" if options else "auto", given, "conv", **options)
            assert all(plane.is_meta for plane in result.planes + refit(weight, result, None).planes)
