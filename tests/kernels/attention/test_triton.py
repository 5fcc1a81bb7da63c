"""The Triton attention kernel: run on the GPU or in the interpreter, and compiled for cards that are absent."""

import math
import re
from unittest import mock

import pytest
import torch

from comfyui_quench.kernels.attention.choice import probe
from comfyui_quench.kernels.attention.kernel import Declined
from comfyui_quench.kernels.attention.ops import AttentionWatch, attention, watching
from comfyui_quench.kernels.gpu.card import Card
from support.attention import MASKS, formula, make_inputs
from support.gpu import DEVICE, REAL, assert_close, needs_triton, on_device
from support.gpu_targets import META, TARGETS, compiling, empty

pytestmark = needs_triton
CARD = Card.of(DEVICE) if REAL else Card("simulated", "sm_89")


def attend(x, tile=0, half_sums=True):
    from comfyui_quench.kernels.attention import flash

    return flash.attend(x, flash.tiles_for(CARD)[tile], half_sums and bool(CARD.sm)).cpu()


def small(mask="none", dtype=torch.float16, width=64, **options):
    return make_inputs(70, 139, width, mask, dtype, device=DEVICE, **{"heads": (1, 1), "batches": 1} | options)


@pytest.mark.parametrize("mask", MASKS)
@on_device
def test_masks_grouped_heads_and_odd_lengths(mask):
    index = MASKS.index(mask)
    dtype, heads = (torch.float16, torch.bfloat16)[index // 2 % 2], (4, 2) if "head" in mask or not index else (2, 1)
    x = small(mask, dtype, (128, 40, 96)[index % 3], heads=heads, batches=2)
    before = [part.clone() for part in x[:3]]
    assert_close(attend(x, tile=index % 2 - 1, half_sums=index % 2 == 0), formula(x), 0.012)
    assert all(map(torch.equal, before, x))


@on_device
def test_offsets_and_values_beyond_float16_cost_nothing():
    """What breaks other int8 attention on Qwen-Image."""
    x = small(dtype=torch.bfloat16)
    for case in (x._replace(k=x.k + 40), x._replace(q=x.q + 8), x._replace(v=x.v * 1e7), x._replace(v=x.v * 1e-9)):
        assert_close(attend(case), formula(case), 0.012)
    flat = x._replace(q=x.q * 0, v=torch.full_like(x.v, 6e4))  # the largest sums
    assert_close(attend(flat, tile=-1), formula(flat), 0.004)
    assert not attend(x._replace(v=x.v * 0)).any()
    lowest = x._replace(mask=x.q.new_full((1, 1, 1, 139), torch.finfo(torch.bfloat16).min))
    assert_close(attend(lowest), formula(lowest), 0.004)


@pytest.mark.parametrize("part", range(4))
@on_device
def test_a_nan_is_never_rounded_away(part):
    for bad in (math.nan, math.inf):
        x = small("full")
        x[part][0, 0, 7, 5] = bad
        assert not attend(x, tile=-1)[0, 7].isfinite().all()


@on_device
def test_the_kernel_adds_up_its_results_for_the_watch():
    from comfyui_quench.kernels.attention import flash

    x, checksum = small(width=40), torch.zeros((), device=DEVICE)
    apply = flash.prepare(x, flash.tiles_for(CARD)[0], False, checksum)
    other = small(width=40)
    other.v.add_(1)
    assert_close(apply(other).cpu(), formula(other), 0.012)
    assert float(checksum) == pytest.approx(float(formula(other).sum()), rel=0.005)
    x.v[0, 0, 7, 5] = math.nan
    apply(x)
    assert checksum.isnan()


@pytest.mark.slow
@on_device
def test_a_variant_runs_only_after_it_has_passed_on_the_device():
    from comfyui_quench.kernels.attention import flash, gpu

    x, right = make_inputs(256, 260, 64, "bool", torch.float16, (1, 1), 1, device=DEVICE), flash.prepare
    with mock.patch.object(flash, "tiles_for", lambda card: [flash.AttentionTile(128, 64, 8, 1)]):
        with mock.patch.object(flash, "prepare", lambda x, **options: right(x._replace(mask=None), **options)):
            broken = gpu.TritonAttention(DEVICE, Card("broken", CARD.arch))
        with pytest.raises(Declined, match="differs from the reference"):
            broken(x)
        assert_close(gpu.TritonAttention(DEVICE, CARD)(x).cpu(), formula(x), 0.012)


@on_device
def test_what_it_declines_is_named():
    from comfyui_quench.kernels.attention.gpu import TritonAttention

    kernel, x = TritonAttention(DEVICE, CARD), small()
    cases = {
        "not float32": small(dtype=torch.float32),
        "up to 128 wide, not 160": small(width=160),
        "values only as wide": x._replace(v=x.v[..., :32]),
        "fewer than 256 tokens": x,
    }
    for reason, case in cases.items():
        assert reason in kernel.refusal(case)


def compile_for(arch, queries, keys, width, mask=None):
    from comfyui_quench.kernels.attention import flash
    from comfyui_quench.kernels.attention.kernel import Inputs

    card = Card("simulated", arch)
    q, k, v = (empty(2, tokens, 24, width).transpose(1, 2) for tokens in (queries, keys, keys))
    for tile in flash.tiles_for(card):
        out = flash.attend(Inputs(q, k, v, mask, 0.1), tile, flash.sums_in_half(card))
        assert out.device == META
    return len(flash.tiles_for(card))


@pytest.mark.parametrize(
    "arch",
    [pytest.param(a, marks=[] if a == "sm_89" else pytest.mark.slow) for a, target in TARGETS.items() if target.half],
)
def test_every_tile_compiles_to_matrix_instructions_and_fits(arch):
    with compiling(arch) as (_, built):
        count = compile_for(arch, 4608, 4608, 128)
        compile_for(arch, 4133, 517, 128)  # another prompt or size builds nothing
        assert len(built) == 2 + count
        for one in built:
            assert one.kernel.metadata.shared <= TARGETS[arch].shared, one.constants
            assert one.resources()[1] == 0, f"{one.constants} spills"
        for one in built[2:]:
            assert re.search(f"{TARGETS[arch].int8}|{TARGETS['sm_80'].int8}", one.code)
            if arch in ("sm_80", "sm_86", "sm_89", "sm_120"):  # a row of scores stays in one warp's registers
                assert re.findall(r"nvidia_mma<.*warpsPerCTA = (\[.*?\])", one.kernel.asm["ttgir"]) == ["[8, 1]"]
            assert re.search(r"mma\S+f16|v_(wmma|mfma)_f32\S+f16", one.code)
            assert bool(re.search(r"mma\S+\.f16\.f16\.f16\.f16", one.code)) == (arch in ("sm_86", "sm_89", "sm_120"))


@pytest.mark.slow
def test_masks_and_narrow_heads_compile(arch="sm_86"):
    with compiling(arch) as (_, built):
        count = compile_for(arch, 4133, 517, 40, empty(1, 1, 4133, 517))
        compile_for(arch, 4133, 517, 64, empty(2, 1, 1, 517, dtype=torch.bool))
    assert len(built) == 4 + 2 * count and all(one.kernel.metadata.shared <= TARGETS[arch].shared for one in built)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["auto", "quench", "sage", "flash", "kitchen"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_backend_at_full_size_waits_for_nothing_and_can_be_captured(backend, dtype):
    if backend != "auto" and (problem := probe(DEVICE, backend).problem):
        assert backend != "quench" or not CARD.matrix_cores, problem
        pytest.skip(problem)
    x, watch = make_inputs(4133, 4133, 128, dtype=dtype, batches=1, device=DEVICE), AttentionWatch({})
    graph = torch.cuda.CUDAGraph()
    with watching(DEVICE, watch) as checksum:
        out = attention(*x, backend, False)
        with torch.cuda.graph(graph):
            again = attention(*x, backend, False)
        graph.replay()
        assert torch.equal(again, out)
        assert_close(out.cpu(), formula(x), 0.08 if backend in ("sage", "kitchen") else 0.02)
        x.v.fill_(math.nan)
        graph.replay()
    assert checksum.isnan() and (backend == "auto" or [reason for _, reason in watch.ran] == [None])
