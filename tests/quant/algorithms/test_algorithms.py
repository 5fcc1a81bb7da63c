"""What every algorithm's weight must do beyond its rounding: run, slice, join, take a LoRA, and refuse."""

import dataclasses
import itertools

import pytest
import torch
from torch import nn

from comfyui_quench import QuenchError, compile_blocks, quantize
from comfyui_quench.kernels import ops
from comfyui_quench.kernels.branch import pack_branch
from comfyui_quench.kernels.spec import dump_specs
from comfyui_quench.kernels.trace import recording
from comfyui_quench.quant.algorithms import ALGORITHMS, algorithm_name, algorithm_spec, needs_calibration
from comfyui_quench.quant.calibration import gather
from comfyui_quench.quant.embedding import look_up
from comfyui_quench.quant.fit import fit, refit
from comfyui_quench.quant.formats import make_spec
from comfyui_quench.quant.packed import PackedWeight
from support import error
from support.algorithms import FOUR_BITS, NAMES, OWN_ACTIVATIONS, linear, packed_as, stats_of, trained_like, uneven
from support.graphs import BACKEND
from support.networks import Network

every = pytest.mark.parametrize("name", [*NAMES, *FOUR_BITS])
OWN = OWN_ACTIVATIONS | FOUR_BITS
ACTIVATION_ERROR = {"float": 1e-5, "int8": 0.02, "fp8": 0.05, "fp8_block": 0.04, "nvfp4": 0.12, "int4": 0.15}


def test_names():
    assert ALGORITHMS[:8] == (
        "none",
        "FP8",
        "FP8_BLOCK_SCALES",
        "NVFP4",
        "W4A16_AWQ",
        "W4A8_AWQ",
        "W8A8_SQ_PER_CHANNEL",
        "W4A4_SVD",
    )
    assert [algorithm_name(f" {name.swapcase()} ") for name in ALGORITHMS] == list(ALGORITHMS)
    assert [needs_calibration(name) for name in ALGORITHMS] == [False] * 4 + [True] * 4
    with pytest.raises(QuenchError, match="Did you mean NVFP4"):
        algorithm_name("nvfp")


@pytest.mark.parametrize("name", [name for name in ALGORITHMS if needs_calibration(name)])
def test_missing_or_foreign_calibration_is_named(name):
    weight, specs = trained_like(8, 64), [algorithm_spec(name, (8, 64), "linear")[0]]
    with pytest.raises(QuenchError, match=f"{name} needs calibration"):
        fit(weight, specs)
    with pytest.raises(QuenchError, match="Layer q is for another model"):
        fit(weight, specs, "Layer q", stats=stats_of(uneven(8, 32)))


@every
@pytest.mark.parametrize("options", [{}, {"svd_rank": 4, "hadamard": True}])
def test_the_kernels_compute_the_decoded_weight_with_its_side_branch(name, options):
    weight, x, bias = trained_like(136, 256), uneven(40, 256), torch.randn(136)
    packed, up, down = packed_as(name, weight, x, **options), torch.randn(136, 3), torch.randn(3, 256) / 32
    branch, expected = pack_branch([(up, down)], x.dtype, x.device), x @ (packed.decode() + up @ down).t() + bias
    assert error(x @ packed.decode().t(), x @ weight.t()) < (0.15 if "4" in name else 0.04)
    for activations in {"float", "int8", OWN[name]}:
        limit = 0.05 if activations == "int8" and not packed.specs[0].smooth else ACTIVATION_ERROR[activations]
        assert error(linear(x, packed, activations, bias, branch), expected) < limit, activations
    assert error(linear(x[:1], packed, "auto", bias, branch), expected[:1]) < 1e-5
    assert error(linear(x.half(), packed, "float", bias, branch).float(), expected) < 2e-3


@every
def test_a_token_does_not_depend_on_its_batch_and_nan_stays_visible(name):
    packed, x = packed_as(name, trained_like(16, 256)), uneven(64, 256)
    alone = linear(x[:32], packed, OWN[name])
    x[40], x[41, 7], x[42, 9], x[43] = x[40] * 1e4, torch.nan, torch.inf, 0
    out = linear(x, packed, OWN[name])
    assert error(out[:32], alone) < 1e-6
    assert not out[41:43].isfinite().any() and not out[43].any()


@pytest.mark.parametrize(
    ("name", "kernel", "reason"),
    [
        ("FP8", "weight_only", "FP8 runs with float activations here: CPUs have no fp8 matmul"),
        (
            "FP8_BLOCK_SCALES",
            "weight_only",
            "FP8_BLOCK_SCALES runs with float activations here: CPUs have no fp8 matmul",
        ),
        ("NVFP4", "weight_only", "NVFP4 runs with float activations here: CPUs have no nvfp4 matmul"),
        ("W4A16_AWQ", "weight_only", None),
        ("W4A8_AWQ", "int8", "W4A8_AWQ runs with int8 activations here: CPUs have no fp8 matmul"),
        ("W8A8_SQ_PER_CHANNEL", "int8", None),
        ("W4A4_SVD", "int8", "W4A4_SVD runs with int8 activations here: CPUs have no int4 matmul"),
        ("W4A4_SVD_NVFP4", "int8", "W4A4_SVD_NVFP4 runs with int8 activations here: CPUs have no nvfp4 matmul"),
    ],
)
def test_what_a_cpu_runs_and_reports(name, kernel, reason):
    with recording(trace := {}):
        linear(uneven(32, 128), packed_as(name, trained_like(16, 128)), "auto")
    assert trace["layer"][0].startswith(f"{kernel}_cpu") and trace["layer"][1] == reason


@every
@pytest.mark.parametrize("options", [{}, {"svd_rank": 2}])
def test_slices_and_joins_are_exact(name, options):
    packed, x = packed_as(name, trained_like(300, 384), **options), uneven(32, 384)
    whole = packed.decode()
    for edges in ((0, 128, 300), (0, 100, 256, 300)):
        parts = [packed.rows(*span) for span in itertools.pairwise(edges)]
        assert error(torch.cat([part.decode() for part in parts]), whole) < 1e-7
        joined = PackedWeight.join(parts)
        assert error(joined.decode(), whole) < 1e-7
        assert error(*(linear(x, side, OWN[name]) for side in (joined, packed))) < 1e-6
        assert len(joined.segments) == 1 or (name == "FP8_BLOCK_SCALES" and len(edges) == 4)
    left, right = packed.columns(0, 128), packed.columns(128, 384)
    assert error(torch.cat([left.decode(), right.decode()], 1), whole) < 1e-7
    assert error(linear(x[:, :128], left, "float") + linear(x[:, 128:], right, "float"), x @ whole.t()) < 1e-5
    ids = torch.tensor([299, 0, 128, 127])
    assert error(look_up(ids, dump_specs(packed.specs), packed.planes, None, None), whole[ids]) < 1e-7


def test_joined_parts_keep_their_own_smoothing_and_activations():
    x, names = uneven(32, 128), ("W8A8_SQ_PER_CHANNEL", "W8A8_SQ_PER_CHANNEL", "NVFP4", "W4A8_AWQ")
    parts = [packed_as(name, trained_like(16, 128)) for name in names]
    parts.append(fit(trained_like(16, 128), [make_spec((16, 128), "linear", "int8")]))
    for order in (parts, parts[::-1], parts[2:] + parts[:2]):
        joined = PackedWeight.join(order)
        assert len(joined.segments) == 5
        for activations in ("auto", "int8"):
            expected = torch.cat([linear(x, part, activations) for part in order], 1)
            assert torch.equal(linear(x, joined, activations), expected)
            rounded = ops.quantize_rows(x, specs := dump_specs(joined.specs), activations)
            assert torch.equal(ops.linear(x, rounded, joined.planes, None, None, specs, activations, ""), expected)


@every
@pytest.mark.parametrize("size", [0.005, 0.5])
def test_a_merge_keeps_the_format_and_the_change(name, size):
    packed = packed_as(name, trained_like(256, 512))
    before = packed.decode()
    change = torch.randn(256, 512) * before.std() * size
    merged = refit(before + change, packed, 1)
    assert merged.specs == packed.specs
    assert 0.9 < ((merged.decode() - before) * change).sum() / change.square().sum() < 1.1
    if packed.specs[0].smooth:
        assert torch.equal(merged.segments[0].planes["smooth"], packed.segments[0].planes["smooth"])
    else:
        assert error(refit(before, packed, 1).decode(), before) < 1e-7, "no change moves no code"


@every
def test_a_lora_that_adds_input_channels(name):
    wider = trained_like(16, 160)
    assert error(refit(wider, packed_as(name, wider[:, :128].clone()), 0).decode(), wider) < 0.15


@every
def test_zeros_and_damaged_weights(name):
    assert not packed_as(name, torch.zeros(8, 128), torch.zeros(8, 128)).decode().any()
    weight = trained_like(8, 128)
    weight[3, 5] = torch.inf
    with pytest.raises(QuenchError, match="NaN or infinite weights"):
        packed_as(name, weight)


@pytest.mark.parametrize("name", [name for name in ALGORITHMS if needs_calibration(name)])
def test_smoothing_does_not_overflow_float16(name):
    weight, x = trained_like(16, 128) / 8, uneven(64, 128)
    x *= 6e4 / x.abs().max()
    weight[:, 1], x[:, 2] = 0, 0
    assert error(linear(x.half(), packed_as(name, weight, x), "float").float(), x @ weight.t()) < 0.1


@pytest.mark.parametrize("name", ["FP8", "NVFP4", "W4A16_AWQ", "W8A8_SQ_PER_CHANNEL"])
@pytest.mark.parametrize("groups", [1, 2])
def test_convolutions(name, groups):
    conv, x = nn.Conv2d(64, 24, 3, groups=groups, bias=False), uneven(200, 64).view(2, 10, 10, 64).movedim(-1, 1)
    spec, reason = algorithm_spec(name, tuple(conv.weight.shape), "conv", svd_rank=2)
    packed = fit(conv.weight, [spec], stats=stats_of(x, conv))
    expected = torch.conv2d(x, packed.decode(), groups=groups)
    assert reason is None and error(expected, conv(x)) < (0.12 if "4" in name else 0.04)
    for activations, limit in (("float", 1e-5), ("int8", 0.04))[: 3 - groups]:
        geometry = [1, 1], [0, 0], [1, 1], groups
        out = ops.conv(x, packed.planes, None, None, dump_specs(packed.specs), *geometry, activations, "")
        assert error(out, expected) < limit


@pytest.mark.parametrize(
    ("name", "shape", "kind", "dtype", "reason"),
    [
        ("NVFP4", (8, 200), "linear", "uint4", "multiple of 16"),
        ("FP8_BLOCK_SCALES", (8, 200), "linear", "float8_e4m3fn", "multiple of 16"),
        ("FP8_BLOCK_SCALES", (8, 128, 3), "conv", "float8_e4m3fn", "convolutions"),
        ("W4A8_AWQ", (128, 8, 2), "conv_transpose", "uint4", "transposed"),
        ("W4A4_SVD", (8, 96), "linear", "w4a8", "multiple of 64"),
        ("W4A4_SVD", (8, 200), "linear", "uint4", "multiple of 64 input channels, so it is plain uint4"),
        ("W4A4_SVD", (8, 128, 3), "conv", "int8", "convolutions"),
    ],
)
def test_a_layer_that_an_algorithm_cannot_hold_gets_a_plain_type(name, shape, kind, dtype, reason):
    spec, why = algorithm_spec(name, shape, kind)
    assert spec == make_spec(shape, kind, dtype) and reason in why


def test_by_default_a_channel_that_was_quiet_in_calibration_does_not_become_an_outlier():
    weight, seen, x = trained_like(64, 128), uneven(256, 128), uneven(64, 128)
    seen[:, 5] *= 1e-3
    published, default = (
        error(linear(x, packed_as("W8A8_SQ_PER_CHANNEL", weight, seen, effort), "int8"), x @ weight.t())
        for effort in ("fast", "auto")
    )
    assert default < min(0.01, published / 2)


def test_smoothing_that_is_given():
    weight, smooth = trained_like(16, 64), torch.rand(64) + 0.5
    specs = [dataclasses.replace(make_spec((16, 64), "linear", "int8"), smooth=True)]
    packed = fit(weight, specs, smooth=smooth)
    assert torch.equal(packed.decode(), fit(weight / smooth, [make_spec((16, 64), "linear", "int8")]).decode() * smooth)
    with pytest.raises(QuenchError, match="64 positive, finite"):
        fit(weight, specs, smooth=smooth - 1)


@pytest.mark.parametrize("name", NAMES)
def test_quantize_and_compile_blocks(name):
    network, x = Network(), torch.randn(40, 16)
    network.stages = network.stages[:2]
    with torch.no_grad():
        with gather(network) as calibration:
            network(torch.randn(512, 16))
        if needs_calibration(name):
            with pytest.raises(QuenchError, match=f"{name} needs calibration"):
                quantize(network, algorithm=name)
        model = quantize(network, algorithm=name.lower(), calibration=calibration, overrides="1.mix.2: int8")
        assert [layer.quench_specs[0].algorithm for layer in model.stages[1].mix[::2]] == [name, ""]
        assert error(model(x) - network.stem(x), network(x) - network.stem(x)) < (0.15 if "4" in name else 0.05)
        assert error(compile_blocks(model, backend=BACKEND, fullgraph=True)(x), model(x)) < 1e-6
        assert model.half()(x.half()).isfinite().all()
