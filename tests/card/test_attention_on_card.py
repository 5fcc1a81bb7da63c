"""Attention on the null card: what is launched, and that nothing waits."""

from unittest import mock

import pytest
import torch

from support.null_card import device, on_null_card

pytestmark = pytest.mark.slow
CUDA = torch.device("cuda", 0)
OURS, KITCHEN, PYTORCH = "attention_kernel", "kitchen_sage_sdpa", "flash_fwd"


def _run(backend, queries=4608, keys=4608, width=128):
    from comfyui_quench.kernels.attention import trials
    from comfyui_quench.kernels.attention.ops import AttentionWatch, attention, watching

    x = trials.made_up(CUDA, torch.bfloat16, 24, 24, queries, keys, width)
    with watching(CUDA, watch := AttentionWatch({})):
        attention(*x, backend, False)
        with device.recording() as log:
            out = attention(*x, backend, False)
        with device.recording() as captured:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                attention(*(part.contiguous() for part in x[:3]), *x[3:], backend, False)  # a plan made in a capture
            graph.replay()
    assert out.shape == (1, queries, 24, width) and log.waits == 0 and not log.copies["device to pageable"]
    assert set(captured.replayed) >= set(log.launches)
    return log, list(watch.ran)


@on_null_card(host=False)
def test_each_row_runs_without_waiting_and_can_be_captured():
    from comfyui_quench.kernels.attention.ops import forget_plans

    pytest.importorskip("comfy_kitchen")
    for backend, name, launch in (("quench", "int8_triton", OURS), ("kitchen", "int8_kitchen", KITCHEN)):
        log, ran = _run(backend)
        assert log.count(launch) == 1 and ran == [(name, None)]
    assert _run("quench")[0].count() == 3
    assert _run("sdpa")[0].count(PYTORCH) == 1

    with mock.patch("comfyui_quench.kernels.attention.choice.best_times", _times({KITCHEN: 1, OURS: 2, PYTORCH: 3})):
        assert _run("auto")[1] == [("int8_kitchen", None)]
    with mock.patch("comfyui_quench.kernels.attention.choice.best_times", _times({KITCHEN: 4, OURS: 5, PYTORCH: 2})):
        assert _run("auto", 1024, 1024)[1] == [("sdpa", "kitchen: it ran at 0.50x the speed of sdpa on such calls")]
    assert _run("auto", 4096, 77)[1] == [("sdpa", "kitchen: fewer than 256 tokens are not worth rounding")]

    with device.failing(KITCHEN):
        log, ran = _run("auto")
    assert log.count(OURS) == 1 and ran[0][0] == "int8_triton" and "int8_kitchen failed" in ran[0][1]
    forget_plans()
    with device.failing(KITCHEN, sticky=True), pytest.raises(RuntimeError, match="illegal memory access"):
        _run("auto")


def _times(seconds):
    def best_times(_, calls):
        logs = []
        for call in calls:
            with device.recording() as log:
                call()
            logs.append(log)
        return [next(float(time) for pattern, time in seconds.items() if log.count(pattern)) for log in logs]

    return best_times


@on_null_card(flags=("--use-ck-attention",))
def test_auto_keeps_the_hosts_attention_unless_ours_is_faster_and_adds_no_wait():
    from comfyui_quench.kernels.attention import choice
    from comfyui_quench.nodes.host.features.attention import set_attention
    from support.null_card import models

    source = models.load("flux", depth=1)
    stock = models.sample(source, steps=3)[-1]
    assert stock.count(KITCHEN) >= 2
    for ours, backend in ((1.0, "host"), (0.5, "quench")):
        choice.speedups.cache_clear()
        with (
            mock.patch.object(choice, "best_times", _times({KITCHEN: 1, OURS: ours})),
            mock.patch.object(choice, "remembered", lambda key, decide, valid: decide()),
        ):
            model = set_attention(source, "auto")
            with device.busy():
                last = models.sample(model, steps=3)[-1]
        said = models.report(model)["attention"]
        assert said["backend"] == backend and "the speed of ComfyUI's comfy_kitchen_int8" in said["summary"]
        assert (last.count(OURS), last.count(KITCHEN)) == ((2, 0) if backend == "quench" else (0, stock.count(KITCHEN)))
        assert last.waits == stock.waits
