"""The contract with the host. A test of a newer host's trait adds that trait to the real one."""

import functools
import subprocess
import sys
import threading

import pytest
import torch

from support import ROOT, error
from support.graphs import BACKEND, start_counting
from support.host import require_host
from support.internals import needs
from support.models import build, compiled, quantize, report, sample

# isort: split
import comfy.cli_args
import comfy.ldm.modules.attention as host_attention
import comfy.model_patcher
import comfy.model_prefetch
from comfy.patcher_extension import WrappersMP

from comfyui_quench import QuenchError, __version__
from comfyui_quench.nodes import QuenchAttention, QuenchOffload, QuenchOptimize
from comfyui_quench.nodes.host import contract
from comfyui_quench.nodes.host.features.attention import Override
from support.stepcache import cached


@pytest.fixture(autouse=True)
def _unchecked():
    contract.missing.cache_clear()
    yield
    contract.missing.cache_clear()


def test_it_names_what_the_source_uses_and_this_host_has_it_all():
    for part, used in needs(comfy.model_patcher.ModelPatcherDynamic, build()).items():
        named = {(owner, name) for owner, names in contract.NEEDS[part].items() for name in names.split()}
        assert named == used, f"Bring {part!r} in contract.NEEDS up to date"
        assert not contract.missing(part)


def test_only_the_nodes_that_need_a_removed_name_stop(monkeypatch):
    monkeypatch.delattr(comfy.model_prefetch, "make_prefetch_queue")
    source = build()
    for node in (QuenchOffload, QuenchOptimize):
        with pytest.raises(QuenchError, match=rf"0\.33.*model_prefetch\.make_prefetch_queue.*Quench {__version__}"):
            node.execute(source)
    assert error(sample(cached(quantize(source))), sample(source)) < 0.05


def test_the_pack_loads_without_names_that_its_files_import(tmp_path):
    code = f"""
import asyncio, sys
sys.path.insert(0, {str(require_host())!r})
import comfy.cli_args
comfy.cli_args.args.cpu, comfy.cli_args.args.base_directory = True, {str(tmp_path)!r}
import nodes, comfy.context_windows, comfy.sd, comfy.patcher_extension
del comfy.context_windows.IndexListContextHandler, comfy.sd.CLIPType
assert asyncio.run(nodes.load_custom_node({str(ROOT)!r}))
print(sum(name.startswith("Quench") and bool(node.INPUT_TYPES()) for name, node in nodes.NODE_CLASS_MAPPINGS.items()))
from comfyui_quench.nodes.host.contract import report
print(*(part for part, names in report()["missing"].items() if names), sep=",")
nodes.NODE_CLASS_MAPPINGS["QuenchStepCache"].execute(None)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout.split("\n")[-3:-1] == ["22", "step cache,files"], done.stderr
    assert "QuenchError: This node cannot run on ComfyUI" in done.stderr.splitlines()[-1]


@pytest.mark.parametrize("node", [quantize, cached, functools.partial(compiled, backend="none")])
def test_the_comfy_compiler_is_off_for_our_runs_alone(node, monkeypatch):
    args, seen = comfy.cli_args.args, []
    monkeypatch.setattr(args, "disable_comfy_compiler", False, raising=False)

    def watch(executor, *arguments, **options):
        seen.append(args.disable_comfy_compiler)
        return executor(*arguments, **options)

    source = build()
    for kind in (WrappersMP.SAMPLER_SAMPLE, WrappersMP.DIFFUSION_MODEL):
        source.add_wrapper(kind, watch)
    sample(model := node(source))
    sample(source, steps=1)
    assert seen[-2:] == [False] * 2 and set(seen[:-2]) == {True}
    with pytest.raises(ZeroDivisionError):
        sample(model, callback=lambda *_: 1 / 0)
    assert args.disable_comfy_compiler is False


def test_it_stays_off_until_the_last_of_two_threads_is_done(monkeypatch):
    monkeypatch.setattr(comfy.cli_args.args, "disable_comfy_compiler", False, raising=False)
    first, second = contract.without_comfy_compiler(), contract.without_comfy_compiler()
    first.__enter__()
    (thread := threading.Thread(target=second.__enter__)).start()
    thread.join()
    first.__exit__(None, None, None)
    assert comfy.cli_args.args.disable_comfy_compiler is True
    second.__exit__(None, None, None)
    assert comfy.cli_args.args.disable_comfy_compiler is False


def test_a_comfy_compiler_that_cannot_be_turned_off_stops_the_nodes(monkeypatch):
    monkeypatch.setattr(comfy.model_prefetch, "malloc_graph_begin", print, raising=False)
    monkeypatch.delattr(comfy.cli_args.args, "disable_comfy_compiler", raising=False)
    with pytest.raises(QuenchError, match="disable_comfy_compiler"):
        cached(build())


def test_auto_leaves_the_attention_that_a_checkpoint_names():
    class ComfyAttention(torch.nn.Module):
        function, method = print, "comfy_kitchen_sol"

    start_counting()
    source, seen = build("wan"), []
    source.model.diffusion_model.blocks[1].self_attn.comfy_attention = ComfyAttention()
    source.add_wrapper(WrappersMP.DIFFUSION_MODEL, lambda run, *a, **k: seen.append(_options(a, k)) or run(*a, **k))
    for backend, overridden in (("auto", False), ("sdpa", True)):
        sample(model := compiled(QuenchAttention.execute(source, backend=backend).result[0], backend=BACKEND))
        assert ("optimized_attention_override" in seen[-1]) == overridden
        assert ("names comfy_kitchen_sol" in report(model)["attention"]["summary"]) != overridden


def _options(args, kwargs):
    return next(value for value in (*args, *kwargs.values()) if isinstance(value, dict) and "sigmas" in value)


def test_containers_are_opened_and_a_new_argument_goes_to_the_hosts_function():
    q, seen = torch.randn(1, 9, 64), []
    options = {"transformer_options": {"optimized_attention_override": Override("sdpa")}}
    function = host_attention.wrap_attn(lambda *args, **kwargs: seen.append(kwargs["sparsity"]) or q)
    out = function(*(host_attention.AttentionTensorContainer(q) for _ in range(3)), 2, **options)
    assert error(out, host_attention.attention_pytorch(q, q, q, 2)) < 1e-6 and not seen
    assert function(q, q, q, 2, sparsity=0.5, **options) is q and seen == [0.5]


def test_quantized_layers_ask_to_be_called_and_lend_their_pin_where_the_host_looks():
    layer = quantize(build("wan")).model.diffusion_model.blocks[0].ffn[2]
    assert layer.comfy_force_forward and contract.pin_subset(layer) == "weights"
    layer._pin_state = {"fast_disk": True}
    assert contract.pin_subset(layer) == "weights-fast"
