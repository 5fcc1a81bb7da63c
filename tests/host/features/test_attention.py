"""Quench Attention on the host's models, alone and with other nodes."""

import itertools
import math
import pickle
import types

import pytest
import torch

from support import error
from support.models import (
    FAMILIES,
    build,
    compiled,
    flux_controlnet,
    make_lora,
    quantize,
    report,
    sample,
    with_lora,
)

# isort: split
import comfy.controlnet
import comfy.ldm.flux.controlnet
import comfy.ldm.modules.attention as host
import comfy.ops
import folder_paths
from comfy.patcher_extension import WrappersMP
from comfy_extras.nodes_easycache import EasyCacheNode

from comfyui_quench import QuenchError
from comfyui_quench.kernels.attention import choice, trials
from comfyui_quench.kernels.attention.cpu import CpuAttention
from comfyui_quench.kernels.attention.ops import AttentionWatch, attention, forget_plans, watching
from comfyui_quench.nodes import QuenchAttention, QuenchOffload, QuenchReport, QuenchStepCache
from comfyui_quench.nodes.host.features import attention as feature
from comfyui_quench.nodes.host.features.attention import OVERRIDE, Override, host_stock
from support.attention import formula, make_inputs
from support.cpu import compiler
from support.graphs import BACKEND, calls, graphs, start_counting

CLOSE = 2e-3


@pytest.fixture(autouse=True)
def _fresh(tmp_path, monkeypatch):
    compiler()
    start_counting()
    monkeypatch.setattr(folder_paths, "user_directory", str(tmp_path))
    monkeypatch.setattr(choice, "speedups", lambda form, stock: {"quench": 2.0})
    forget_plans()
    yield
    forget_plans()


def attending(model, backend="quench"):
    return QuenchAttention.execute(model, backend).result[0]


def kernels(model):
    return [entry["kernel"][:9] for entry in report(model)["attention"]["kernels"]]


@pytest.fixture
def poison(monkeypatch):
    """Makes our kernel give one NaN from its nth call on."""
    right = CpuAttention.__call__
    choice.choose(torch.device("cpu"), "quench")

    def start(first):
        count = itertools.count(1)

        def call(self, x):
            out = right(self, x)
            if x.q.shape[2] != trials.ODD_QUERIES and next(count) >= first:
                out[0, -1, 0, 0] = math.nan
            return out

        monkeypatch.setattr(CpuAttention, "__call__", call)

    return start


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(family, marks=[] if family in ("flux", "wan") else pytest.mark.slow)
        for family in FAMILIES
        if family != "seedvr2"
    ],
)
def test_each_family_in_whole_graphs_that_no_prompt_renews(family):
    source = build(family)
    model = compiled(attending(source), backend=BACKEND, fullgraph=True)
    assert 0 < error(sample(model), sample(source)) < CLOSE
    assert "int16_cpu" in kernels(model)
    count = len(graphs)
    assert count <= 3 and all(calls(graph, "quench.attention") for graph in graphs)
    change = {"tokens": 9, "size": 20, "cfg": 3.0}
    assert error(sample(model, **change), sample(source, **change)) < CLOSE
    assert len(graphs) == count
    assert OVERRIDE not in source.model_options["transformer_options"] and "attention" not in report(source)


@pytest.mark.parametrize("family", ["qwen", pytest.param("flux", marks=pytest.mark.slow)])
def test_a_prompts_mask_is_honoured(family):
    mask = {"attention_mask": (torch.arange(40) < 12).long()[None]}
    if family == "flux":
        mask = {"attention_mask": torch.randn(1, 104, 104) * 3, "attention_mask_img_shape": (8, 8)}
    source = build(family)
    expected, model = sample(source, positive=mask), attending(source)
    assert error(sample(model, positive=mask), expected) < CLOSE < error(sample(source), expected) / 5
    assert kernels(model) == ["int16_cpu"]


@pytest.mark.parametrize("backend", ["sdpa", "quench"])
@pytest.mark.parametrize("mask", [None, (20, 33), (2, 1, 33), (2, 4, 20, 33)])
@pytest.mark.parametrize(("split", "joined"), list(itertools.product([False, True], repeat=2)))
def test_every_way_to_call_the_hosts_attention(backend, mask, split, joined):
    q, k, v = (torch.randn(2, tokens, heads, 16) for tokens, heads in ((20, 4), (33, 2), (33, 2)))
    inputs = [x.transpose(1, 2) if split else x.flatten(2) for x in (q, k, v)]
    options = {"skip_reshape": split, "skip_output_reshape": not joined, "enable_gqa": True, "scale": 0.4}
    options["mask"] = mask and torch.randn(mask)
    override = {OVERRIDE: pickle.loads(pickle.dumps(Override(backend)))}
    out = host.attention_basic(*map(host.AttentionTensorContainer, inputs), 4, **options, transformer_options=override)
    expected = host.attention_pytorch(*inputs, 4, **options)
    assert out.shape == expected.shape and error(out, expected) < 1e-3


def test_gradients_and_unknown_arguments_go_to_the_host():
    with torch.inference_mode(False), torch.enable_grad():
        q = torch.randn(1, 20, 32, requires_grad=True)
        expected, options = host.attention_pytorch(q, q, q, 2), {OVERRIDE: Override("quench")}
        out = host.attention_basic(q, q, q, 2, transformer_options=options)
        assert torch.equal(*(torch.autograd.grad(each.sum(), q)[0] for each in (out, expected)))
    q = q.detach()
    assert torch.equal(
        host.attention_basic(q, q, q, 2, transformer_options=options, new=1), host.attention_basic(q, q, q, 2)
    )
    with torch.autocast("cpu"):
        assert host.attention_basic(q, q, q, 2, transformer_options=options).dtype == torch.bfloat16


@pytest.mark.parametrize("request_by", ["the model", "the flag", "the model, overruled"])
def test_a_request_to_upcast_falls_back(request_by, monkeypatch):
    q, name = torch.randn(1, 20, 32).half(), Override("quench").__qualname__
    if request_by == "the flag":
        monkeypatch.setattr(host, "FORCE_UPCAST_ATTENTION_DTYPE", {torch.float16: torch.float32})
    monkeypatch.setattr(host.args, "dont_upcast_attention", overruled := "overruled" in request_by)
    override = Override("quench")
    with watching(q.device, watch := AttentionWatch({}, host_stock())):
        override.attend(q, q, q, 2, attn_precision=None if request_by == "the flag" else torch.float32)
    assert (list(watch.ran) == [("sdpa", "quench: the model asks for full precision")]) != overruled
    assert (override.__qualname__ == name) == (request_by == "the model")  # no saved package serves other flags


def test_any_order_with_quantize_compile_and_a_lora():
    source, lora = build("wan"), make_lora("wan")
    nodes = (
        attending,
        lambda model: quantize(model, "uint4", matmul="off", lora="side_branch"),
        lambda model: compiled(model, backend=BACKEND, fullgraph=True),
    )
    expected = sample(with_lora(nodes[1](source), lora))
    assert error(sample(nodes[1](source)), expected) > 20 * CLOSE
    for first, second, third in itertools.permutations(nodes):
        model = with_lora(third(second(first(source))), lora)
        assert 0 < error(sample(model), expected) < CLOSE
        assert kernels(model) == ["int16_cpu"] and report(model)["blocks_compiled"] == 3
    assert error(sample(attending(with_lora(source, lora))), sample(with_lora(source, lora))) < CLOSE


def test_the_last_node_wins_and_no_graph_serves_another_backend():
    plain = compiled(build("wan"), backend=BACKEND, fullgraph=True)
    expected, ours = sample(plain), attending(plain)
    rounded = sample(ours)
    assert error(sample(exact := attending(ours, "sdpa")), expected) < 1e-6 < error(rounded, expected)
    assert kernels(exact) == ["sdpa"] and torch.equal(sample(ours), rounded)


def test_with_a_controlnet():
    control = flux_controlnet()
    source, options = build(), {"positive": {"control": control}}
    expected = sample(source, **options)
    assert error(sample(attending(source), **options), expected) < CLOSE < error(sample(source), expected) / 20


@pytest.mark.slow
def test_a_package_holds_its_backend_and_reports_a_nan(poison, monkeypatch):
    eager = quantize(build("wan"), matmul="off")
    model = compiled(attending(eager), save_packages=True, strict_packages=True)
    for change in ({}, {"tokens": 9, "size": 24}):
        assert 1e-6 < error(sample(model, **change), sample(eager, **change)) < CLOSE
    assert report(model)["packages_built"] == 1 and "int16_cpu" in kernels(model)
    monkeypatch.setenv("CXX", "no-such-compiler")
    fresh = compiled(eager, save_packages=True, strict_packages=True)
    with pytest.raises(QuenchError, match="no package is saved"):
        sample(attending(fresh, "sdpa"))
    poison(1)
    with pytest.raises(QuenchError, match="Attention gave NaN"):
        sample(again := attending(fresh))
    assert report(again)["packages_loaded"] == 1


def overridden(model, override):
    model = model.clone()
    model.model_options["transformer_options"][OVERRIDE] = override
    return model


@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_override_that_wraps_attention_wraps_ours(compiles):
    def sharper(function, q, *args, **kwargs):
        return function(q * 3, *args, **kwargs)

    source = build("wan")
    expected = sample(overridden(source, sharper))
    source = compiled(source, backend=BACKEND, fullgraph=True) if compiles else source
    for model in (attending(overridden(source, sharper)), overridden(attending(source), sharper)):
        assert error(sample(model), expected) < CLOSE < error(sample(source), expected) / 20
        assert kernels(model) == ["int16_cpu"]


def test_an_override_that_replaces_attention_is_never_dropped(caplog):
    def replaced(model):
        model = model.clone()
        model.set_model_optimized_attention(lambda q, *args, **kwargs: host.attention_pytorch(q * 3, *args, **kwargs))
        return model

    source = build("wan")
    for model in (attending(replaced(source), "auto"), replaced(attending(source, "auto"))):
        assert torch.equal(sample(model), sample(replaced(source)))
        assert "not used, as another node's override replaces it" in QuenchReport.execute(model).result[1]
    assert caplog.text.count("Quench Attention has no effect") == 2
    with pytest.raises(QuenchError, match=r"quench does not run, as another node's override.*Remove one"):
        sample(attending(replaced(source)))


@pytest.mark.slow
def test_a_model_that_takes_no_override_says_so():
    source = build("seedvr2")
    model = attending(source, "auto")
    assert torch.equal(sample(model), sample(source))
    assert report(model)["attention"]["bypassed"] == "this model takes no attention override"
    with pytest.raises(QuenchError, match="takes no attention override"):
        sample(attending(source))


@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_nan_under_auto_ends_in_a_named_fallback(poison, compiles, caplog):
    source = build("wan")
    model = attending(compiled(source, backend=BACKEND, fullgraph=True) if compiles else source, "auto")
    poison(8)
    assert error(sample(model, steps=3), sample(source, steps=3)) < CLOSE
    said = "attention gave NaN or infinity at step 2 of 3, with attention backend quench"
    assert report(model)["attention"]["devices"] == {"cpu": {"backend": "sdpa", "reason": said}}
    assert kernels(model) == ["int16_cpu", "sdpa"] and said in caplog.text


def test_a_nan_on_a_chosen_backend_is_an_error_even_if_the_model_hides_it(poison):
    model = attending(build("wan"))
    model.add_wrapper(WrappersMP.DIFFUSION_MODEL, lambda run, *args, **kwargs: run(*args, **kwargs).nan_to_num())
    poison(13)
    with pytest.raises(QuenchError, match=r"step 3 of 3, with attention backend quench.*Set backend to auto or sdpa"):
        sample(model, steps=3)


def test_a_nan_from_elsewhere_is_an_error_that_says_so():
    lora = {name: value * math.nan for name, value in make_lora("wan", only="2.ffn.2").items()}
    with pytest.raises(QuenchError, match=r"The model gave NaN.*step 1 of 2.*again with sdpa.*cause lies elsewhere"):
        sample(with_lora(attending(build("wan"), "auto"), lora))


def test_the_second_try_keeps_a_unets_controlnet(poison):
    class Control(comfy.controlnet.ControlBase):
        def get_control(self, x, *_):
            return {"output": [None] * 3 + [torch.linspace(-3, 3, 320)[None, :, None, None]], "input": [], "middle": []}

    source, options = build("sd15"), {"positive": {"control": Control()}, "steps": 1}
    expected, model = sample(source, **options), attending(source, "auto")
    poison(1)
    assert error(sample(model, **options), expected) < 1e-4 < error(sample(source, steps=1), expected) / 100


def test_the_second_try_does_not_get_the_nan_from_a_cache(poison):
    model = EasyCacheNode.execute(attending(build("wan"), "auto"), 0.05, 0.0, 1.0, False).result[0]
    poison(13)
    assert sample(model, steps=6).isfinite().all()
    assert report(model)["attention"]["backend"] == "sdpa"


def test_with_the_step_cache_and_offload(poison):
    cached = QuenchStepCache.execute(build("wan"), method="first_block", threshold=0.5).result[0]
    model = attending(QuenchOffload.execute(cached).result[0], "auto")
    expected = sample(cached, steps=8)
    assert 0 < error(sample(model, steps=8), expected) < CLOSE and report(model)["steps_skipped"]
    poison(3)
    assert error(sample(model, steps=8), expected) < CLOSE
    assert report(model)["attention"]["backend"] == "sdpa" and report(model)["steps_skipped"]


@pytest.fixture(params=[1, 100], ids=["a call later", "after the run"])
def late(request, monkeypatch):
    """The CPU poses as a card that is some calls behind."""
    events = []

    def record_event():
        events.append(index := len(events))
        return types.SimpleNamespace(query=lambda: len(events) - index > request.param, synchronize=lambda: None)

    monkeypatch.setattr(feature, "reads_later", lambda device: True)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: types.SimpleNamespace(record_event=record_event))


def test_a_nan_that_is_read_late_starts_the_run_over(late, poison, caplog):
    source, options = build("wan"), {"steps": 4, "cfg": 2.0}
    model, expected = attending(source, "auto"), sample(attending(source, "sdpa"), **options)
    assert not torch.equal(sample(model, **options), expected)
    poison(8)
    assert torch.equal(sample(model, **options), expected)
    said = "attention gave NaN or infinity at step 2 of 4, with attention backend quench"
    assert report(model)["attention"]["devices"] == {"cpu": {"backend": "sdpa", "reason": said}}
    assert caplog.text.count("starts over") == 1
    poison(8)
    with pytest.raises(QuenchError, match=r"step 2 of 4, with attention backend quench.*Set backend to auto"):
        sample(attending(source), **options)
    poison(math.inf)
    assert not torch.equal(sample(model, **options), expected)  # the next run has the backend again


@pytest.mark.parametrize("first", [False, True])
def test_a_run_that_starts_over_does_not_get_the_nan_from_a_cache(late, poison, first):
    nodes = [
        lambda model: EasyCacheNode.execute(model, 0.05, 0.0, 1.0, False).result[0],
        lambda m: attending(m, "auto"),
    ]
    model = nodes[first](nodes[not first](source := build("wan")))
    expected = sample(nodes[0](source), steps=6)
    poison(13)
    assert error(sample(model, steps=6), expected) < 1e-6 and report(model)["attention"]["backend"] == "sdpa"


@pytest.mark.parametrize("name", ["basic", "sub_quad", "split"])
def test_the_hosts_own_attention_is_a_row_that_takes_what_ours_refuses(name, monkeypatch):
    monkeypatch.setattr(host, "optimized_attention", getattr(host, f"attention_{name}"))
    x = make_inputs(5, 33, 16)
    with watching(x.q.device, watch := AttentionWatch({}, host_stock())):
        assert error(attention(*x, "auto", False), formula(x)) < 1e-5
    assert list(watch.ran) == [(f"ComfyUI's {name}", "quench: fewer than 16 tokens are not worth rounding")]


def test_auto_leaves_the_hosts_attention_where_nothing_is_faster(monkeypatch):
    monkeypatch.setattr(host, "optimized_attention", host.attention_basic)
    monkeypatch.setattr(choice, "speedups", lambda form, stock: {"quench": 1.05})
    model = attending(source := build("wan"), "auto")
    assert torch.equal(sample(model), sample(source)) and kernels(model) == []
    assert "host, as the best other, quench ran at 1.05x the speed of ComfyUI's basic" in str(report(model))


def test_on_a_cpu_watching_takes_one_wait_for_each_call_of_the_model():
    class Waits(torch.overrides.TorchFunctionMode):
        count = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.count += function.__name__ in ("item", "tolist", "cpu", "numpy", "__bool__", "__float__", "__int__")
            return function(*args, **(kwargs or {}))

    def waits(model):
        with Waits() as mode:
            sample(model, steps=3)
        return mode.count

    source = build("wan")
    sample(model := attending(source))  # with the kernel's trial
    assert waits(model) - waits(source) == 3


@pytest.mark.parametrize(
    ("backend", "message"),
    [("sage", "no kernel for cpu.*auto or sdpa"), ("TRTLLM", "private to that project.*Choose"), ("fast", "none of")],
)
def test_a_backend_that_cannot_run_is_refused_at_the_node(backend, message):
    with pytest.raises(QuenchError, match=message):
        attending(build("wan"), backend)


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ([(2, 40, 64), (2, 40, 64), (2, 40, 4, 16)], {}),  # as SD3 has them
        ([(1, 4, 40, 16), (2, 4, 24, 16), (2, 1, 24, 16)], {"skip_reshape": True, "skip_output_reshape": True}),
        ([(2, 4, 40, 16), (4, 24, 16), (4, 24, 16)], {"skip_reshape": True}),
        ([(2, 40, 64), (2, 24, 32), (2, 24, 32)], {"enable_gqa": True}),
    ],
)
def test_every_shape_that_the_hosts_attention_takes(shapes, options):
    given = [torch.randn(shape, generator=torch.Generator().manual_seed(n)) for n, shape in enumerate(shapes)]
    expected = host.attention_pytorch(*given, 4, **options)
    assert error(Override("quench").attend(*given, 4, **options), expected) < 0.02
