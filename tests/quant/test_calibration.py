"""Gathering statistics, and their file."""

import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from comfyui_quench import Calibration, QuenchError, compile_blocks, gather, quantize
from comfyui_quench.quant.calibration import Collector
from comfyui_quench.quant.statistics import Tally
from support import error

FIELDS = ("peak", "magnitude", "mean", "square", "gram", "rows", "shared")


def network(width=64, depth=2):
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, 96), nn.GELU(), nn.Linear(96, width)) for _ in range(depth)))


def gathered(module, *inputs, **options):
    with gather(module, **options) as calibration:
        for x in inputs:
            module(x)
    return calibration


def same(first, second):
    pairs = [(getattr(first[name], field), getattr(second[name], field)) for name in first for field in FIELDS]
    return list(first) == list(second) and all(a is b is None or torch.equal(a, b) for a, b in pairs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_linear_layers_statistics_are_those_of_its_inputs(dtype):
    inputs = [(torch.randn(2, rows, 24) * 300 + 100).to(dtype) for rows in (100, 7, 90)]
    stats = gathered(nn.Linear(24, 8, dtype=dtype), *inputs)[""]
    x = torch.cat(inputs, 1).flatten(0, 1).double()
    expected = x.abs().amax(0), x.abs().mean(0), x.mean(0), x.square().mean(0), (x.t() @ x / len(x))[None]
    assert stats.count == len(x)
    assert all(error(getattr(stats, field), value) < 1e-5 for field, value in zip(FIELDS, expected, strict=False))
    assert len(stats.rows.unique(dim=0)) == len(stats.rows) and (stats.rows[:, None] == x).all(2).any(1).all()


@pytest.mark.parametrize(
    "settings",
    [dict(padding=1), dict(stride=2, padding=(2, 0)), dict(dilation=2, padding="same"), dict(groups=2)],
    ids=str,
)
def test_a_convolutions_rows_are_its_patches(settings):
    layer, x = nn.Conv2d(6, 8, 3, **settings), torch.randn(2, 6, 7, 8)
    stats, channels = gathered(layer, x)[""], 6 // layer.groups
    padding = 2 if layer.padding == "same" else layer.padding
    patches = F.unfold(x.view(-1, channels, 7, 8), 3, layer.dilation, padding, layer.stride).mT.flatten(0, 1)
    assert error(stats.moments(0, 9 * channels, x.device), patches.t() @ patches / len(patches)) < 1e-5
    channels_last = patches.view(-1, channels, 9).mT.flatten(1)
    assert (stats.rows[:, None] == channels_last).all(2).any(1).all()
    factor = torch.rand(channels) + 0.5
    scaled = gathered(layer, x * factor.repeat(layer.groups)[:, None, None])[""]
    assert all(error(getattr(stats.scaled(factor), field), getattr(scaled, field)) < 1e-5 for field in FIELDS[:6])


def test_samples_weigh_every_row_alike():
    """A small early call and a large late one, of which only a part enters the products."""
    stats = gathered(nn.Linear(64, 1), torch.zeros(1000, 64), torch.ones(9000, 64))[""]
    assert stats.gram.mean() == pytest.approx(0.9)
    assert stats.rows.mean() == pytest.approx(0.9, abs=0.07)


def test_the_sketch_recovers_what_lies_outside_the_blocks():
    x = torch.randn(250, 5) @ torch.randn(5, 500) + 0.1 * torch.randn(250, 500)
    stats = gathered(nn.Linear(500, 8), x, memory_gb=0.00015)[""]
    moments = stats.moments(0, 500, x.device)
    assert stats.gram.shape[1] < 32 and error(moments, x.t() @ x / 250) < 0.01
    assert torch.linalg.eigvalsh(moments)[0] > -1e-3
    assert error(stats.moments(33, 210, x.device), moments[33:210, 33:210]) < 1e-6


def held(tally):
    return sum(value.untyped_storage().nbytes() for value in vars(tally).values() if isinstance(value, torch.Tensor))


def test_memory_does_not_grow_with_the_inputs():
    module = network()
    collector, sizes = Collector(module, 0.0001), []
    with collector.watching(module):
        for _ in range(20):
            module(torch.randn(300, 64))
            sizes.append(sum(map(held, collector.tallies.values())))
    assert len(set(sizes)) == 1 and sizes[0] <= 100_000


def test_flux_stays_within_two_gigabytes():
    """By its real shapes. Each width is tallied once, and counted as often as it occurs."""
    double = [(3072, 18432), (3072, 9216), (3072, 3072), (3072, 12288), (12288, 3072)] * 2
    shapes = double * 19 + [(3072, 9216), (3072, 21504), (15360, 3072)] * 38
    assert sum(a * b for a, b in shapes) > 11.8e9
    collector = Collector(nn.ModuleList(nn.Linear(*shape, device="meta") for shape in shapes))
    tallies = {width: Tally(width, 1, collector.room) for width in (3072, 12288, 15360)}
    total = sum(held(tallies[width]) + 4 * width * tallies[width].kept for width, _ in shapes)
    assert 1.5e9 < total <= 2e9


def test_it_repeats_exactly_and_leaves_the_seed_and_the_module_alone():
    module, x = network(), torch.randn(3000, 64)
    expected, state = module(x), torch.get_rng_state()
    with torch.inference_mode():
        first = gathered(module, x, memory_gb=0.0001)
    assert same(first, gathered(module, x, memory_gb=0.0001)) and torch.equal(state, torch.get_rng_state())
    with pytest.raises(KeyboardInterrupt), gather(module):
        assert torch.equal(module(x), expected)
        raise KeyboardInterrupt
    assert not any(layer._forward_pre_hooks for layer in module.modules())


@pytest.mark.parametrize("change", [quantize, compile_blocks, torch.compile])
def test_a_quantized_or_compiled_module_gives_statistics_for_the_plain_one(change):
    module, x = network(), torch.randn(50, 64)
    calibration, expected = gathered(change(module), x), gathered(module, x)
    calibration.check(module)
    assert all(error(calibration[name].gram, stats.gram) < 0.05 for name, stats in expected.items())


def test_a_saved_calibration_quantizes_alike_and_replaces_nothing(tmp_path):
    module, x, path = network(), torch.randn(50, 64), tmp_path / "one.safetensors"
    calibration = gathered(module, x, memory_gb=0.0001)
    calibration.save(path)
    assert same(calibration, Calibration.load(path))
    results = [quantize(module, "uint4", calibration=given)(x) for given in (calibration, path, None)]
    assert torch.equal(results[0], results[1]) and not torch.equal(results[0], results[2])
    with pytest.raises(QuenchError, match="already exists"):
        calibration.save(path)
    assert [file.name for file in tmp_path.iterdir()] == [path.name]


def test_a_file_of_format_one_still_opens():
    calibration = Calibration.load(Path(__file__).parents[1] / "fixtures" / "calibration1.safetensors")
    calibration.check(nn.Sequential(nn.Conv1d(16, 8, 3)))
    x = torch.arange(160.0).view(1, 16, 10).sin()
    patches = x.unfold(2, 3, 1)[0].transpose(0, 1).flatten(1)
    assert error(calibration["0"].moments(0, 48, x.device), patches.t() @ patches / 8) < 1e-3


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tensors, record: record.update(format=2), "format 2.*Update Quench"),
        (lambda tensors, record: record.clear(), "not a calibration"),
        (lambda tensors, record: record.pop("counts"), "damaged"),
        (lambda tensors, record: record["counts"].update({"0.0": "many"}), "layer 0.0"),
        (lambda tensors, record: tensors.pop("0.2.mean"), "layer 0.2"),
        (lambda tensors, record: tensors["1.0.gram"].fill_(torch.nan), "1.0.gram has NaN"),
        (lambda tensors, record: tensors["1.0.square"].neg_(), "layer 1.0"),
        (lambda tensors, record: tensors.update({"1.2.gram": torch.ones(3, 5)}), "layer 1.2"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, damage, message):
    gathered(network(), torch.randn(5, 64)).save(good := tmp_path / "good")
    with safe_open(good, "pt") as file:
        tensors, record = load_file(good), json.loads(file.metadata()["quench_calibration"])
    damage(tensors, record)
    save_file(tensors, tmp_path / "bad", {"quench_calibration": json.dumps(record)} if record else None)
    with pytest.raises(QuenchError, match=message):
        Calibration.load(tmp_path / "bad")


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"width": 32}, r"0\.0 is \[96, 32\]"),
        ({"depth": 3}, r"2\.0 .* missing in the cal"),
        ({"depth": 1}, "1.0 is missing"),
    ],
)
def test_another_models_calibration_is_refused_by_name(other, message):
    with pytest.raises(QuenchError, match=f"another model. Layer {message}"):
        quantize(network(**other), "uint4", calibration=gathered(network(), torch.randn(5, 64)))


def test_mistakes_are_named():
    module = network()
    with pytest.raises(QuenchError, match="No layer ran"):
        gathered(module)
    with pytest.raises(QuenchError, match=r"Layer 0\.0 got NaN"):
        gathered(module, torch.full((2, 64), torch.inf), memory_gb=0.0001)
    with pytest.raises(QuenchError, match=r"memory_gb.*0\.01 or more"):
        gathered(module, memory_gb=0)
    with pytest.raises(QuenchError, match="no linear or conv layer"):
        gathered(nn.GELU())
    with pytest.raises(QuenchError, match="after that block"), gather(module) as early:
        quantize(module, calibration=early)
