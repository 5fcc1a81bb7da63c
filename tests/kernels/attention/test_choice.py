"""The attention op, the choice of its backend, and the other libraries' calls.

The card is simulated. So are the libraries' kernels, which need one: by functions with their signatures.
"""

import math
import sys
import types

import pytest
import torch
import torch.nn.functional as F

from comfyui_quench import QuenchError
from comfyui_quench.kernels import dispatch
from comfyui_quench.kernels.attention import BACKENDS, choice, table, trials
from comfyui_quench.kernels.attention.choice import PYTORCH, Stock, choose, describe
from comfyui_quench.kernels.attention.kernel import AttentionKernel
from comfyui_quench.kernels.attention.ops import AttentionWatch, attention, forget_plans, watching
from comfyui_quench.kernels.attention.pytorch import sdpa
from comfyui_quench.kernels.gpu.backend import GpuBackend
from comfyui_quench.kernels.gpu.card import Card
from comfyui_quench.kernels.gpu.probe import Problem, warn_once
from support import error
from support.attention import formula, make_inputs
from support.cpu import CPU, compiler


def restart():
    choice._probe.cache_clear()
    choice.speedups.cache_clear()
    trials.verdict.cache_clear()
    warn_once.cache_clear()
    forget_plans()


@pytest.fixture(autouse=True)
def _undecided():
    restart()
    yield
    restart()


def run(x, backend, precise=False, stock=PYTORCH):
    with watching(CPU, watch := AttentionWatch({}, stock)):
        out = attention(*x, backend, precise)
    return out, *next(iter(watch.ran))


def plain(q, k, v, scale):
    q, k, v = (x.transpose(1, 2).float() for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, scale=scale, enable_gqa=True).transpose(1, 2)


def sageattn(q, k, v, tensor_layout="HND", is_causal=False, sm_scale=None, smooth_k=True, **kwargs):
    assert tensor_layout == "NHD" and not is_causal and all(x.stride(-1) == 1 for x in (q, k, v))
    k -= k.mean(1, keepdim=True)
    return plain(q, k, v, sm_scale).to(q.dtype)


def flash_attn_func(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1)):
    assert not dropout_p and not causal
    return plain(q, k, v, softmax_scale).to(q.dtype)


def int8_attention(q, k, v, *, scale=None, attn_mask=None):
    assert all(x.stride(-1) == 1 for x in (q, k, v))
    mask = attn_mask if attn_mask is None or attn_mask.dtype == torch.bool else attn_mask.float()
    return F.scaled_dot_product_attention(q.float(), k.float(), v.float(), mask, scale=scale, enable_gqa=True).to(
        q.dtype
    )


class Own(AttentionKernel):
    """The attention of a host, off by a factor."""

    name, bound = "the host's", 0.25

    def __init__(self, factor=1.0):
        self.factor = factor

    def __call__(self, x):
        return sdpa(x) * self.factor


@pytest.fixture
def card(monkeypatch, tmp_path):
    """The CPU poses as a card without Triton. Call it with the functions that are to be installed."""
    monkeypatch.setenv("QUENCH_CACHE_DIR", str(tmp_path))

    def install(sage=None, flash=None, kitchen=None, arch="sm_86"):
        backend = GpuBackend(CPU, Card("simulated", arch), Problem("Triton is not installed", "Install it so"))
        monkeypatch.setattr(dispatch, "backend_for", lambda device: backend)
        monkeypatch.setattr(table, "ROWS", [row for row in table.ROWS if row.device_type != "cpu"])
        monkeypatch.setitem(sys.modules, "sageattention", sage and types.SimpleNamespace(sageattn=sage))
        monkeypatch.setitem(sys.modules, "flash_attn", flash and types.SimpleNamespace(flash_attn_func=flash))
        found = types.SimpleNamespace(int8_attention=kitchen, int8_attention_is_available=lambda _: arch != "sm_61")
        monkeypatch.setitem(sys.modules, "comfy_kitchen", kitchen and found)
        restart()

    return install


@pytest.mark.parametrize(("backend", "name"), [("sage", "sageattention"), ("flash", "flash_attn")])
def test_a_library_runs_what_it_takes_and_the_rest_falls_back_by_name(card, backend, name):
    card(sageattn, flash_attn_func)
    x = make_inputs(257, 259, 64, dtype=torch.float16, batches=1)
    before = x.k.clone()
    cases = {
        None: x,
        f"{backend}: it takes no mask": x._replace(mask=torch.rand(1, 1, 1, 259) < 0.5),
        f"{backend}: it takes float16 and bfloat16, not float32": x._replace(q=x.q.float()),
    }
    for expected, case in cases.items():
        out, kernel, reason = run(case, backend)
        assert (kernel, reason) == ("sdpa" if expected else name, expected) and error(out, formula(case)) < 2e-3
    assert torch.equal(x.k, before)
    assert run(x, backend, precise=True)[2] == {"sage": "sage: the model asks for full precision"}.get(backend)


def test_a_library_that_fails_for_one_width_falls_back_there(card):
    def patchy(q, *args, **kwargs):
        assert q.shape[3] != 40, "headdim should be in [64, 96, 128]."
        return sageattn(q, *args, **kwargs) * (math.nan if q.shape[3] == 96 else 1)

    card(patchy)
    for width, expected in ((40, "failed (AssertionError: headdim"), (96, "gave a wrong result")):
        out, kernel, reason = run(x := make_inputs(256, 256, width, dtype=torch.float16, batches=1), "sage")
        assert kernel == "sdpa" and expected in reason and error(out, formula(x)) < 2e-3


def test_a_library_that_counts_its_padding_runs_only_where_that_is_slight(card):
    def padding(q, k, v, **options):
        k, v = (F.pad(x, (0, 0, 0, 0, 0, -x.shape[1] % 64)) for x in (k - k.mean(1, keepdim=True), v))
        return sageattn(q, k, v, **options)

    card(padding)
    for keys, expected in ((260, "sdpa"), (320, "sageattention"), (1020, "sageattention")):
        out, kernel, reason = run(x := make_inputs(256, keys, 64, dtype=torch.float16, batches=1), "sage")
        assert kernel == expected and error(out, formula(x)) < 0.01
        assert reason is None or "counts its padding" in reason


def test_what_cannot_run_is_refused_with_its_remedy(card):
    card(sage=lambda *args, **kwargs: sageattn(*args, **kwargs) * 1.2)
    refusals = {"quench": "Install it so", "sage": "wrong result", "flash": "not installed.*pip install flash-attn"}
    refusals["kitchen"] = "not installed.*pip install comfy-kitchen"
    for backend, message in refusals.items():
        with pytest.raises(QuenchError, match=message):
            choose(CPU, backend)
    assert choose(CPU, "auto") == ("sdpa", "quench cannot run: Triton is not installed. Install it so")
    card(sageattn, kitchen=int8_attention, arch="sm_75")
    said = dict(describe(CPU))
    assert "from Ampere on" in said["attention=sage"] and said["attention=kitchen"].startswith("runs int8_kitchen")
    card(kitchen=int8_attention, arch="sm_61")
    assert "from Turing on" in dict(describe(CPU))["attention=kitchen"]


def test_every_choice_has_a_row():
    assert {row.backend for row in table.ROWS} == set(BACKENDS) - {"auto"}


@pytest.mark.parametrize("mask", ["none", "bool", "full"])
def test_kitchen_takes_masks_and_no_negative_scale(card, mask):
    card(kitchen=int8_attention)
    x = make_inputs(257, 259, 40, mask, torch.float16, batches=1)
    for case, expected in ((x, "int8_kitchen"), (x._replace(scale=-0.1), "sdpa")):
        out, kernel, _ = run(case, "kitchen")
        assert kernel == expected and error(out, formula(case)) < 2e-3


def test_a_kernel_that_writes_into_its_inputs_is_refused(card):
    def scaling(q, k, v, softmax_scale, **options):
        return flash_attn_func(q.mul_(0.5), k, v, softmax_scale=2 * softmax_scale)

    card(flash=scaling)
    with pytest.raises(QuenchError, match="flash_attn wrote into its inputs"):
        choose(CPU, "flash")


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_op_does_what_it_declares_on_every_backend(card, backend, monkeypatch):
    monkeypatch.setattr(choice, "_speedup", lambda *_: 2.0)
    if backend != "quench":
        card(sageattn, flash_attn_func, int8_attention)  # this SageAttention writes into its keys, as version 1 does
    else:
        compiler()
    x = make_inputs(256, 256, 16, dtype=torch.float16, batches=1)
    with watching(CPU, watch := AttentionWatch({})):
        torch.library.opcheck(attention, (*x, backend, False))
    assert [(kernel == "sdpa", reason) for kernel, reason in watch.ran] == [(backend == "sdpa", None)]


def test_the_watch_sums_all_but_what_stock_attention_would_have_given(card):
    card(flash=flash_attn_func)
    x = make_inputs(20, 33, 8, dtype=torch.float16)
    x.v[0, 0, 0, 0] = math.nan
    masked = x._replace(mask=torch.zeros(1, 1, 1, 33).half())
    for case, backend, summed in ((x, "flash", True), (masked, "flash", False), (masked, "sdpa", True)):
        with watching(CPU, AttentionWatch({})) as checksum:
            assert attention(*case, backend, False).isnan().any() and checksum.isnan() == summed


def test_a_second_call_checks_and_chooses_nothing(card, monkeypatch):
    card(flash=flash_attn_func)
    first, second = (make_inputs(20, 33, 8, dtype=torch.float16) for _ in range(2))
    run(first, "flash")
    for name in ("make_plan", "_checked"):
        monkeypatch.delattr(sys.modules[AttentionWatch.__module__], name)
    out, kernel, _ = run(second, "flash")
    assert kernel == "flash_attn" and error(out, formula(second)) < 2e-3


def failing(failure):
    """A SageAttention that passes its trials, and then fails on 320 queries."""

    def attend(q, *args, **kwargs):
        if q.shape[1] == 320:
            attend.failures += 1
            raise failure
        return sageattn(q, *args, **kwargs)

    attend.failures = 0
    return attend


def test_a_kernel_that_fails_gives_way_to_the_next_with_one_warning(card, monkeypatch, caplog):
    monkeypatch.setattr(choice, "_speedup", lambda form, kernel, base: 3.0 if kernel.quantizes else 2.0)
    card(sage := failing(RuntimeError("no kernel image")), flash_attn_func)
    x = make_inputs(320, 256, 16, dtype=torch.float16, batches=1)
    for backend, expected in (("auto", "flash_attn"), ("auto", "flash_attn"), ("sage", "sdpa"), ("sage", "sdpa")):
        out, kernel, reason = run(x, backend)
        assert kernel == expected and error(out, formula(x)) < 2e-3
        assert reason == "sage: sageattention failed (RuntimeError: no kernel image)"
    assert sage.failures == 1 and caplog.text.count("no kernel image") == 1


@pytest.mark.parametrize(
    "failure",
    [torch.OutOfMemoryError("full"), RuntimeError("an illegal memory access was encountered"), KeyboardInterrupt()],
)
def test_what_no_other_kernel_can_mend_is_raised_and_is_no_verdict(card, failure):
    card(sage := failing(failure))
    for _ in range(2):
        with pytest.raises(type(failure)):
            run(make_inputs(320, 256, 16, dtype=torch.float16, batches=1), "sage")
    assert sage.failures == 2


def test_auto_is_timed_against_the_hosts_attention_which_takes_the_rest(card, monkeypatch):
    speeds = {"sdpa": 1.0, "the host's": 2.0, "sageattention": 2.1}
    monkeypatch.setattr(choice, "_speedup", lambda form, kernel, base: speeds[kernel.name] / speeds[base.name])
    card(sageattn)
    stock = Stock(sdpa, Own())
    assert choose(CPU, "auto").backend == "sage"
    reason = "the best other, sage ran at 1.05x the speed of the host's on this device"
    assert choose(CPU, "auto", stock) == ("host", reason)
    assert choose(CPU, "auto", Stock(sdpa, Own(math.nan))).backend == "sage"  # against sdpa
    stock.own.version, speeds["the host's"] = "slower", 1.5
    restart()
    x = make_inputs(256, 256, 16, dtype=torch.float16, batches=1)
    assert run(x, "auto", stock=stock)[1] == "sageattention"
    masked = x._replace(mask=torch.rand(1, 1, 1, 256) < 0.5)
    assert run(masked, "auto", stock=stock)[1:] == ("the host's", "sage: it takes no mask")
    assert run(x, "auto", precise=True, stock=stock)[1] == "sdpa"


def test_auto_may_be_as_coarse_as_the_host_already_is(card, monkeypatch):
    monkeypatch.setattr(choice, "_speedup", lambda form, kernel, base: 2.0 if kernel.quantizes else 0.5)
    card(lambda *args, **kwargs: sageattn(*args, **kwargs) * 1.04)
    assert [choose(CPU, "auto", Stock(sdpa, Own(factor))).backend for factor in (1.03, 1.05)] == ["host", "sage"]


def test_auto_takes_the_fastest_once_and_remembers_it(card, monkeypatch, tmp_path):
    speeds = {"sageattention": 2.0, "flash_attn": 1.3}
    monkeypatch.setattr(choice, "_speedup", lambda form, kernel, base: speeds[kernel.name])
    card(sageattn, flash_attn_func)
    assert choose(CPU, "auto") == ("sage", "sage ran at 2.00x the speed of sdpa on this device")
    speeds["sageattention"] = 0.5
    restart()
    assert choose(CPU, "auto").backend == "sage"
    card(lambda *args, **kwargs: sageattn(*args, **kwargs) * 1.04, flash_attn_func)  # too coarse, unless asked for
    assert (choose(CPU, "auto").backend, choose(CPU, "sage").backend) == ("flash", "sage")
    for path in tmp_path.rglob("*.json"):
        path.write_text(path.read_text().replace("1.3", '"fast"'))
    speeds["flash_attn"] = 1.05
    restart()
    assert choose(CPU, "auto").backend == "sdpa"


def test_a_cpu_without_a_compiler_takes_sdpa_and_says_why(monkeypatch):
    dispatch.backend_for(CPU)
    monkeypatch.setenv("CC", "no-such-compiler")
    backend, reason = choose(CPU, "auto")
    assert backend == "sdpa" and "no-such-compiler did not run" in reason and "Install gcc" in reason


def test_the_op_matches_its_fake_and_takes_what_torch_takes():
    compiler()
    x = make_inputs(20, 33, 8, "bool")
    torch.library.opcheck(attention, (*x, "quench", False), test_utils=("test_schema", "test_faketensor"))
    shared = x._replace(k=x.k[:1], v=x.v[:1].half(), mask=torch.randn(1, 1, 1, 33).half())
    assert error(run(shared, "auto")[0], formula(shared)) < 1e-3
    few = make_inputs(1, 33, 8)
    assert run(few, "quench")[1:] == ("sdpa", "quench: fewer than 16 tokens are not worth rounding")
    assert run(x._replace(q=x.q[:, :, :0], mask=None), "quench")[0].shape == (2, 0, 4, 8)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: {"k": x.k[:, :, 1:]},
        lambda x: {"k": x.k[..., 1:]},
        lambda x: {"q": x.q[:, 1:]},
        lambda x: {"q": x.q[[0, 1, 1]]},
        lambda x: {"mask": torch.zeros(1, 1, 20, 32)},
        lambda x: {"mask": torch.zeros(1, 1, 20, 33, dtype=torch.int64)},
    ],
)
def test_inputs_that_do_not_fit_never_reach_a_kernel(change):
    x = make_inputs(20, 33, 8)
    with pytest.raises(RuntimeError, match="do not fit each other"):
        attention(*x._replace(**change(x)), "quench", False)


@pytest.mark.parametrize("backend", ["quench", "sdpa"])
@pytest.mark.parametrize("single", [(slice(1),), (slice(None), slice(1)), (slice(1), slice(1))])
@pytest.mark.parametrize("names", ["q", "k", "v", "qk", "kv"])
def test_what_sdpa_broadcasts_works(names, single, backend):
    compiler()
    whole = {name: torch.randn(2, 4, 40, 16, generator=torch.Generator().manual_seed(ord(name))) for name in "qkv"}
    given = [part[single] if name in names else part for name, part in whole.items()]
    expected = torch.nn.functional.scaled_dot_product_attention(*given).transpose(1, 2)
    assert error(attention(*given, None, None, backend, False), expected) < 0.02
    torch.library.opcheck(attention, (*given, None, None, backend, False), test_utils="test_faketensor")
