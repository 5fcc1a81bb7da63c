"""Every node on every family. The manual's table is made of what is expected here."""

import functools
import itertools

import pytest
import torch

from support import ROOT, error
from support.graphs import BACKEND, graphs, start_counting
from support.models import compiled, quantize, report, with_lora
from support.zoo import FAMILIES, build, latent, lora, prompt, sample, streams

# isort: split
import folder_paths

from comfyui_quench import QuenchError
from comfyui_quench.compile.blocks import denoiser_lists, find_blocks
from comfyui_quench.nodes import QuenchAttention, QuenchCalibrate, QuenchCompare, QuenchOffload, QuenchOptimize
from comfyui_quench.nodes import QuenchWarmup as Warmup
from comfyui_quench.nodes.host.patcher.layers import HostStorage
from support.offload import SimulatedStreams, on_card
from support.parallel import parallel
from support.stepcache import cached

YES, NO = "yes", "no"
COLUMNS = ("Quantize, Optimize", "Compile, Warmup", "Packages", "Step cache", "Attention", "Offload", "Parallel")
DIVIDED = ("h3", "ltx2", "wan", "vace", "animate", "qwen", "flux", "hunyuan")  # the starts of their keys
EXCEPTIONS = {("ace", "Attention"): NO, ("ernie", "Attention"): NO}

every = pytest.mark.parametrize(
    "family", [name if name == "h3" else pytest.param(name, marks=pytest.mark.slow) for name in FAMILIES]
)


def expected(family, column):
    if column == "Parallel":
        return YES if family.startswith(DIVIDED) else NO
    return EXCEPTIONS.get((family, column), YES)


def test_the_manual_has_this_table():
    rows = [("Model", *COLUMNS), ("---",) * (1 + len(COLUMNS))]
    rows += dict.fromkeys((each.title, *(expected(name, c) for c in COLUMNS)) for name, each in FAMILIES.items())
    table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    assert f"\n\n{table}\n\n" in (ROOT / "docs" / "models.md").read_text(), f"Put this into docs/models.md:\n{table}"


@pytest.fixture(autouse=True)
def _fresh(tmp_path, monkeypatch):
    start_counting()
    monkeypatch.setattr(folder_paths, "user_directory", str(tmp_path))


def network(model):
    return model.model.diffusion_model


@every
@pytest.mark.parametrize("node", [quantize, lambda model: QuenchOptimize.execute(model, goal="smallest").result[0]])
def test_weights_are_packed_and_a_lora_follows_the_float_model(family, node, monkeypatch):
    monkeypatch.setattr(
        "comfyui_quench.nodes.host.features.compile.check_device", lambda *_: "compiling has its own test"
    )
    source = build(family)
    model = node(source)
    layers = [m for block in find_blocks(network(model)).values() for m in block.modules() if hasattr(m, "in_features")]
    sizes = [(layer.weight.numel(), isinstance(layer, HostStorage)) for layer in layers]
    assert sum(size for size, packed in sizes if packed) > 0.9 * sum(size for size, _ in sizes)
    plain, patched = sample(source), sample(with_lora(source, lora(family)))
    effect = sample(with_lora(model, lora(family))) - sample(model)
    assert error(effect, patched - plain) < (0.15 if node is quantize else 0.6)


@every
def test_after_a_warmup_nothing_compiles(family):
    eager = quantize(build(family), matmul="off")
    model = compiled(eager, backend=BACKEND)
    Warmup.execute(model, conditioning=prompt(model), latent=latent(model))
    first = len(graphs)
    assert error(sample(model, steps=3), sample(eager, steps=3)) < 1e-4
    assert len(graphs) == first > 0, report(model)["recompiles"]
    for change in ({"side": 12}, {"tokens": 37}, {"cfg": 3.0}, {"side": 10, "tokens": 9, "cfg": 2.0}):
        assert error(sample(model, **change), sample(eager, **change)) < 1e-4
    added = len(graphs) - first
    assert (f"{added} more" if added > 1 else YES) == expected(family, "Compile, Warmup"), report(model)["recompiles"]


@pytest.mark.slow
@pytest.mark.parametrize("family", {each.title: name for name, each in FAMILIES.items()}.values())
def test_packages(family):
    eager = quantize(build(family), matmul="off")
    *_, blocks = denoiser_lists(network(eager)).values()
    model = compiled(eager, save_packages=True, keys=", ".join(list(blocks)[-2:]) if family != "sdxl" else "")
    assert error(sample(model), sample(eager)) < 1e-4
    built, change = report(model)["packages_built"], {"side": 12, "tokens": 37}
    assert error(sample(model, **change), sample(eager, **change)) < 1e-4
    result = report(model)
    works = list(result["blocks_by_runner"]) == ["package"]
    assert (YES if works else NO) == expected(family, "Packages"), result["notes"]
    assert result["packages_built"] == built <= 2


@every
def test_the_step_cache_skips_the_denoiser(family):
    source = build(family)
    model = cached(source, method="first_block")
    noise, exact = error(sample(source, steps=4), sample(source, steps=12)), sample(source, steps=12)
    assert error(sample(model, steps=12), exact) < max(2 * noise, 0.05)
    assert report(model)["steps_skipped"] >= 4, report(model)["step_cache"]


@every
def test_attention_reaches_the_model_or_says_that_it_cannot(family):
    source = build(family)
    model = QuenchAttention.execute(source, backend="sdpa").result[0]
    assert error(sample(model), sample(source)) < 1e-4
    part = report(model)["attention"]
    assert bool(part["kernels"]) != bool(part["bypassed"])
    assert (YES if part["kernels"] else NO) == expected(family, "Attention")


@every
def test_compare_and_calibrate(family):
    source = build(family)
    inputs = prompt(source), prompt(source, 2), latent(source)
    lines = QuenchCompare.execute(source, quantize(source), *inputs, steps=2).result[1].splitlines()
    figures = [float(line.split("PSNR ")[1].split()[0]) for line in lines if "PSNR" in line]
    assert len(figures) == len(FAMILIES[family].latents(8)) and min(figures) > 25
    calibration = QuenchCalibrate.execute(source, conditioning=inputs[0], latent=inputs[2], steps=2).result[0]
    *_, blocks = denoiser_lists(network(source)).values()
    assert all(any(name.startswith(block) and name in calibration for name in calibration.shapes) for block in blocks)


@every
def test_offload(family, monkeypatch):
    model = quantize(on_card(build(family)))
    resident, card = sample(model), SimulatedStreams(monkeypatch, network(model), 1e-6, True)
    assert torch.equal(sample(QuenchOffload.execute(model, resident_blocks=1).result[0]), resident)
    assert card.bytes_moved and not card.hazards


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_parallel(family, cluster):
    source = build(family)
    if expected(family, "Parallel") == NO:
        with pytest.raises(QuenchError, match="Quench Parallel can divide the blocks of"):
            parallel(source, cfg_size=2)
        return
    for mode in ("cfg_size", "ring_size"):
        assert error(sample(parallel(source, **{mode: 2}), cfg=3.0), sample(source, cfg=3.0)) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("family", ["h3", "ltx2", "ltx23"])
@pytest.mark.parametrize("mode", ["ulysses_size", "tp_size", "fsdp_size"])
def test_audio_and_video_on_workers(family, mode, cluster):
    source = with_lora(build(family), lora(family))
    model = parallel(source, **{mode: 2})
    for held in (None, (0.5, 0), (1, 0.5)):
        assert max(map(error, streams(model, held=held), streams(source, held=held))) < 1e-4
        assert report(model)["parallel"]["round_trips"] == 2
    eager = quantize(source, matmul="off")
    assert error(sample(parallel(compiled(eager, backend="aot_eager"), **{mode: 2})), sample(eager)) < 1e-4


@pytest.mark.parametrize("family", ["h3", "ltx2"])
@pytest.mark.parametrize("moving", [0, 1])
def test_a_stream_that_is_held_still_does_not_make_steps_look_alike(family, moving):
    source = build(family)
    run, held = functools.partial(streams, steps=20), (moving, 1 - moving)
    model = cached(source, threshold=0.1)
    free, masked = (error(run(model, held=each)[moving], run(source, held=each)[moving]) for each in (None, held))
    assert masked < 2 * free + 0.005 and report(model)["steps_skipped"]


@pytest.mark.parametrize("family", ["h3", pytest.param("ltx2", marks=pytest.mark.slow)])
def test_a_masked_first_frame_compiles_once_for_all_sizes(family):
    eager = quantize(build(family), matmul="off")
    model = compiled(eager, backend=BACKEND, fullgraph=True)
    Warmup.execute(model, conditioning=prompt(model), latent=latent(model, held=(0.5, 0)))
    first = len(graphs)
    for side, tokens in itertools.product((8, 12), (24, 7)):
        options = dict(side=side, tokens=tokens, held=(0.5, 0), steps=3)
        assert error(sample(model, **options), sample(eager, **options)) < 1e-4
    assert len(graphs) == first
