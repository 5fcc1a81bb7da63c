"""The attention op, the choice of its backend, and the other libraries' calls.

The card is simulated. So are SageAttention and FlashAttention, which need one: by functions with their signatures.
"""

import math
import sys
import types

import pytest
import torch
import torch.nn.functional as F

from comfyui_quench import QuenchError
from comfyui_quench.kernels import dispatch
from comfyui_quench.kernels.attention import choice
from comfyui_quench.kernels.attention.choice import choose, describe
from comfyui_quench.kernels.attention.kernel import sdpa
from comfyui_quench.kernels.attention.ops import Watch, attention, watching
from comfyui_quench.kernels.gpu.backend import GpuBackend
from comfyui_quench.kernels.gpu.card import Card
from comfyui_quench.kernels.gpu.probe import Problem
from support import error
from support.attention import formula, make_inputs
from support.cpu import CPU, compiler


def restart():
    choice._probe.cache_clear()
    choice._automatic.cache_clear()


@pytest.fixture(autouse=True)
def _undecided():
    restart()
    yield
    restart()


def run(x, backend, precise=False):
    with watching(CPU, watch := Watch({}, sdpa)):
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


@pytest.fixture
def card(monkeypatch, tmp_path):
    """The CPU poses as a card without Triton. Call it with the functions that are to be installed."""
    monkeypatch.setenv("QUENCH_CACHE_DIR", str(tmp_path))

    def install(sage=None, flash=None, arch="sm_86"):
        backend = GpuBackend(CPU, Card("simulated", arch), Problem("Triton is not installed", "Install it so"))
        monkeypatch.setattr(dispatch, "backend_for", lambda device: backend)
        monkeypatch.setitem(sys.modules, "sageattention", sage and types.SimpleNamespace(sageattn=sage))
        monkeypatch.setitem(sys.modules, "flash_attn", flash and types.SimpleNamespace(flash_attn_func=flash))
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
    for backend, message in refusals.items():
        with pytest.raises(QuenchError, match=message):
            choose(CPU, backend)
    assert choose(CPU, "auto") == ("sdpa", "quench cannot run: Triton is not installed. Install it so")
    card(sageattn, arch="sm_75")
    assert "from Ampere on" in dict(describe(CPU))["attention=sage"]


def test_auto_takes_the_fastest_once_and_remembers_it(card, monkeypatch, tmp_path):
    speeds = {"sageattention": 2.0, "flash_attn": 1.3}
    monkeypatch.setattr(choice, "_speedup", lambda device, kernel: speeds[kernel.name])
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
        lambda x: {"q": x.q[:1]},
        lambda x: {"mask": torch.zeros(1, 1, 20, 32)},
        lambda x: {"mask": torch.zeros(1, 1, 20, 33, dtype=torch.int64)},
    ],
)
def test_inputs_that_do_not_fit_never_reach_a_kernel(change):
    x = make_inputs(20, 33, 8)
    with pytest.raises(RuntimeError, match="do not fit each other"):
        attention(*x._replace(**change(x)), "quench", False)
