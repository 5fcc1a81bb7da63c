"""Layers where int8 activations hurt are found and treated. Their faults are planted here, but for the slow test."""

import pytest
import torch
from torch import nn

from comfyui_quench import gather, quantize
from comfyui_quench.cli.demo_models import load_ddpm
from comfyui_quench.kernels.cpu.backend import CpuBackend
from comfyui_quench.kernels.trace import recording
from comfyui_quench.quant import recipe
from support import error


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def ran(model, x):
    with recording(trace := {}):
        return model(x), trace


def amplifier(channels=64):
    """As a trained UNet's last shortcut: three faint channels carry half of the output."""
    layer, x = nn.Conv2d(channels, 64, 1), torch.randn(2, channels, 8, 8)
    layer.weight[:, :3] *= 25
    x[:, :3] /= 5
    return layer, x


def test_a_convolution_that_amplifies_is_found_from_its_weights(monkeypatch):
    layer, x = amplifier()
    safe = quantize(layer, matmul="int8")
    out, trace = ran(safe, x)
    assert (
        trace[""][0].startswith("weight_only") and "amplify" in safe.quench_exact and "smoothed" in safe.quench_remark
    )
    monkeypatch.setattr(recipe, "column_sizes", lambda weight: torch.ones(weight.shape[1]))
    assert error(out, layer(x)) < error(quantize(layer, matmul="int8")(x), layer(x)) / 4


def test_smoothing_by_weights_does_no_harm_if_the_channels_are_loud_too():
    layer, x = amplifier()
    x[:, :3] *= 100
    assert error(quantize(layer)(x), layer(x)) < 0.005


def test_it_keeps_8_bits_unless_overridden_or_too_large_a_share():
    layer, _ = amplifier()
    network = nn.Sequential(layer, nn.Conv2d(64, 160, 3))
    for model, expected in (
        (quantize(network, "uint4", fit="fast"), ["int8", "uint4"]),
        (quantize(network, "uint4", fit="fast", overrides="0: uint3"), ["uint3", "uint4"]),
        (quantize(network[:1], "uint4", fit="fast"), ["uint4"]),
    ):
        assert [one.quench_specs[0].dtype for one in model] == expected and model[
            0
        ].quench_kernel.activations == "float"


def test_skipping_a_packed_layer_keeps_its_safeguard():
    network = nn.Sequential(amplifier()[0], nn.Conv2d(64, 64, 1))
    with pytest.warns(UserWarning, match="quantized already"):
        assert quantize(quantize(network), "uint6", skip="0")[0].quench_kernel.activations == "float"


@pytest.mark.parametrize("objection", [None, "too slow here"])
def test_auto_follows_the_device_for_convolutions(monkeypatch, objection):
    monkeypatch.setattr(CpuBackend, "why_not_auto_conv", lambda self: objection)
    layer, x = nn.Conv2d(32, 32, 3), torch.randn(1, 32, 6, 6)
    out, trace = ran(quantize(layer), x)
    assert trace[""][0].startswith("weight_only" if objection else "int8_conv") and trace[""][1] == objection
    assert torch.equal(out, quantize(layer, matmul="off" if objection else "int8")(x))


def inputs(fault, count):
    x = torch.randn(count, 256)
    if fault == "channels":
        x[:, :3] *= 60
    elif fault:  # another channel in each token, which no smoothing can follow
        x.scatter_(1, torch.randint(100, (count, 1)), 150.0)
    return x


@pytest.mark.parametrize(("fault", "remark"), [(None, None), ("channels", "smoothed"), ("tokens", "rotated")])
def test_calibration_finds_the_remedy(fault, remark):
    layer, x = nn.Linear(256, 64), inputs(fault, 64)
    layer.weight[:, : 3 if fault == "channels" else 100] *= 0.2
    with gather(layer) as calibration:
        layer(inputs(fault, 512))
    model = quantize(layer, matmul="int8", hadamard=False, calibration=calibration)
    out, trace = ran(model, x)
    assert trace[""][0].startswith("int8") and (remark in model.quench_remark if remark else not model.quench_remark)
    assert not fault or error(out, layer(x)) < error(quantize(layer, matmul="int8", hadamard=False)(x), layer(x)) / 2
    assert not quantize(layer, matmul="off", calibration=calibration).quench_remark


def test_calibration_exempts_what_nothing_mends():
    """No rotation fits this width, and each token's outlier is in another channel, which the weights cancel."""
    layer = nn.Linear(250, 64)
    layer.weight[:, 125:] = -layer.weight[:, :125]

    def draw(count):
        x = torch.randn(count, 2, 125)
        return x.scatter_(2, torch.randint(125, (count, 1, 1)).expand(-1, 2, 1), 100.0).flatten(1)

    with gather(layer) as calibration:
        layer(draw(512))
    model, x = quantize(layer, matmul="int8", fit="fast", calibration=calibration), draw(64)
    assert "in calibration" in model.quench_exact
    assert error(model(x), layer(x)) < error(quantize(layer, matmul="int8")(x), layer(x)) / 2


@pytest.mark.slow
def test_a_trained_unet_in_int8_is_closer_than_plain_weight_only_int8(monkeypatch):
    try:
        network = load_ddpm()
    except (ImportError, OSError) as missing:
        pytest.skip(f"the demo's model is not here: {missing}")
    x, time = torch.randn(2, 3, 32, 32), torch.tensor([950, 800])
    expected, safe = network(x, time)[0], quantize(network, matmul="int8")
    monkeypatch.setattr(recipe, "column_sizes", lambda weight: torch.ones(weight.shape[1]))
    assert error(safe(x, time)[0], expected) < 0.6 * error(quantize(network, matmul="off")(x, time)[0], expected)
