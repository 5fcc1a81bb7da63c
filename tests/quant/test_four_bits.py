"""W4A4_SVD and `matmul=int4` through `quantize`, and the choice of the layers that keep 8-bit activations."""

import collections
import math
import pickle

import pytest
import torch
from torch import nn

from comfyui_quench import QuenchError, compile_blocks, gather, quantize
from comfyui_quench.kernels.cpu.backend import CpuBackend
from comfyui_quench.kernels.trace import recording
from comfyui_quench.quant.algorithms import algorithm_spec
from comfyui_quench.quant.fit import fit
from comfyui_quench.quant.mixed_precision import SHARE, Risk, sensitive_layers
from support import error
from support.algorithms import FOUR_BITS, linear, stats_of, trained_like
from support.graphs import BACKEND

pytestmark = pytest.mark.filterwarnings("ignore:algorithm. .* layers are larger")


def correlated(count, columns=256):
    """A few loud channels and a few loud directions, as trained models have."""
    fixed = torch.Generator().manual_seed(1)
    x = torch.randn(count, columns) + torch.randn(count, 16) @ torch.randn(16, columns, generator=fixed) / 2
    x[:, 3::29] *= 20
    return x


class Blocks(nn.Module):
    def __init__(self, width=256, depth=2):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)) for _ in range(depth)
        )

    def forward(self, x):
        return sum(block(x) for block in self.blocks)


@pytest.fixture(scope="module")
def calibrated():
    torch.manual_seed(0)
    network = Blocks().requires_grad_(False)
    with gather(network) as calibration:
        network(correlated(1024))
    return network, calibration


def ran(model, x):
    with recording(trace := {}):
        return model(x), set(trace.values())


@pytest.mark.parametrize("name", FOUR_BITS)
def test_each_part_of_the_recipe_lowers_the_error(name):
    weight = trained_like(256, 256) + torch.randn(256, 8) @ torch.randn(8, 256) / 64
    stats, x, spec = stats_of(correlated(2048)), correlated(256), algorithm_spec(name, (256, 256), "linear")[0]
    whole = fit(weight, [spec], effort="auto", stats=stats)
    without = {
        "smoothing": fit(weight, [spec], effort="auto", stats=stats, smooth=torch.ones(256)),
        "GPTQ": fit(weight, [spec], effort="auto", smooth=whole.segments[0].planes["smooth"]),
        "rank": fit(weight, [algorithm_spec(name, (256, 256), "linear", svd_rank=1)[0]], effort="auto", stats=stats),
    }
    errors = {part: error(linear(x, packed, "int4"), x @ weight.t()) for part, packed in without.items()}
    assert error(linear(x, whole, "int4"), x @ weight.t()) < min(errors.values()), errors
    weights_alone = [error(x @ packed.decode().t(), x @ weight.t()) for packed in (whole, *without.values())]
    assert weights_alone[0] < 0.9 * min(weights_alone[1:])


def test_explicit_int4_is_emulated_and_auto_runs_int8_on_the_same_weights(calibrated):
    (network, calibration), x = calibrated, correlated(64)
    int4, auto = (quantize(network, algorithm="w4a4_svd", calibration=calibration, matmul=m) for m in ("int4", "auto"))
    assert all(torch.equal(value, auto.state_dict()[key]) for key, value in int4.state_dict().items())
    (narrow, kernels), (wide, others) = ran(int4, x), ran(auto, x)
    assert kernels == {("int4_torch", "int4 is emulated, which is slow: CPUs have no int4 matmul")}
    assert all(kernel.startswith("int8") and "W4A4_SVD runs with int8" in why for kernel, why in others)
    plain = quantize(network, "int4", matmul="int4")
    assert error(wide, network(x)) < error(narrow, network(x)) < 0.6 * error(plain(x), network(x))


def test_rank_rotation_and_what_python_users_store(calibrated):
    (network, calibration), x = calibrated, correlated(64)
    options = {"algorithm": "W4A4_SVD", "calibration": calibration, "matmul": "int4"}
    model, other = quantize(network, **options), quantize(network, **options, svd_rank=8, hadamard=False)
    specs = [each.blocks[0][0].quench_specs[0] for each in (model, other)]
    assert [(spec.group, spec.rank, spec.hadamard) for spec in specs] == [(64, 32, 256), (64, 8, 0)]
    fresh = quantize(Blocks().requires_grad_(False), **options)
    fresh.load_state_dict(model.state_dict())
    for again in (fresh, pickle.loads(pickle.dumps(model)), compile_blocks(model, backend=BACKEND, fullgraph=True)):
        assert torch.equal(again(x), model(x))


def test_a_device_with_nvfp4_gets_the_same_recipe_in_that_format(calibrated, monkeypatch):
    """The instruction is simulated: the reference kernels round the activations."""
    (network, calibration), x = calibrated, correlated(64)
    monkeypatch.setattr(CpuBackend, "lacks", lambda self, activations: None)
    auto, int4 = (quantize(network, algorithm="W4A4_SVD", calibration=calibration, matmul=m) for m in ("auto", "int4"))
    assert [model.blocks[0][0].quench_specs[0].algorithm for model in (int4, auto)] == list(FOUR_BITS)
    monkeypatch.undo()
    for layer in auto.modules():
        if kernel := getattr(layer, "quench_kernel", None):
            layer.quench_kernel = kernel._replace(activations="int4")
    out, kernels = ran(auto, x)
    assert {kernel for kernel, _ in kernels} == {"nvfp4_torch"}
    assert error(out, network(x)) < error(int4(x), network(x))


@pytest.mark.parametrize("options", [{}, {"weights_dtype": "w4a8"}, {"algorithm": "FP8"}, {"budget_gb": 1e-3}])
def test_int4_activations_with_other_weights_are_refused_with_the_remedy(options):
    with pytest.raises(QuenchError, match=r"matmul=int4 needs .* W4A4_SVD"):
        quantize(Blocks(), matmul="int4", **options)


def test_a_missing_or_foreign_calibration_is_refused(calibrated):
    with pytest.raises(QuenchError, match="W4A4_SVD needs calibration"):
        quantize(calibrated[0], algorithm="W4A4_SVD")
    with pytest.raises(QuenchError, match=r"another model. Layer blocks.0.0 is \[256, 128\]"):
        quantize(Blocks(128), algorithm="W4A4_SVD", calibration=calibrated[1])


@pytest.mark.parametrize("options", [{"algorithm": "W4A4_SVD"}, {"weights_dtype": "int4"}])
def test_a_layer_that_four_bits_would_ruin_keeps_eight(options):
    """Its input has a large constant part, which sets the scales and tells nothing."""
    network, x = (
        nn.ModuleDict({name: nn.Linear(256, 256) for name in "ab"}).requires_grad_(False),
        torch.randn(512, 256),
    )
    with gather(network) as calibration:
        network["a"](x), network["b"](x + 8 * torch.randn(256).sign())
    model = quantize(network, matmul="int4", calibration=calibration, **options)
    assert [layer.quench_kernel.activations for layer in model.values()] == ["int4", "int8"]
    assert "kept at 8-bit activations" in model["b"].quench_remark and model["a"].quench_remark is None


def risks(errors=None, depth=20):
    shapes = {"attn.qkv": (768, 256), "attn.out.0": (256, 256), "mlp.0": (1024, 256), "mlp.2": (256, 1024)}
    layers = {f"blocks.{block}.{role}": shape for block in range(depth) for role, shape in shapes.items()}
    return {name: Risk(shape, (errors or {}).get(name, 0.1), 1.0, math.prod(shape)) for name, shape in layers.items()}


def test_sensitive_layers_leave_two_kinds_of_block_and_keep_to_their_share():
    for seed in range(20):
        sizes = torch.rand(80, generator=torch.Generator().manual_seed(seed)).mul(0.25).tolist()
        found = risks(dict(zip(risks(), sizes, strict=True)))
        chosen, blocks = sensitive_layers(found), collections.defaultdict(list)
        for name in found:
            blocks[name.split(".")[1]].append(name in chosen)
        assert len(set(map(tuple, blocks.values()))) <= 2
        assert 0 < sum(found[name].work for name in chosen) <= SHARE * sum(risk.work for risk in found.values())


def test_a_lone_ruined_layer_takes_its_block_and_many_take_their_role():
    assert sensitive_layers(risks()) == {name for name in risks() if "attn.out" in name}
    assert sensitive_layers(risks({"blocks.3.mlp.2": 0.5})) == {name for name in risks() if "blocks.3." in name}
    many = {f"blocks.{block}.mlp.2": 0.5 for block in range(10)}
    assert sensitive_layers(risks(many)) == {name for name in risks() if "mlp.2" in name}
