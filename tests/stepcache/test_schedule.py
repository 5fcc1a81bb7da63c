"""The step cache's rules, without ComfyUI."""

import math

import numpy as np
import pytest
import torch
from torch import nn

from comfyui_quench import QuenchError
from comfyui_quench.compile.blocks import denoiser_lists
from comfyui_quench.kernels.gpu.probe import out_of_memory
from comfyui_quench.stepcache.coefficients import COEFFICIENTS, rescaled
from comfyui_quench.stepcache.options import StepCacheOptions
from comfyui_quench.stepcache.passes import BlockStack
from comfyui_quench.stepcache.run import CacheRun
from comfyui_quench.stepcache.schedule import Schedule
from support import error


@pytest.mark.parametrize("polynomial", [each for pair in COEFFICIENTS.values() for each in pair])
def test_a_large_change_never_looks_small(polynomial):
    changes = np.linspace(0, 3, 601)
    values = np.array([rescaled(polynomial, change) for change in changes])
    assert (values >= 0).all() and (values[changes > 0.25] > 0.2).all()
    assert (values[changes > 0.03] >= np.maximum.accumulate(values[changes > 0.03]) / 2).all()
    assert rescaled(polynomial, math.nan) == rescaled(polynomial, math.inf) == math.inf
    assert rescaled(polynomial, 0.03) == pytest.approx(max(np.polyval(polynomial, 0.03), 0))


@pytest.mark.parametrize(
    "bad",
    [
        *({"threshold": value} for value in (-0.1, math.nan, math.inf, "0.2", True)),
        *({"max_skips": 0}, {"method": "magcache"}, {"coefficients": "sdxl"}, {"use_ret_steps": "maybe"}),
    ],
)
def test_bad_settings_are_named(bad):
    with pytest.raises(QuenchError, match=f"^{next(iter(bad))}: "):
        StepCacheOptions.parse(**bad)


def verdicts(sigmas, indicators, **options):
    schedule = Schedule(StepCacheOptions(**options), None, sigmas[-1])
    for sigma, indicator in zip(sigmas, indicators, strict=True):
        schedule.advance(sigma)
        schedule.decide("a", [indicator], float)
    return schedule.skipped


def test_the_steps_that_always_run():
    slow = [torch.full((2, 2), 1 + step / 1000) for step in range(10)]
    falling = list(range(10, 0, -1))
    assert verdicts(falling, slow) == [1, 2, 3, 5, 6, 7]
    assert verdicts(falling, slow, max_skips=1) == [1, 3, 5, 7]
    assert verdicts(falling, slow, use_ret_steps=True) == [5, 6, 7]
    assert verdicts([9, 8, 10, 7, 1], slow[:5]) == [1, 3], "a sampler that restarts goes up"
    assert verdicts(falling, slow[:1] * 10) == [], "a block that ignores the step is no guide"


def test_a_large_indicator_is_judged_by_a_part():
    start = torch.randn(1, 40_000, 128)
    pair = [start, start * 1.1, start]
    assert (verdicts([3, 2, 1], pair, threshold=0.11), verdicts([3, 2, 1], pair, threshold=0.09)) == ([1], [])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.calls = nn.Linear(8, 8), 0

    def forward(self, pair, sigma, *, stage, name):
        self.calls += 1
        return pair[0] + self.layer.bias * sigma * stage, pair[1] + name


class Unknown(nn.Module):
    """Its residual is linear in sigma. Its blocks take a tuple, and keywords that are no business of the cache."""

    def __init__(self, kind="plain"):
        super().__init__()
        self.tower, self.kind = nn.ModuleList(Block() for _ in range(4)), kind

    def forward(self, x, sigma):
        pair, seen, calls = (x, x[:, :2]), [], self.tower[2].calls
        for block in self.tower[: 3 if self.kind == "shrinks" and sigma < 0.75 else 4]:
            pair = block(pair, sigma, stage=2, name=1)
            seen.append(pair[0])
        if self.kind == "needs" and self.tower[2].calls == calls:
            raise KeyError("left by a block")
        if self.kind == "full" and self.tower[2].calls == calls and sigma == 1:
            raise torch.AcceleratorError("CUDA error: out of memory")
        return seen[2] if self.kind == "taps" else pair[0] + pair[1].sum()


@torch.no_grad()
def errors_of(network, **options):
    run = CacheRun(
        BlockStack(denoiser_lists(network)),
        Schedule(StepCacheOptions(threshold=9, **options), None, 0.3),
        out_of_memory,
    )
    errors = []
    for sigma in (1.0, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3):
        x = torch.randn(2, 3, 8)
        out = run.call(lambda x=x, sigma=sigma: network(x, sigma), x, sigma, ["a", "b"], None)
        errors.append(error(out, network(x, sigma)))
        if run.refusal:
            break
    return errors, run


def test_extrapolation_is_exact_on_a_line_and_reuse_is_not():
    errors, run = errors_of(Unknown())
    assert run.schedule.skipped == [1, 2, 3, 5, 6]
    assert max(errors[4:]) < 1e-6 < 1e-4 < min(errors[1:4])
    assert min(errors_of(Unknown(), extrapolate=False)[0][5:7]) > 1e-4


@pytest.mark.parametrize(("kind", "reason"), [("taps", "more of its blocks"), ("needs", "KeyError: 'left by a block'")])
def test_a_model_that_cannot_do_without_its_blocks_is_found_out_before_a_step_is_skipped(kind, reason):
    errors, run = errors_of(Unknown(kind))
    assert errors == [0] and reason in run.refusal


def test_a_step_that_takes_another_path_runs_after_all():
    errors, run = errors_of(Unknown("shrinks"))
    assert errors[3] == 0 and run.schedule.skipped == [1, 2, 5, 6]


def test_a_lack_of_memory_is_no_verdict_on_the_model():
    _, run = errors_of(Unknown("full"))
    assert run.refusal is None and run.schedule.skipped


class Flip(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.layer, self.factor = nn.Linear(8, 8), factor

    def forward(self, x):
        return x * self.factor


@pytest.mark.parametrize("factors", [(-1, 1, 1), (-1, -1, 1)])
@torch.no_grad()
def test_float16_blocks_may_add_more_than_its_range(factors):
    network = nn.Sequential(*map(Flip, factors))
    run = CacheRun(
        BlockStack(denoiser_lists(network)), Schedule(StepCacheOptions(threshold=9), None, 0.7), out_of_memory
    )
    for sigma in (1.0, 0.9, 0.8, 0.7):
        x = torch.full((1, 3, 7), 50000 + 640 * sigma, dtype=torch.float16)
        assert error(run.call(lambda x=x: network(x).float(), x, sigma, ["a"], None), network(x)) < 0.01
    assert run.schedule.skipped == [1, 2] and not run.refusal
