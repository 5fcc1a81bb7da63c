"""The null card keeps the rules that the other tests rely on."""

import pytest
import torch

from support.null_card import device, on_null_card


def _logs_work():
    with device.recording() as log:
        x = torch.ones(1024, 1024).pin_memory().to("cuda", non_blocking=True)
        y = x @ x
        del y
        x.neg()[0, 0].item()
    assert log.count("cublas") == 1 and log.launches["aten:elementwise"] == 1
    assert log.uploaded_bytes == log.copied_bytes["pinned to device"] == x.nbytes
    assert log.waits == 1 and log.peak_bytes >= 2 * x.nbytes
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(3 << 30, dtype=torch.uint8, device="cuda")


def _replays_graphs():
    x, graph = torch.empty(64, 64, device="cuda"), torch.cuda.CUDAGraph()
    with device.recording() as log:
        with torch.cuda.graph(graph):
            x.copy_((x @ x).neg())
        graph.replay()
        graph.replay()
    assert (log.captures, log.graph_launches, log.replayed["aten:elementwise"]) == (1, 2, 2)
    assert log.count("cublas") == 2 and not any("cublas" in name for name in log.launches)


def _lags_when_busy():
    event = torch.cuda.Event()
    with device.busy():
        event.record()
        assert not event.query()
        event.synchronize()
        assert event.query()


def _fails_kernels():
    x = torch.empty(8, device="cuda")
    with device.failing("neg"):
        with pytest.raises(RuntimeError, match="too many resources"):
            x.neg()
        x.abs()
    with device.failing("cublas", sticky=True):
        x[None] @ x[:, None].expand(8, 8)
        for call in (x.abs, torch.cuda.synchronize):
            with pytest.raises(RuntimeError, match="illegal memory access"):
                call()


def _refuses_during_capture():
    """Only once: after a failed capture, torch 2.11's allocator never leaves it."""
    x, outside, graph = torch.empty(8, device="cuda"), torch.cuda.Event(), torch.cuda.CUDAGraph()
    outside.record()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        graph.capture_begin()
        x.neg_()
        for forbidden in (stream.synchronize, torch.cuda.synchronize, outside.query):
            with pytest.raises(RuntimeError, match="not permitted when stream is capturing"):
                forbidden()
        with pytest.raises(RuntimeError, match="uncaptured work"):
            outside.wait()
        with pytest.raises(RuntimeError, match="previous error during capture"):
            graph.capture_end()


@pytest.mark.slow
@on_null_card(host=False, sm=86, gb=2)
def test_the_card_behaves_as_cuda_documents():
    assert torch.cuda.get_device_capability() == (8, 6)
    assert torch.cuda.get_allocator_backend() == "cudaMallocAsync"
    for check in (_logs_work, _replays_graphs, _lags_when_busy, _fails_kernels, _refuses_during_capture):
        check()
