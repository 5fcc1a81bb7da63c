"""Where packed weights and side branches are, in RAM and on the null card, with pinning on as ComfyUI has it."""

import gc

import pytest
import torch

from support.null_card import Card, device, on_null_card

MB = 1 << 20
SMALL = {"latent": (16, 32, 32), "tokens": 32}


def _quantized(name="flux", depth=1):
    from comfyui_quench.nodes import QuenchQuantize
    from support.null_card import models

    return QuenchQuantize.execute(models.load(name, depth), weights_dtype="int8").result[0]


def _layers(model):
    return [layer for layer in model.model.modules() if hasattr(layer, "quench_branch")]


def _packed_bytes(model):
    return sum(layer.weight.nbytes for layer in _layers(model))


def _lora_bytes(model, rank):
    return sum(2 * rank * sum(layer.weight.shape) for layer in _layers(model))


@pytest.mark.slow
@on_null_card(pinned=True)
def test_under_dynamic_vram_a_packed_model_is_pinned_in_place():
    import comfy.model_management as management

    from support.null_card import models

    model = _quantized(depth=2)
    packed, floats = _packed_bytes(model), model.model_size() - _packed_bytes(model)
    buffers = [layer.weight.data_ptr() for layer in _layers(model)]
    for _ in range(2):
        first = models.sample(model, 1, **SMALL)[0]
        assert [layer.weight.data_ptr() for layer in _layers(model)] == buffers
        assert all(layer.weight.is_pinned() for layer in _layers(model))
        assert model.loaded_ram_size() < floats + MB  # the host's own copies
        assert packed < first.copied_bytes["pinned to device"] and device.pinned_bytes() < packed + floats + 2 * MB
        management.unload_all_models()
        assert device.pinned_bytes() < MB and management.TOTAL_PINNED_MEMORY == 0

    models.sample(model, 1, **SMALL)
    assert model.unregister_inactive_pins(floats + packed // 2) >= floats + packed // 2 - MB
    assert packed // 4 < management.TOTAL_PINNED_MEMORY <= packed // 2 + 2 * MB
    del model
    gc.collect()
    assert device.pinned_bytes() < MB and management.TOTAL_PINNED_MEMORY == 0


@pytest.mark.slow
@on_null_card(pinned=True, gb=2, flags=("--disable-dynamic-vram",))
def test_the_legacy_patcher_pins_in_place_and_returns_to_the_buffer_that_a_sibling_kept():
    import comfy.model_management as management

    from support.null_card import models

    model = _quantized(depth=2)
    sibling = model.clone(force_deepcopy=True)
    buffers = [layer.weight.data_ptr() for layer in _layers(sibling)]
    for _ in range(2):
        models.sample(model, 1, **SMALL)
        in_ram = [layer.weight for layer in _layers(model) if layer.weight.device.type == "cpu"]
        assert 0 < len(in_ram) < len(buffers)
        assert all(weight.is_pinned() and weight.data_ptr() in buffers for weight in in_ram)
        assert device.pinned_bytes() < model.model_size() - model.loaded_size() + MB
        management.unload_all_models()
        assert [layer.weight.data_ptr() for layer in _layers(model)] == buffers and device.pinned_bytes() < MB


@on_null_card(gb=4)
def test_side_branches_are_counted_kept_between_runs_and_evicted():
    import comfy.model_management as management

    from support.null_card import models

    plain = _quantized()
    models.sample(plain, 1, **SMALL)
    allocated, paged = device.allocated_bytes(), device.paged_bytes()
    model, size = models.with_lora(plain, 256), _lora_bytes(plain, 256)
    assert model.model_size() == model.clone().model_size() == pytest.approx(plain.model_size() + size, abs=1024)

    def run():
        uploaded = models.sample(model, 1, **SMALL)[0].uploaded_bytes
        assert all(len(layer.quench_branch) > 256 * sum(layer.weight.shape) for layer in _layers(model))
        return uploaded, [layer.quench_branch.data_ptr() for layer in _layers(model)]

    uploaded, addresses = run()
    assert size < uploaded < size + _packed_bytes(model) / 2  # the packed weights stayed where they were
    assert device.allocated_bytes() < allocated + MB and device.paged_bytes() >= paged + size
    assert device.paged_bytes() <= model.loaded_size() < device.paged_bytes() + MB
    uploaded, again = run()
    assert uploaded < size / 8 and again == addresses

    torch.empty(management.get_total_memory(model.load_device) - 128 * MB, dtype=torch.uint8, device="cuda")
    assert device.paged_bytes() == 0 and model.loaded_size() < MB  # under pressure, which ComfyUI never hears of
    assert run()[1] == addresses
    assert model.partially_unload(model.offload_device, 1e32) > size + _packed_bytes(model)
    assert device.paged_bytes() == model.loaded_size() == 0
    run()
    management.unload_all_models()
    assert device.paged_bytes() == 0 and device.allocated_bytes() < allocated + MB


def _stream_flux(depth, rank):
    """Optimize's text, and for a steady step without and with a LoRA: its Log, the streams that copied, the report."""
    import comfy.model_management as management

    from comfyui_quench.nodes import QuenchOptimize
    from comfyui_quench.nodes.host.patcher import weights
    from support.null_card import models

    model, text = QuenchOptimize.execute(models.load("flux", depth)).result
    copy, streams, runs = management.cast_to_gathered, set(), []

    def noting(tensors, buffer, non_blocking=False, stream=None, r2=None):
        streams.add(non_blocking and stream is not None and stream != torch.cuda.current_stream())
        copy(tensors, buffer, non_blocking, stream, r2)

    management.cast_to_gathered = noting
    weights.refit = lambda weight, previous, *_: previous.to(weight.device)  # a merge reads values back from the card
    for each in (model, models.with_lora(model, rank)):
        runs.append((models.sample(each, 4)[-1], device.paged_bytes(), models.report(each)))
    return text, streams, runs


@pytest.mark.slow
@pytest.mark.parametrize(
    ("depth", "gb", "flags"),
    [(None, 12, ()), (4, 3.25, ("--disable-dynamic-vram",))],  # that patcher's loader needs RAM for the float model
    ids=["dynamic", "legacy"],
)
def test_a_card_that_is_too_small_streams_int8_beside_the_compute(depth, gb, flags):
    text, streams, runs = Card(sm=86, gb=gb, flags=flags, pinned=True).run(_stream_flux, depth, 64)
    assert "weights: int8" in text and "streaming the rest should take" in text
    assert streams == {True}
    for step, paged, report in runs:
        offload = report["offload"]
        assert step.waits == 0 and not report["blocks_eager"]
        assert step.copied_bytes["pinned to device"] == pytest.approx(offload["streamed_bytes"], rel=0.02)
        assert step.copied_bytes["pageable to device"] < 9 * MB  # the prompt
        assert step.peak_bytes + paged + (0 if flags else offload["buffer_bytes"]) < gb * 1024 * MB
    plain, patched = (report for *_, report in runs)
    assert 0 < plain["offload"]["streamed_bytes"] <= patched["offload"]["streamed_bytes"] < plain["bytes"] * 0.7
    assert patched["graphs_compiled"] == plain["graphs_compiled"]
