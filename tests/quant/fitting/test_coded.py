"""Merging a patch into a weight whose format came from another's file."""

import pytest
import torch

from comfyui_quench.kernels.formats import FORMATS
from comfyui_quench.kernels.spec import Spec
from comfyui_quench.quant.fit import fit, refit
from support import error

# The error of plain rounding of normal weights, with a tenth to spare.
ERRORS = {"Q2_K": 0.33, "Q3_K": 0.22, "Q4_K": 0.088, "Q5_K": 0.043, "Q6_K": 0.022, "MXFP8": 0.03, "FP8_E5M2": 0.058}
pytestmark = pytest.mark.parametrize("name", ERRORS)


def rounded(name, weight):
    return fit(weight, [Spec.of(FORMATS[name], tuple(weight.shape))])


def test_another_weight_is_rounded_as_well_as_from_scratch(name):
    first, second = torch.randn(64, 512) / 50, torch.randn(64, 512) / 10
    packed = rounded(name, first)
    merged = refit(second, packed, None)
    assert error(packed.decode(), first) < ERRORS[name] and merged.specs == packed.specs
    assert error(merged.decode(), second) < ERRORS[name]
    assert error(refit(second, packed, 1).decode(), second) < 2**0.5 * ERRORS[name]  # at worst all is stochastic


def test_no_patch_changes_nothing_and_a_weak_one_is_kept(name):
    packed = rounded(name, torch.randn(256, 1024) / 50)
    before = packed.decode()
    assert error(refit(before, packed, 1).decode(), before) < 1e-6
    delta = torch.randn_like(before) / 50 * ERRORS[name] / 5
    kept = ((refit(before + delta, packed, 1).decode() - before) * delta).sum() / delta.square().sum()
    assert 0.85 < kept < 1.1
