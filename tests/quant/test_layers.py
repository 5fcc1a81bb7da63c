"""Quantized layers against torch's float layers holding the decoded weight."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from comfyui_quench import QuenchError, quantize
from comfyui_quench.kernels.trace import recording
from comfyui_quench.quant.formats import WEIGHT_TYPES
from support import error


def decoded(layer, quantized):
    twin = copy.deepcopy(layer)
    twin.weight.data = quantized.weight + 0
    return twin


def kernels(module, *inputs):
    with recording(trace := {}):
        module(*inputs)
    return {label: kernel for label, (kernel, _) in trace.items()}


OPTIONS = st.fixed_dictionaries(
    {
        "group_size": st.sampled_from([0, -1, 8, 24]),
        "svd_rank": st.sampled_from([0, 3]),
        "hadamard": st.booleans(),
        "matmul": st.sampled_from(["off", "int8", "fp8"]),
    }
)
TOLERANCE = {"off": 1e-5, "int8": 0.02, "fp8": 0.06}  # what rounding activations, and weights again, adds


@settings(max_examples=120)
@given(st.sampled_from(WEIGHT_TYPES), OPTIONS, st.integers(9, 200), st.integers(5, 70), st.booleans(), st.data())
def test_linear(dtype, options, columns, rows, bias, data):
    torch.manual_seed(0)
    layer = nn.Linear(columns, rows, bias)
    x = torch.randn(*data.draw(st.sampled_from([(), (1,), (33,), (2, 3, 17)])), columns)
    quantized = quantize(layer, overrides={"*": dtype}, **options)
    assert error(quantized(x), decoded(layer, quantized)(x)) < TOLERANCE[options["matmul"]]


@settings(max_examples=200)
@given(
    st.integers(1, 3), st.booleans(), st.sampled_from(["int8", "uint8", "uint5", "float8_e4m3fn"]), OPTIONS, st.data()
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_convolutions(dims, transposed, dtype, options, data):
    torch.manual_seed(0)

    def each(low, high):
        return data.draw(st.tuples(*[st.integers(low, high)] * dims))

    groups = data.draw(st.sampled_from([1, 1, 2, 3]))
    inputs, outputs = (groups * data.draw(st.sampled_from(sizes)) for sizes in ([1, 5, 16, 24], [1, 7, 16]))
    geometry = dict(kernel_size=each(1, 3), stride=each(1, 2), padding=each(0, 2), dilation=each(1, 2), groups=groups)
    if transposed:
        geometry["output_padding"] = tuple(stride - 1 for stride in geometry["stride"])
    else:
        geometry["padding_mode"] = data.draw(st.sampled_from(["zeros", "reflect", "replicate", "circular"]))
        if named := data.draw(st.sampled_from([None, "same", "valid"])):
            geometry |= dict(padding=named, stride=1)
    kind = getattr(nn, f"Conv{'Transpose' if transposed else ''}{dims}d")
    layer = kind(inputs, outputs, bias=data.draw(st.booleans()), **geometry)
    x = torch.randn(*data.draw(st.sampled_from([(), (2,)])), inputs, *each(5, 7))
    quantized = quantize(layer, overrides={"*": dtype}, **options)
    assert error(quantized.weight + 0, layer.weight) < 0.07
    assert error(quantized(x), decoded(layer, quantized)(x)) < (0.02 if options["matmul"] == "int8" else 1e-5)


def test_a_transposed_conv_takes_an_output_size():
    layer, x = nn.ConvTranspose2d(16, 24, 3, stride=2), torch.randn(1, 16, 5, 5)
    assert error(quantize(layer)(x, output_size=[12, 11]), layer(x, output_size=[12, 11])) < 0.01


class Causal(nn.Conv3d):
    def forward(self, x, past=2):
        return super().forward(F.pad(x, (0, 0, 0, 0, past, 0)))


class Standardized(nn.Conv2d):
    def _conv_forward(self, x, weight, bias):
        return super()._conv_forward(x, weight / weight.std((1, 2, 3), keepdim=True), bias)


class ReadsItsWeight(nn.Linear):
    def forward(self, x):
        return F.linear(x.to(self.weight.dtype), self.weight * 3, self.bias)


class WithChild(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.gate = nn.Linear(*sizes)

    def forward(self, x):
        return super().forward(x) * self.gate(x)


@pytest.mark.parametrize("matmul", ["off", "int8"])
@pytest.mark.parametrize(
    ("kind", "sizes", "shape"),
    [
        (Causal, (16, 16, 3), (1, 16, 4, 6, 6)),
        (Standardized, (16, 16, 3), (1, 16, 6, 6)),
        (ReadsItsWeight, (64, 48), (40, 64)),
        (WithChild, (64, 48), (40, 64)),
    ],
)
def test_a_subclass_keeps_its_behaviour(kind, sizes, shape, matmul):
    layer, x = kind(*sizes), torch.randn(shape)
    quantized = quantize(layer, matmul=matmul)
    assert isinstance(quantized, kind) and "weight" not in dict(quantized.named_parameters())
    assert 0 < error(quantized(x), layer(x)) < 0.015
    assert torch.equal(pickle.loads(pickle.dumps(quantized))(x), quantized(x))


def test_a_parent_that_reads_the_weight_itself():
    attention, x = nn.MultiheadAttention(64, 2), torch.randn(40, 1, 64)
    assert 0 < error(quantize(attention)(x, x, x)[0], attention(x, x, x)[0]) < 0.01


def test_the_kernel_follows_the_setting_and_the_row_count():
    model = nn.Sequential(nn.Conv1d(32, 40, 1), nn.Linear(32, 32))
    x = torch.randn(1, 32, 32)

    def prefixes(x, **options):
        return [kernel.split("_")[0] for kernel in kernels(quantize(model, **options), x).values()]

    assert prefixes(x, matmul="int8") == ["int8", "int8"]
    assert prefixes(x, matmul="fp8") == ["weight", "fp8"]
    assert prefixes(x, matmul="off") == ["weight", "weight"]
    assert kernels(quantize(model[1], matmul="int8"), x[0, :31])[""].startswith("weight_only")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_activations_and_casts_leave_the_scales_alone(dtype):
    layer, x = nn.Linear(128, 64), torch.randn(40, 128) * 300
    quantized = quantize(layer, matmul="int8")
    scale = quantized.weight_scale.clone()
    with torch.autocast("cpu", dtype):
        assert quantized(x).dtype == dtype
    result = quantized.to(dtype)(x.to(dtype))
    assert result.dtype == quantized.weight.dtype == dtype and error(result, layer(x)) < 0.012
    assert torch.equal(quantized.weight_scale, scale)


@pytest.mark.parametrize("matmul", ["off", "int8", "fp8"])
def test_odd_inputs(matmul):
    layer = nn.Linear(64, 32)
    quantized, x = quantize(layer, matmul=matmul), torch.randn(64, 80).t()
    x[1], x[2, 5] = 0, float("nan")
    result = quantized(x)
    assert torch.equal(result[1], layer.bias) and result[2].isnan().all() and result[3:].isfinite().all()
    assert error(quantized(x[4::2]), layer(x[4::2])) < 0.05
    assert quantized(x[:0]).shape == (0, 32)
    with pytest.raises(RuntimeError, match="takes 64 input channels"):
        quantized(torch.randn(40, 63))


def test_gradients_reach_the_input():
    layer, x = nn.Linear(64, 32), torch.randn(40, 64, requires_grad=True)
    [expected], [found] = (torch.autograd.grad(m(x).square().sum(), x) for m in (layer, quantize(layer, matmul="int8")))
    assert error(found, expected) < 0.01


def test_the_argument_is_unchanged_and_the_state_dict_round_trips():
    def network():
        return nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 32))

    model, x = network(), torch.randn(40, 64)
    before, expected = copy.deepcopy(model.state_dict()), model(x)
    quantized, other = quantize(model, "uint4", svd_rank=4), quantize(network(), "uint4", svd_rank=4)
    other.load_state_dict(quantized.state_dict())
    assert torch.equal(other(x), quantized(x))
    quantized.half()
    assert [type(layer) for layer in model] == [nn.Linear, nn.LayerNorm, nn.Linear] and model[1].weight.requires_grad
    assert all(torch.equal(model.state_dict()[key], before[key]) for key in before) and torch.equal(model(x), expected)


@pytest.mark.parametrize("value", [float("nan"), float("inf"), float("-inf")])
def test_weights_that_are_not_finite_are_named(value):
    model = nn.ModuleDict({"head": nn.Linear(64, 64)})
    model.head.weight.data[9, 9] = value
    with pytest.raises(QuenchError, match="Layer head holds NaN or infinite"):
        quantize(model)


def test_a_computed_weight_is_left_and_named():
    layer, x = nn.utils.parametrizations.weight_norm(nn.Linear(64, 64)), torch.randn(4, 64)
    with pytest.warns(UserWarning, match="Layer 0 stays as it is|No layer was quantized"):
        assert torch.equal(quantize(nn.Sequential(layer))(x), layer(x))


def test_projections_share_one_rounding_with_the_same_result():
    class Separate(nn.Module):
        def __init__(self):
            super().__init__()
            self.to_q, self.to_k, self.to_v = (nn.Linear(64, 64) for _ in range(3))

        def forward(self, x, context):
            return torch.cat([self.to_q(x), self.to_k(context), self.to_v(context)])

    separate, x, context = Separate(), torch.randn(40, 64), torch.randn(40, 64)
    known = copy.copy(separate)
    known.__class__ = type("CrossAttention", (Separate,), {"__module__": "comfy.ldm"})
    shared, alone = (quantize(module, matmul="int8", hadamard=True) for module in (known, separate))
    for inputs, roundings in (((x, x), 1), ((x, context), 2), ((x.mul_(2), x), 1), ((x[:3], x[:5]), 2)):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            assert torch.equal(shared(*inputs), alone(*inputs))
        assert sum(event.name == "quench::quantize_rows" for event in profile.events()) == roundings
        assert shared.to_q.quench_kernel.shared.held is None
