"""CUDA graphs on the null card, which keeps CUDA's rules of capture. It shows launches and memory, and no value."""

import pytest
import torch

from support.null_card import device, on_null_card

pytestmark = pytest.mark.slow

SMALL = {"latent": (16, 64, 64)}
DEPTH, BLOCKS = 6, 12


def assert_replayed(logs, blocks=BLOCKS):
    assert sum(log.captures for log in logs) == blocks
    assert (logs[-1].graph_launches, logs[-1].captures, logs[-1].waits) == (blocks, 0, 0)


@on_null_card()
def test_optimize_replays_blocks_while_the_card_waits_for_python():
    from support.null_card import models

    assert torch.cuda.get_allocator_backend() == "cudaMallocAsync"
    model = models.optimized(models.load("flux", DEPTH))
    with device.busy():
        plain = models.sample(model, **SMALL)
    assert not any(log.captures for log in plain) and plain[-1].waits == 0
    assert models.report(model)["cuda_graphs"]["without"] == {"the card, not Python, sets the pace": BLOCKS}

    logs, compiled = models.sample(model, **SMALL), models.report(model)["graphs_compiled"]
    assert_replayed(logs)
    assert not any(log.waits for log in logs[1:]) and logs[0].captures == 0
    assert not plain[-1].kernels - logs[-1].kernels and not any("triton" in name for name in logs[-1].launches)
    assert "12 blocks, as the card was waiting for Python" in models.report(model)["cuda_graphs"]["summary"]

    left = device.allocated_bytes()
    assert_replayed(models.sample(model, latent=(16, 48, 80), tokens=100))
    assert device.allocated_bytes() == left
    assert not any(log.captures for log in models.sample(model, steps=3, **SMALL))
    assert "too few steps" in models.report(model)["cuda_graphs"]["summary"]

    for strength in (1.0, 0.5):
        with_lora = models.sample(models.with_lora(model, strength=strength), **SMALL)
        assert_replayed(with_lora)
        assert with_lora[-1].replayed.total() > logs[-1].replayed.total()
    assert models.report(model)["graphs_compiled"] == compiled and not models.report(model)["notes"]


@on_null_card()
def test_no_graph_is_replayed_over_evicted_weights_or_outlives_a_cancel():
    import comfy.model_management as management

    from support.null_card import models

    model, logs = models.optimized(models.load("flux", DEPTH)), []
    models.sample(model, **SMALL)
    left = device.allocated_bytes()

    def watch(step):
        with device.recording() as log:
            logs.append(log)
            result = step()
        if len(logs) == 4:
            model.model.dynamic_vbars[model.load_device].free_memory(1 << 40)
            model.model.dynamic_vbars[model.load_device].prioritize()
        management.interrupt_current_processing(len(logs) == 7)
        return result

    model.set_model_unet_function_wrapper(lambda run, a: watch(lambda: run(a["input"], a["timestep"], **a["c"])))
    with pytest.raises(management.InterruptProcessingException):
        models.sample(model, steps=9, **SMALL)
    assert [log.graph_launches for log in (logs[3], logs[4], logs[6])] == [BLOCKS, 0, BLOCKS]
    assert logs[4].uploaded_bytes > 1e9 and logs[5].captures == BLOCKS
    assert device.allocated_bytes() <= left + (1 << 20)  # the sampler's own tensors, which the exception holds


@on_null_card(gb=8)
def test_optimize_declines_on_a_full_card_and_with_another_packs_code():
    import comfy.ldm.flux.layers as layers

    from support.null_card import models

    model = models.optimized(models.load("flux", DEPTH), "fastest")
    assert_replayed(models.sample(model, **SMALL))
    assert not models.report(model)["attention"]["bypassed"]

    crowd = torch.empty(torch.cuda.mem_get_info()[0] - (700 << 20), dtype=torch.uint8, device="cuda")
    assert not any(log.captures for log in models.sample(model, **SMALL))
    assert "GB free that they may need" in models.report(model)["cuda_graphs"]["summary"]
    del crowd

    attention = layers.attention
    layers.attention = lambda *args, **kwargs: attention(*args, **kwargs)
    assert not any(log.captures for log in models.sample(model, **SMALL))
    assert models.report(model)["cuda_graphs"]["without"] == {f"it may run code from {__name__}": BLOCKS}


@pytest.mark.parametrize("options", [{"backend": "none"}, {"save_packages": True}], ids=["eager", "packages"])
@on_null_card()
def test_the_compile_node_replays_when_asked(options, tmp_path):
    import folder_paths

    from comfyui_quench.nodes import QuenchCompile, QuenchQuantize
    from support.null_card import models

    folder_paths.user_directory = str(tmp_path)
    model = QuenchQuantize.execute(models.load("zimage", 2), weights_dtype="int8").result[0]
    model = QuenchCompile.execute(model, cuda_graphs=True, **options).result[0]
    with device.busy():
        assert_replayed(models.sample(model, **SMALL), 6)
    report = models.report(model)
    assert report["blocks_by_runner"] == {"package" if "save_packages" in options else "cuda graph": 6}
    assert "6 blocks, as cuda_graphs is on" in report["cuda_graphs"]["summary"] and not report["notes"]


@pytest.mark.parametrize("flags", [(), ("--disable-cuda-malloc",)], ids=["async", "native"])
def test_a_capture_that_fails_costs_only_the_graph(flags):
    on_null_card(host=False, flags=flags)(fail_to_capture)()


def fail_to_capture():
    from comfyui_quench import compile_blocks

    class Block(torch.nn.Module):
        def __init__(self, fault):
            super().__init__()
            self.linear, self.fault = torch.nn.Linear(16, 16), fault

        def forward(self, x):
            hidden = self.linear(x)
            self.fault(hidden)
            return x + hidden

    def refuse(hidden):
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError("not in a capture")

    def spoil(hidden):
        if torch.cuda.is_current_stream_capturing():
            torch.cuda.synchronize()

    x, waits = torch.zeros(8, 16, device="cuda"), lambda hidden: hidden.sum().item()
    for fault, why in ((waits, "it waits for the card"), (refuse, "not in a"), (spoil, "is capturing"), (id, None)):
        network = torch.nn.Sequential(Block(fault), Block(fault)).cuda()
        model = compile_blocks(network, backend="none", cuda_graphs=True)
        for _ in range(3):
            with device.recording() as log:
                model(x)
        notes = model[0].forward.quench_runner.compiler.history.notes
        assert log.count("cublas") == 2 and log.graph_launches == (0 if why else 2)
        assert why in notes[0] if why else not notes
        assert not torch.cuda.is_current_stream_capturing() and torch.randn(4, device="cuda").shape == (4,)
