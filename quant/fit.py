"""Turn a float weight into a packed one."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypedDict

import torch

from ..errors import QuenchError
from ..kernels.algorithms import TABLE
from ..kernels.encodings import encoding
from ..kernels.formats import CODED_SCALES
from ..kernels.spec import Segment, Spec
from .algorithms import algorithm_spec, smoothing, uncalibrated
from .algorithms.scaled_floats import fit_nvfp4, fit_scaled_floats
from .fitting.coded import fit_coded
from .fitting.grid import fit_grid
from .fitting.low_rank import leading_factors
from .fitting.segment import checked, fit_segment
from .formats import make_spec, rotated
from .packed import PackedWeight
from .statistics import LayerStats

if TYPE_CHECKING:
    from typing_extensions import Unpack


class _FitSearch(TypedDict, total=False):
    effort: str
    stats: LayerStats | None


@torch.no_grad()
def fit(
    weight: torch.Tensor,
    specs: Sequence[Spec],
    name: str = "weight",
    *,
    effort: str = "fast",
    stats: LayerStats | None = None,
    smooth: torch.Tensor | None = None,
) -> PackedWeight:
    """Round `weight` on its own device, one segment for each spec.

    A spec with `smooth` takes the one given, or else derives it from `stats`, which describe the input as it arrives.
    With `fast`, an algorithm is as published. Other efforts also fit integer codes, and smooth with caution.
    """
    segments = []
    for part, spec in zip(weight.detach().split([spec.shape[0] for spec in specs]), specs, strict=True):
        part = part.float() if part.element_size() == 1 else part
        factors = _smoothing(part, spec, name, effort, stats, smooth) if spec.smooth else None
        seen = stats if stats is None or factors is None else stats.scaled(factors)
        seen = None if spec.algorithm and not spec.plain_factors and effort == "fast" else seen
        segments.append(_quantize(part, spec, name, factors, effort=effort, stats=seen))
    return PackedWeight(tuple(segments))


@torch.no_grad()
def refit(weight: torch.Tensor, previous: PackedWeight, seed: int | None, name: str = "weight") -> PackedWeight:
    """Round a patched copy of `previous` again, at the same size and with the same low-rank term and smoothing.

    A weight that moved by less than a step is rounded stochastically, as rounding to nearest would erase the change.
    One that moved further is rounded to nearest, which has half the noise. Without a seed, all are.
    """
    if weight.shape != previous.shape:  # some LoRAs add input channels
        first, shape = previous.specs[0], tuple(weight.shape)
        if first.algorithm in TABLE or first.plain_factors:
            return fit(weight, [algorithm_spec(first.algorithm, shape, first.kind, calibrated=False)[0]], name)
        spec = make_spec(shape, first.kind, first.dtype)
        return fit(weight, [rotated(spec) if first.hadamard else spec], name)
    rng, segments = None if seed is None else torch.Generator(weight.device).manual_seed(seed), []
    for part, old in zip(weight.detach().split([s.shape[0] for s in previous.specs]), previous.segments, strict=True):
        smooth = old.planes["smooth"].to(weight.device) if old.spec.smooth else None
        segments.append(_quantize(part, old.spec, name, smooth, rng, old))
    return PackedWeight(tuple(segments))


def _smoothing(
    weight: torch.Tensor, spec: Spec, name: str, effort: str, stats: LayerStats | None, smooth: torch.Tensor | None
) -> torch.Tensor:
    if smooth is None:
        if stats is None:
            raise uncalibrated(spec.algorithm or "SmoothQuant")
        if len(stats.peak) != spec.shape[1] or not stats.peak.isfinite().all():
            raise QuenchError(f"The calibration of {name} is for another model, or overflowed. Calibrate again.")
        return smoothing.derive(weight, spec, stats, name, effort)
    if smooth.shape != spec.shape[1:2] or not (smooth.isfinite() & (smooth > 0)).all():
        raise QuenchError(f"{name} needs {spec.shape[1]} positive, finite smoothing factors.")
    return smooth.to(weight.device, torch.float32).contiguous()


def _quantize(
    weight: torch.Tensor,
    spec: Spec,
    name: str,
    smooth: torch.Tensor | None,
    rng: torch.Generator | None = None,
    previous: Segment | None = None,
    **search: Unpack[_FitSearch],
) -> Segment:
    if spec.rank and spec.plain_factors:
        weight = checked(weight, spec, name, None, "fast").float()
        factors = _plain_factors(weight, spec, smooth, previous)
        rest = torch.addmm(weight, factors["up"].float(), factors["down"].float(), alpha=-1)
        del weight
        quantized = _quantize(rest, dataclasses.replace(spec, rank=0), name, smooth, rng, previous, **search)
        return Segment(spec, {**quantized.planes, **factors})
    bare, stats = dataclasses.replace(spec, smooth=False), search.get("stats")
    weight = weight if smooth is None else smoothing.divided(weight, smooth)
    scaled_floats = spec.algorithm and not encoding(spec.dtype).integer
    if scaled_floats and spec.plain_factors and stats is not None:
        planes = fit_nvfp4(weight, bare, stats).planes
    elif scaled_floats:
        planes = fit_scaled_floats(weight, bare, name, rng, previous).planes
    elif encoding(spec.dtype).kind == "grid":
        planes = fit_grid(weight, bare, name, rng, previous, **search).planes
    elif spec.scale_dtype in CODED_SCALES and encoding(spec.dtype).integer:
        planes = fit_coded(weight, bare, name, rng, previous).planes
    else:
        planes = fit_segment(weight, bare, name, rng, previous, **search).planes
    return Segment(spec, planes if smooth is None else {**planes, "smooth": smooth})


def _plain_factors(
    weight: torch.Tensor, spec: Spec, smooth: torch.Tensor | None, previous: Segment | None
) -> dict[str, torch.Tensor]:
    """Those that take the most out of the smoothed weight, by which the noise of the activations is multiplied."""
    if previous is not None:
        return {key: previous.planes[key].to(weight.device) for key in ("up", "down")}
    up, down = leading_factors(weight if smooth is None else weight / smooth, spec.rank)
    factors = {"up": up, "down": down if smooth is None else down * smooth}
    return {key: factor.to(spec.planes[key][1]).contiguous() for key, factor in factors.items()}
