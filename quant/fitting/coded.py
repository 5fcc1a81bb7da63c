"""Round to integer codes whose scales and zero points are codes too, as GGUF's K types have them."""

from __future__ import annotations

import dataclasses

import torch

from ...kernels.encodings import encoding, value_range
from ...kernels.operands import TILE
from ...kernels.packing import pack
from ...kernels.reference import Backend
from ...kernels.spec import Segment, Spec
from .levels import dither_for, encode
from .segment import fit_segment


def fit_coded(
    weight: torch.Tensor, spec: Spec, name: str, rng: torch.Generator | None = None, previous: Segment | None = None
) -> Segment:
    """Like `fit_segment`, for a spec with no rotation or low-rank term. Scales are fitted as floats, and then coded."""
    step, parts = max(1, TILE // weight[0].numel()), []
    for start in range(0, len(weight), step):
        rows = weight[start : start + step]
        old = None if previous is None else previous.take(slice(start, start + step))
        old = old and Segment(old.spec, {key: plane.to(weight.device) for key, plane in old.planes.items()})
        parts.append(_fit_rows(rows, dataclasses.replace(spec, shape=(len(rows), *spec.shape[1:])), name, rng, old))
    return Segment(spec, {key: torch.cat([part[key] for part in parts]) for key in spec.planes})


def _fit_rows(
    weight: torch.Tensor, spec: Spec, name: str, rng: torch.Generator | None, previous: Segment | None
) -> dict[str, torch.Tensor]:
    kind, plain = encoding(spec.dtype), dataclasses.replace(spec, scale_dtype="float32")
    old = None if previous is None else previous.matrix
    before = old and Segment(plain, {key: getattr(old, key) for key in plain.planes})
    wanted = fit_segment(weight, plain, name, rng, before).planes
    scale, zero = wanted["scale"], wanted.get("zero")
    if zero is not None:  # coded zero points share their sign, so the levels must reach down to zero
        far = zero + scale * (2**kind.bits - 1)
        zero, high = torch.minimum(zero, far).clamp_max(0), torch.maximum(zero, far)
        scale = (high - zero) / (2**kind.bits - 1)
    planes = {"codes": wanted["codes"]}
    for key, outer, values in (("scale", "outer", scale), ("zero", "outer_zero", zero)):
        if values is not None:
            planes[key], planes[outer] = _coded(values, spec, None if previous is None else previous.planes[outer])
    found = Segment(spec, planes).matrix
    groups = spec.to_matrix(weight).to(torch.float32, copy=True).contiguous().unflatten(1, (-1, spec.group))
    dither = None
    if old is not None and rng is not None:
        dither = dither_for(groups - Backend(groups.device).decode(old, torch.float32).view(groups.shape), rng)
    scales = {key: getattr(found, key).unsqueeze(2) for key in plain.planes if key != "codes"}
    return planes | {"codes": encode(groups, scales, kind, dither)["codes"]}


def _coded(values: torch.Tensor, spec: Spec, old: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
    """Codes and outer scales for fp32 [N, G]. An `old` outer scale stays where its codes still reach."""
    kind, (low, high), (shape, dtype) = encoding(spec.scale_dtype), value_range(spec.scale_dtype), spec.planes["outer"]
    values = values.view(*shape, -1)

    def counts(outer: torch.Tensor) -> torch.Tensor:
        return (values / torch.where(outer == 0, torch.inf, outer.float())).round_()

    outer = (values.gather(2, values.abs().argmax(2, keepdim=True)) / high).to(dtype)
    if old is not None:
        steps = counts(old.unsqueeze(2))
        serves = ((steps >= low) & (steps <= high)).all(2) & (steps.abs().amax(2) > high / 2)
        outer = torch.where(serves.unsqueeze(2), old.unsqueeze(2), outer)
    codes = counts(outer).clamp_(low, high).flatten(1).add_(kind.offset).to(torch.int8).view(torch.uint8)
    return pack(codes, kind.bits), outer.squeeze(2)
