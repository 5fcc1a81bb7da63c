"""The formats of float codes whose scales follow a published rule, and NVFP4 fitted to a calibration."""

from __future__ import annotations

import dataclasses

import torch
import torch.nn.functional as F

from ...kernels import floats
from ...kernels.encodings import encoding
from ...kernels.formats import FORMATS
from ...kernels.hadamard import rotate
from ...kernels.packing import pack
from ...kernels.reference import Backend
from ...kernels.spec import Segment, Spec
from ..fitting.gptq import gptq
from ..fitting.levels import Scales
from ..fitting.low_rank import leading_factors
from ..fitting.segment import fit_segment
from ..statistics import LayerStats

_CHUNK = {"cpu": 1 << 18}  # weights rounded at a time
_LARGE_CHUNK = 1 << 24
_PEAKS = (6.0, 6.6, 5.4, 4.0, 4.4)  # the values that a group's largest weight may get before it is rounded


def fit_scaled_floats(
    weight: torch.Tensor, spec: Spec, name: str, rng: torch.Generator | None = None, previous: Segment | None = None
) -> Segment:
    """Like `fit_segment`. With `previous`, its scales stay where they still cover the weights."""
    if not all(extreme.isfinite() for extreme in torch.aminmax(weight)):
        fit_segment(weight, spec, name)  # raises, in the words that every type uses
    weight, planes = rotate(weight.flatten(1), spec.hadamard), {}
    if spec.rank:
        factors = (
            (previous.planes["up"], previous.planes["down"]) if previous else leading_factors(weight.float(), spec.rank)
        )
        for key, factor in zip(("up", "down"), factors, strict=True):
            planes[key] = factor.to(weight.device, spec.planes[key][1]).contiguous()
        weight = torch.addmm(weight.float(), planes["up"].float(), planes["down"].float(), alpha=-1)
    matrix = spec.to_matrix(weight)
    step = max(1, _CHUNK.get(weight.device.type, _LARGE_CHUNK) // matrix.shape[1])
    parts = [part.unflatten(1, (-1, spec.group)) for part in matrix.split(step)]
    peaks = torch.cat([part.float().abs().amax(2) for part in parts])
    planes |= _scales(peaks, spec, previous)
    planes["codes"] = weight.new_empty(spec.planes["codes"][0], dtype=torch.uint8)
    segment = Segment(spec, {key: planes[key] for key in spec.planes})
    scales, old = segment.matrix.scale, None if previous is None or rng is None else previous.matrix
    for start, part in zip(range(0, len(matrix), step), parts, strict=True):
        scale = scales[start : start + step, :, None]
        values, noise = floats.over(part.float(), scale), None
        if old is not None:
            before = Backend(old.codes.device).decode(old.narrow(start, start + step), torch.float32)
            moved = (part - before.to(part.device).view(part.shape)).abs()
            noise = torch.rand(part.shape, generator=rng, device=part.device).sub_(0.5)
            noise *= (moved > 0) & (moved < floats.step_at(values, spec.dtype) * scale)
        codes = floats.encode(values, spec.dtype, noise).flatten(1)
        planes["codes"][start : start + step] = pack(codes, encoding(spec.dtype).bits)
    return segment


def fit_nvfp4(weight: torch.Tensor, spec: Spec, stats: LayerStats) -> Segment:
    """With GPTQ, a search for each scale, and an outer scale for each row."""
    matrix = rotate(weight, spec.hadamard).to(torch.float32, copy=True)
    outer = floats.nvfp4_outer(2 * matrix.abs().amax(1, keepdim=True))  # GPTQ may raise the largest weight
    peaks = matrix.new_tensor(_PEAKS)[:, None, None, None]

    def coded(scale: torch.Tensor) -> torch.Tensor:
        return floats.encode(scale / outer[:, None], floats.E4M3)

    def choose(groups: torch.Tensor, importance: torch.Tensor) -> Scales:
        scales = floats.values_of(coded(groups.abs().amax(2, keepdim=True) / peaks), floats.E4M3) * outer[:, None]
        errors = floats.nearest_e2m1_(floats.over(groups, scales)).mul_(scales).sub_(groups).div_(outer[:, None])
        return {"scale": scales.gather(0, errors.square_().mul_(importance).sum(3, keepdim=True).argmin(0)[None])[0]}

    scale = gptq(matrix, dataclasses.replace(spec, scale_dtype="float32"), stats, choose)["scale"]
    step = max(1, _LARGE_CHUNK // matrix.shape[1])
    parts = zip(matrix.unflatten(1, (-1, spec.group)).split(step), scale.split(step), strict=True)
    codes = torch.cat([pack(floats.encode(floats.over(*part), spec.dtype).flatten(1), 4) for part in parts])
    return Segment(spec, {"codes": codes, "scale": coded(scale)[..., 0], "outer": outer})


def _scales(peaks: torch.Tensor, spec: Spec, previous: Segment | None) -> dict[str, torch.Tensor]:
    """From the largest magnitude of each row's groups. A scale for the whole tensor is stored once for each row."""

    def covering(key: str, scale: torch.Tensor) -> torch.Tensor:
        return scale.contiguous() if previous is None else torch.maximum(scale, previous.planes[key].to(scale.device))

    form = FORMATS[spec.algorithm]
    if form.block > 1:
        repeats = max(1, form.group // spec.group) if previous is None else 1
        blocks = F.max_pool2d(peaks[None], (spec.block, repeats), ceil_mode=True)[0]
        blocks = blocks.repeat_interleave(repeats, 1)[:, : peaks.shape[1]]
        return {"scale": covering("scale", blocks / floats.largest(spec.dtype))}
    if form.scale_dtype == floats.E8M0:  # the next power of two
        exponents = ((peaks / floats.largest(spec.dtype)).view(torch.int32) + (2**23 - 1)) >> 23
        return {"scale": covering("scale", exponents.clamp_(1, 254).to(torch.uint8))}
    peak = peaks.amax().expand(len(peaks), 1) if previous is None else peaks.amax(1, keepdim=True)
    if "outer" not in spec.planes:
        return {"scale": covering("scale", peak.expand_as(peaks) / floats.largest(spec.dtype))}
    outer = covering("outer", floats.nvfp4_outer(peak))
    return {"scale": floats.nvfp4_scales(peaks, outer), "outer": outer}
