"""Turn a float weight into codes and scales."""

from __future__ import annotations

from collections.abc import Callable

import torch

from ...errors import QuenchError
from ...kernels.encodings import Encoding, encoding, value_range, value_table
from ...kernels.hadamard import rotate
from ...kernels.packing import pack
from ...kernels.reference import Backend
from ...kernels.spec import Segment, Spec
from ..statistics import LayerStats

EFFORTS = ("auto", "fast", "best")

# Weights rounded at a time. It bounds the scratch memory, and on a CPU keeps it in cache.
_CHUNK = {"cpu": 1 << 19}
_LARGE_CHUNK = 1 << 24

Dither = Callable[[torch.Tensor], torch.Tensor]  # from the size of a step to where in it each weight rounds up


def fit_segment(
    weight: torch.Tensor,
    spec: Spec,
    name: str,
    rng: torch.Generator | None = None,
    previous: Segment | None = None,
    *,
    effort: str = "fast",
    stats: LayerStats | None = None,
) -> Segment:
    weight = weight.flatten(1)
    if weight.element_size() == 1:
        weight = weight.float()
    if not all(extreme.isfinite() for extreme in torch.aminmax(weight)):
        raise QuenchError(
            f"{name} holds NaN or infinite weights, which would give a black image. The checkpoint or a LoRA is "
            "damaged, or overflowed in float16: download it again, or load it in another precision."
        )
    planes = {key: weight.new_empty(shape, dtype=dtype) for key, (shape, dtype) in spec.planes.items()}
    if spec.rank:
        weight = rotate(weight, spec.hadamard).float()
        factors = (previous.planes["up"], previous.planes["down"]) if previous else _low_rank(weight, spec.rank)
        for key, factor in zip(("up", "down"), factors, strict=True):
            planes[key].copy_(factor)
        weight = torch.addmm(weight, planes["up"].float(), planes["down"].float(), alpha=-1)
    whole = spec.kind == "conv_transpose"  # its rows of codes run across dim 0
    step = len(weight) if whole else max(1, _CHUNK.get(weight.device.type, _LARGE_CHUNK) // weight.shape[1])
    for start in range(0, len(weight), step):
        part = weight[start : start + step]
        matrix = spec.to_matrix(part if spec.rank else rotate(part, spec.hadamard))
        groups = matrix.to(torch.float32, copy=True, memory_format=torch.contiguous_format).unflatten(
            1, (-1, spec.group)
        )
        dither = None
        if previous is not None and rng is not None:
            old = Backend(previous.planes["codes"].device).decode(
                previous.matrix.narrow(start, start + len(matrix)), torch.float32
            )
            dither = _dither(groups - old.to(groups.device).view(groups.shape), rng)
        for key, plane in _round_groups(groups, encoding(spec.dtype), planes["scale"].dtype, dither).items():
            planes[key][start : start + len(matrix)] = plane
    return Segment(spec, planes)


def _low_rank(weight: torch.Tensor, rank: int) -> tuple[torch.Tensor, torch.Tensor]:
    """A randomized SVD with a generator of its own: it repeats exactly and leaves the user's seed alone."""
    size = weight.abs().amax().clamp_min(1e-30)
    probe = torch.randn(weight.shape[1], min(rank + 8, *weight.shape), generator=torch.Generator().manual_seed(0))
    basis = probe.to(weight.device)
    for _ in range(4):
        basis = torch.linalg.qr(weight.t() @ torch.linalg.qr(weight @ basis / size).Q / size).Q
    left, values, right = torch.linalg.svd(weight @ basis / size, full_matrices=False)
    root = (values[:rank] * size).sqrt()
    return left[:, :rank] * root, root[:, None] * (right[:rank] @ basis.t())


def _dither(moved: torch.Tensor, rng: torch.Generator) -> Dither:
    def threshold(step: torch.Tensor) -> torch.Tensor:
        return torch.where(moved.abs() < step.abs(), torch.rand(moved.shape, generator=rng, device=moved.device), 0.5)

    return threshold


def _round_groups(
    groups: torch.Tensor, kind: Encoding, scale_dtype: torch.dtype, dither: Dither | None
) -> dict[str, torch.Tensor]:
    """Scales and codes for fp32 [N, G, g], which it overwrites."""
    low, high = groups.amin(2, keepdim=True), groups.amax(2, keepdim=True)
    top = value_range(kind.name)[1]
    planes = {}
    if kind.signed:
        planes["scale"] = (torch.maximum(high, -low) / top).to(scale_dtype)
    else:
        planes["zero"] = low.to(scale_dtype)
        groups -= planes["zero"]
        planes["scale"] = (high / top - planes["zero"].float() / top).to(scale_dtype)
    if kind.integer and kind.bits <= 2 and dither is None:
        _settle_levels(groups, planes, kind, top)
    scale = planes["scale"].float()
    groups /= torch.where(scale == 0, 1.0, scale)
    codes = (_float_codes if kind.kind in ("fp8", "minifloat") else _integer_codes)(groups, scale, kind, top, dither)
    if kind.kind == "codebook":  # only a patched checkpoint comes here: evenly spaced levels are a valid table
        planes = {"scale": planes["zero"] + scale * torch.arange(top + 1, device=scale.device)}
    return {"codes": pack(codes.flatten(1), kind.bits)} | {key: plane.squeeze(2) for key, plane in planes.items()}


def _settle_levels(groups: torch.Tensor, planes: dict[str, torch.Tensor], kind: Encoding, top: float) -> None:
    """With four levels or fewer, putting two on the extremes wastes them. Refit by least squares, in place."""
    scale, shift = planes["scale"].float(), torch.zeros_like(planes["scale"], dtype=torch.float32)
    for _ in range(4):
        codes = (
            ((groups - shift) / torch.where(scale == 0, 1.0, scale)).round_().clamp_(-top if kind.signed else 0, top)
        )
        middle = 0.0 if kind.signed else codes.mean(2, keepdim=True)
        codes -= middle
        spread = codes.square().sum(2, keepdim=True)
        scale = torch.where(spread > 0, (codes * groups).sum(2, keepdim=True) / spread, scale)
        shift = shift if kind.signed else groups.mean(2, keepdim=True) - scale * middle
    planes["scale"] = scale.to(planes["scale"].dtype)
    if not kind.signed:
        zero = (planes["zero"] + shift).to(planes["zero"].dtype)
        groups -= zero.float() - planes["zero"].float()
        planes["zero"] = zero


def _integer_codes(
    values: torch.Tensor, scale: torch.Tensor, kind: Encoding, top: float, dither: Dither | None
) -> torch.Tensor:
    values = values.round_() if dither is None else values.add_(dither(scale)).floor_()
    values.clamp_(-top if kind.signed else 0, top)
    if kind.name == "int8":
        return values.to(torch.int8).view(torch.uint8)
    return (values.add_(kind.offset) if kind.offset else values).to(torch.uint8 if kind.bits <= 8 else torch.int32)


def _float_codes(
    values: torch.Tensor, scale: torch.Tensor, kind: Encoding, top: float, dither: Dither | None
) -> torch.Tensor:
    values.clamp_(-top, top)
    if kind.kind == "fp8" and dither is None and values.device.type != "mps":
        return values.to(getattr(torch, kind.name)).view(torch.uint8)
    # A stable sort puts code 0 first among the codes that read as zero, and only the first of equal levels is kept.
    levels, codes = value_table(kind.name, values.device).sort(stable=True)
    distinct = torch.cat([levels.new_ones(1, dtype=torch.bool), levels[1:] != levels[:-1]])
    levels, codes = levels[distinct], codes[distinct]
    above = torch.bucketize(values, levels).clamp_(1, len(levels) - 1)
    gap = levels[above] - levels[above - 1]
    downward = (values - levels[above - 1]) / gap <= (0.5 if dither is None else dither(gap * scale))
    return codes[above - downward.long()].int()
