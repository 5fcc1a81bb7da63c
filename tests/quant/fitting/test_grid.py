"""`w4a8` and `w6a8`, against comfy-kitchen's eager back end. benchmarks/comfy_formats.py has trained weights."""

import dataclasses
import inspect

import pytest
import torch
from torch import nn

from comfyui_quench import QuenchError, gather, quantize
from comfyui_quench.kernels.encodings import value_table
from comfyui_quench.kernels.hadamard import rotate
from comfyui_quench.kernels.packing import unpack
from comfyui_quench.kernels.spec import Segment
from comfyui_quench.quant.fit import fit, refit
from comfyui_quench.quant.formats import GRID_TYPES, TYPE_CHOICES, make_spec
from comfyui_quench.quant.packed import PackedWeight
from support import error

E4M3 = torch.float8_e4m3fn


def packed(weight, dtype, effort="auto", stats=None, **options):
    return fit(weight, [make_spec(tuple(weight.shape), "linear", dtype, **options)], effort=effort, stats=stats)


def kitchen_for(dtype):
    kitchen = pytest.importorskip("comfy_kitchen.backends.eager.w4a8_int8")
    if dtype != "w4a8" and "bits" not in inspect.signature(kitchen.quantize_w4a8_int8_weight).parameters:
        pytest.skip(f"this comfy-kitchen has no {dtype}")
    return kitchen


def correlated(count, columns):
    mixing = torch.randn(24, columns, generator=torch.Generator().manual_seed(1))
    return torch.randn(count, 24) @ mixing + torch.randn(count, columns)


def statistics(weight):
    layer = nn.Linear(*weight.shape[::-1])
    with gather(layer) as calibration, torch.no_grad():
        layer(correlated(2048, weight.shape[1]))
    return calibration[""]


def test_they_come_after_every_released_choice():
    assert TYPE_CHOICES[-3:] == ("bool", "w4a8", "w6a8")


@pytest.mark.parametrize("dtype", GRID_TYPES)
@pytest.mark.parametrize(("columns", "block"), [(512, 256), (384, 64), (96, 16)])
def test_comfy_kitchen_reads_the_planes_and_its_own_fit_is_worse(dtype, columns, block):
    kitchen, weight, four = kitchen_for(dtype), torch.randn(96, columns) * 0.02, dtype == "w4a8"
    ours = packed(weight, dtype, "fast")
    ((spec, planes),) = ours.segments
    assert (spec.group, spec.hadamard) == (16, block) and (planes["scale"].view(E4M3).float() > 0).all()
    settings = {"convrot_groupsize": block, "output_dtype": torch.float32}
    parts = planes["codes"].view(torch.int8), planes["scale"].view(E4M3), planes["outer"][:, 0]
    read = kitchen.dequantize_w4a8_int8_weight(*parts, planes["levels"] if four else None, **settings)
    assert error(ours.decode(), read) < 1e-6
    *parts, _, codebook = kitchen.quantize_w4a8_int8_weight(weight, 16, block, **{} if four else {"bits": 6})
    theirs = error(kitchen.dequantize_w4a8_int8_weight(*parts, codebook, **settings), weight)
    assert error(read, weight) < 0.99 * theirs and error(packed(weight, dtype).decode(), weight) < theirs


@pytest.mark.parametrize("dtype", GRID_TYPES)
def test_no_other_positive_scale_is_better(dtype):
    weight = torch.randn(4, 1024) * torch.tensor([1.0, 0.3, 0.05, 0.01]).repeat_interleave(256)
    ours, rotated = packed(weight, dtype, "fast"), rotate(weight, 256)
    planes = ours.segments[0].planes
    levels = planes["levels"][dtype == "w6a8" :]
    values = (value_table("float8_e4m3fn", weight.device)[1:127, None] * levels).round().clamp(-127, 127)
    least = ((rotated / planes["outer"]).view(4, -1, 16, 1, 1) - values).square().amin(4).sum(2).amin(2).sum(1)
    found = ((ours.decode() - weight) / planes["outer"]).square().sum(1)
    assert (found < 1.01 * least).all()


@pytest.mark.parametrize("dtype", GRID_TYPES)
def test_best_is_closer_than_auto_and_repeats_exactly(dtype):
    weight, state = torch.randn(64, 512), torch.get_rng_state()
    auto, best, again = (packed(weight, dtype, effort).decode() for effort in ("auto", "best", "best"))
    assert error(auto, weight) > error(best, weight)
    assert torch.equal(best, again) and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("dtype", GRID_TYPES)
@pytest.mark.parametrize("calibrated", [False, True])
def test_zero_tiny_and_huge_rows_keep_their_precision(dtype, calibrated):
    weight = torch.randn(4, 256) * torch.tensor([0, 1e-20, 1, 1e30])[:, None]
    decoded = packed(weight, dtype, stats=statistics(weight) if calibrated else None).decode()
    assert not decoded[0].any() and all(error(decoded[row], weight[row]) < 0.11 for row in (1, 2, 3))
    weight[2, 5] = torch.nan
    with pytest.raises(QuenchError, match="NaN or infinite"):
        packed(weight, dtype)


@pytest.mark.parametrize("dtype", GRID_TYPES)
@pytest.mark.parametrize("options", [{}, {"svd_rank": 4}, {"group_size": 32}], ids=str)
def test_calibration_lowers_the_error_of_the_output(dtype, options):
    weight, x = torch.randn(48, 320), correlated(256, 320)
    plain, calibrated = (packed(weight, dtype, stats=stats, **options) for stats in (None, statistics(weight)))
    assert calibrated.specs == plain.specs
    assert error(x @ calibrated.decode().t(), x @ weight.t()) < 0.65 * error(x @ plain.decode().t(), x @ weight.t())


@pytest.mark.parametrize("sign", ["small columns", "singular vector", "mean"])
def test_without_calibration_errors_avoid_the_directions_that_weights_point_to(sign):
    weight, x, direction = torch.randn(256, 1024), torch.randn(256, 1024), torch.randn(1024)
    if sign == "small columns":
        weight[:, :3] /= 4
        x[:, :3] *= 30
    elif sign == "singular vector":
        weight += torch.randn(256, 1) * direction / 2
        x += torch.randn(256, 1) * direction * 2
    else:
        x += 2
    fast, auto = ((x @ (packed(weight, "w4a8", effort).decode() - weight).t()).norm() for effort in ("fast", "auto"))
    assert auto < 0.7 * fast


@pytest.mark.parametrize("shape", [(1, 16), (3, 48), (300, 16)])
@pytest.mark.parametrize("value", [0.0, 1.0])
def test_small_and_constant_weights(shape, value):
    weight = torch.full(shape, value)
    assert (packed(weight, "w4a8").decode() - weight).abs().max() <= 0.1 * value


def test_other_layers_get_a_plain_type_and_say_why():
    network = nn.ModuleList([nn.Conv2d(32, 32, 3), nn.Linear(72, 64), nn.Linear(48, 64), nn.Linear(64, 64)])
    for dtype, types in (("w4a8", ["uint4", "uint4", "w4a8", "w4a8"]), ("w6a8", ["uint6", "uint6", "uint6", "w6a8"])):
        result = quantize(network, overrides={"*": dtype}, hadamard=False)
        assert [layer.quench_specs[0].dtype for layer in result] == types and result[3].quench_specs[0].hadamard == 64
        assert "convolutions" in result[0].quench_remark and "input channels" in result[1].quench_remark
        assert result[3].quench_remark is None
    assert "multiple of 16" in quantize(network[3], "w4a8", group_size=8).quench_remark


@pytest.mark.parametrize(("dtype", "bound"), [("w4a8", 0.073), ("w6a8", 0.023)])
def test_a_layer_runs_on_the_int8_matmul(dtype, bound):
    layer, x = nn.Linear(512, 96), torch.randn(64, 512)
    result = quantize(layer, dtype, matmul="int8")
    assert result.quench_kernel.activations == "int8" and error(result(x), layer(x)) < bound


def as_in_a_file(weight, dtype):
    """`foreign` has fp32 scales, and a codebook that is not in order."""
    if dtype != "foreign":
        return packed(weight, dtype)
    ((spec, planes),) = packed(weight, "w4a8").segments
    changed = {"scale": planes["scale"].view(E4M3).float() * 0.99, "levels": planes["levels"].flip(0)}
    segment = Segment(
        dataclasses.replace(spec, scale_dtype="float32"), {**planes, **changed, "codes": ~planes["codes"]}
    )
    return PackedWeight((segment,))


@pytest.mark.parametrize("dtype", ["w3a8", "w4a8", "w5a8", "w6a8", "foreign"])
def test_merging_keeps_small_changes_and_adds_little_to_large_ones(dtype):
    weight = torch.randn(512, 1024)
    first = as_in_a_file(weight, dtype)
    base = first.decode()
    noise = (base - weight).std()
    assert error(refit(base, first, seed=1).decode(), base) < 1e-6
    for size, most in ((0.1, 0.85), (0.5, 1.7)):
        small = torch.randn_like(base) * noise * size
        change = refit(base + small, first, seed=1).decode() - base
        assert 0.96 < (change * small).sum() / small.square().sum() < 1.04
        assert (change - small).std() < most * noise
    for moved, seed in ((base + torch.randn_like(base) * noise * 30, 1), (base / 10, 1), (weight, None)):
        merged = refit(moved, first, seed)
        assert merged.specs == first.specs and error(merged.decode(), moved) < 1.05 * error(base, weight)


def test_a_patch_may_add_input_channels():
    first = packed(torch.randn(32, 256), "w4a8")
    for columns, dtype in ((320, "w4a8"), (260, "uint4")):
        merged = refit(wider := torch.randn(32, columns), first, 1)
        assert merged.specs[0].dtype == dtype and error(merged.decode(), wider) < 0.12


def test_six_bits_leave_out_the_code_that_comfy_kitchen_never_writes():
    assert unpack(packed(torch.randn(64, 512), "w6a8").segments[0].planes["codes"], 6, 512).min() == 1


def test_the_budget_chooses_them_only_with_rotation():
    network = nn.ModuleDict({name: nn.Linear(512, 64, bias=False) for name in "ab"})
    budget = (sum(tensor.nbytes for tensor in quantize(network, "w4a8").state_dict().values()) + 64) / 1e9
    for hadamard in (True, False):
        result = quantize(network, budget_gb=budget, hadamard=hadamard)
        assert all((layer.quench_specs[0].dtype == "w4a8") == hadamard for layer in result.values())
