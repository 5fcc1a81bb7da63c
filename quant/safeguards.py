"""Find the layers where quantizing activations hurts, and what helps each of them.

The thresholds, like the budget's weights in sensitivity.py, were chosen on T5-small, a ViT and the demo's model. In
that UNet, nearly all the harm comes from the shortcut convolutions near the output.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import torch

from ..families import SHORTCUTS
from ..kernels.spec import Spec
from .formats import make_spec
from .patterns import matches
from .sensitivity import Probe
from .statistics import LayerStats

# In a file's settings, by the keys of weights: why they keep float activations, what else was done to them, and
# which were fitted with a calibration.
FLOAT_ACTIVATIONS, REMARKS = "float_activations", "remarks"
PROTECTED = "compensated"  # layers whose codes no LoRA is merged into. Released files have this key

OUTLIER = 3  # times the median channel's weights. Trained convolutions behind a norm stay near 2 or below
NOTICEABLE = 0.015  # relative error of a layer's output. Int8 activations with no outliers give about 0.008
HARMFUL = 0.03
_WORTH_IT = 0.8  # of the error that may be left, as a remedy costs a little time
_WIDEST_FACTOR = 100.0  # a channel that was silent in calibration may not be so in use


class Remedy(NamedTuple):
    spec: Spec
    smooth: torch.Tensor | None = None
    remark: str | None = None
    exempt: str | None = None  # why the layer keeps float activations


def conv_hazard(name: str, sizes: torch.Tensor) -> str | None:
    """Why a convolution with these `column_sizes` keeps float activations. It needs no calibration.

    Training gives large weights to channels that are faint but matter. A scale that is set by the loud channels rounds
    those away, and the weights amplify the noise.
    """
    if sizes.max() > OUTLIER:
        return f"it keeps float activations, as its weights amplify some channels over {OUTLIER} times"
    if any(matches(pattern, name) for pattern in SHORTCUTS):
        return "shortcut convolutions keep float activations, as they carry the residual stream"
    return None


def balance(sizes: torch.Tensor, stats: LayerStats | None) -> torch.Tensor:
    """Smoothing for a weight with these `column_sizes`: the one with the least expected error from both roundings.

    Without statistics, large columns are brought down to the median, which helps whatever their inputs are.
    """
    if stats is None:
        return sizes.clamp_min(1.0)
    inputs = stats.square.sqrt().clamp_min(torch.finfo(torch.float32).tiny)
    factors = (sizes / (inputs / inputs.median()).clamp_min(1e-6)).sqrt()
    return factors.clamp(1 / _WIDEST_FACTOR, _WIDEST_FACTOR)


def remedy_for(probe: Probe, spec: Spec, smoothing: Callable[[], torch.Tensor | None], may_rotate: bool) -> Remedy:
    """What the calibration's inputs say about int8 activations. `smoothing` gives None where it is not allowed.

    Activations are left alone while they cost much less than the weights do.
    """
    plain = Remedy(spec)
    if (noise := probe.activation_error(spec)) <= NOTICEABLE or noise <= (floor := probe.weight_error(spec)) / 2:
        return plain
    tried = [plain]
    if may_rotate and spec.kind == "linear" and not spec.hadamard:
        block = make_spec(spec.shape, spec.kind, spec.dtype, hadamard=True).hadamard
        tried += [Remedy(dataclasses.replace(spec, hadamard=block), None, "rotated")] if block else []
    if (smooth := smoothing()) is not None:
        for one in list(tried):
            remark = "smoothed and rotated" if one.remark else "smoothed"
            tried.append(Remedy(dataclasses.replace(one.spec, smooth=True), smooth, remark))
    best, total = plain, noise**2 + floor**2
    for one in tried[1:]:
        errors = probe.activation_error(one.spec, one.smooth), probe.weight_error(one.spec, one.smooth)
        if (both := errors[0] ** 2 + errors[1] ** 2) < total * _WORTH_IT**2:
            best, total, (noise, floor) = one, both, errors
    if best.remark:
        best = best._replace(remark=f"{best.remark}, as the calibration shows outliers in its input")
    if noise > max(HARMFUL, floor):
        return best._replace(exempt=f"it keeps float activations, as int8 ones cost over {HARMFUL:.0%} in calibration")
    return best
