"""Turn a float weight into codes and scales."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from ...errors import QuenchError
from ...kernels.encodings import Encoding, encoding
from ...kernels.hadamard import rotate
from ...kernels.reference import Backend
from ...kernels.spec import Segment, Spec
from ..statistics import LayerStats
from .gptq import gptq
from .levels import Dither, Scales, better_scales, dither_for, encode, plain_scales, rounded, stretched_scales
from .low_rank import alternate, leading_factors
from .search import ScaleSearch, column_importance, search_scales

EFFORTS = ("auto", "fast", "best")

_ROUNDS = {"auto": (4,), "best": (49, 16, 9, 1)}
_FEWER_ROUNDS = (16, 4, 1)  # for best beside a low-rank term or GPTQ, which spend the time better
_CLIP = 1.0  # in steps. Without statistics any weight may be the one that matters, so none is clipped further
_LONE = 6.0  # in deviations. Such a weight may meet a huge input, and round-to-nearest puts a level right on it
_CALIBRATED_CLIP = 4.0

# Weights rounded at a time. It bounds the scratch memory, and on a CPU keeps it in cache.
_CHUNK = {"cpu": 1 << 19}
_LARGE_CHUNK = 1 << 24
# A search holds about 25 numbers for each range that it tries on each group, beside three copies of the weights.
_MOST_TRIES = 1 << 21
SEARCH_BYTES = 1 << 29


def searches(dtype: str, effort: str) -> bool:
    """Whether scales are searched. Float codes have the same relative error at any scale, and so gain nothing."""
    kind = encoding(dtype)
    if kind.kind == "grid":
        return effort != "fast"
    return kind.integer and kind.bits <= {"fast": 0, "auto": 5, "best": 8}[effort]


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
    """`effort` says how hard scales are searched. With `stats`, of the unrotated input, GPTQ chooses the codes.

    With `previous` nothing is fitted: its low-rank term stays, and so do its scales where they still serve. Then with
    `rng`, `weight` is a patched copy of what `previous` decodes to; without, of the float weight that it was made from.
    """
    weight = checked(weight, spec, name, stats, effort)
    kind, dtype = encoding(spec.dtype), getattr(torch, spec.scale_dtype)
    stats = stats if previous is None and kind.kind != "codebook" else None
    search = None
    if previous is None and searches(spec.dtype, effort):
        rounds = _FEWER_ROUNDS if effort == "best" and (spec.rank or stats) else _ROUNDS[effort]
        search = ScaleSearch(rounds, _CLIP, _LONE) if stats is None else ScaleSearch(rounds, _CALIBRATED_CLIP)
    guessed = (search is not None and stats is None) or (previous is not None and rng is None)
    importance = _importance(weight, spec) if guessed else weight.new_empty(0)

    def choose(groups: torch.Tensor, importance: torch.Tensor) -> Scales:
        if search is None:
            return plain_scales(groups, kind, dtype)
        affordable = max(1, _MOST_TRIES // (groups.shape[1] * max(search.rounds)) // 16) * 16
        parts = groups.split(min(_rows_at_once(groups), affordable))
        found = [search_scales(part, importance, kind, dtype, search) for part in parts]
        return {key: torch.cat([each[key] for each in found]) for key in found[0]}

    planes = {key: weight.new_empty(shape, dtype=dtype) for key, (shape, dtype) in spec.planes.items()}
    if spec.rank:
        weight = rotate(weight, spec.hadamard).float()
        factors = (previous.planes["up"], previous.planes["down"]) if previous else leading_factors(weight, spec.rank)
        if search is not None and effort == "best" and stats is None:
            factors = alternate(weight, factors, _Trial(spec, importance))
        for key, factor in zip(("up", "down"), factors, strict=True):
            planes[key].copy_(factor)
        weight = torch.addmm(weight, planes["up"].float(), planes["down"].float(), alpha=-1)
    for rows, groups in chunks(weight, spec, 0 if spec.rank else spec.hadamard, whole=stats is not None):
        dither = None
        if previous is not None:
            scales, dither = _kept(groups, previous, rows, rng, importance)
        elif stats is not None:
            scales = gptq(groups.flatten(1), spec, stats, choose)
        else:
            scales = choose(groups, importance)
        for key, plane in encode(groups, scales, kind, dither).items():
            planes[key][rows] = plane
    return Segment(spec, planes)


def checked(weight: torch.Tensor, spec: Spec, name: str, stats: LayerStats | None, effort: str) -> torch.Tensor:
    """The weight as [dim 0, the rest], unless it cannot be fitted."""
    if effort not in EFFORTS:
        raise QuenchError(f"fit: unknown value {effort!r}. Choose one of {', '.join(EFFORTS)}.")
    weight = weight.flatten(1)
    if weight.element_size() == 1:
        weight = weight.float()
    if not all(extreme.isfinite() for extreme in torch.aminmax(weight)):
        raise QuenchError(
            f"{name} holds NaN or infinite weights, which would give a black image. The checkpoint or a LoRA is "
            "damaged, or overflowed in float16: download it again, or load it in another precision."
        )
    if stats is not None and stats.rows.shape[1] != spec.matrix_shape[1]:
        raise QuenchError(
            f"calibration: it was made for another model. {name} has {spec.matrix_shape[1]} inputs, and "
            f"{stats.rows.shape[1]} in the calibration. Calibrate this model, or disconnect the calibration."
        )
    return weight


def _importance(weight: torch.Tensor, spec: Spec) -> torch.Tensor:
    """[G, g]. A rotation mixes the columns, so that none stands out."""
    if spec.kind == "conv_transpose":
        return column_importance(weight.t()).view(-1, spec.group)
    power = weight.new_ones(weight.shape[1], dtype=torch.float32) if spec.hadamard else column_importance(weight)
    return spec.to_matrix(power[None]).reshape(-1, spec.group)


def _rows_at_once(weight: torch.Tensor, most: int = _LARGE_CHUNK) -> int:
    return max(1, _CHUNK.get(weight.device.type, most) // weight[0].numel() // 16) * 16


def chunks(
    weight: torch.Tensor, spec: Spec, hadamard: int, whole: bool = False, most: int = _LARGE_CHUNK
) -> Iterator[tuple[slice, torch.Tensor]]:
    """Rows of the matrix, each time as a new fp32 [N, G, g]."""
    whole = whole or spec.kind == "conv_transpose"  # its rows of codes run across dim 0
    step = len(weight) if whole else _rows_at_once(weight, most)
    for start in range(0, len(weight), step):
        matrix = spec.to_matrix(rotate(weight[start : start + step], hadamard))
        matrix = matrix.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        yield slice(start, start + len(matrix)), matrix.unflatten(1, (-1, spec.group))


def _kept(
    groups: torch.Tensor, previous: Segment, rows: slice, rng: torch.Generator | None, importance: torch.Tensor
) -> tuple[Scales, Dither | None]:
    old = previous.matrix.narrow(rows.start, rows.stop)
    kind: Encoding = old.encoding
    pairs = (("scale", old.scale), ("zero", old.zero))
    scales = {key: plane.to(groups.device).unsqueeze(2) for key, plane in pairs if plane is not None}
    table = plain_scales(groups, kind, old.scale.dtype) if kind.kind == "codebook" else None
    if rng is None:
        return table or better_scales(groups, importance, scales, kind), None
    moved = groups - Backend(old.codes.device).decode(old, torch.float32).to(groups.device).view(groups.shape)
    return table or stretched_scales(groups, moved, scales, kind), dither_for(moved, rng)


class _Trial:
    """A quick fit for `alternate`, which keeps its levels between calls."""

    def __init__(self, spec: Spec, importance: torch.Tensor) -> None:
        self.spec, self.importance = spec, importance
        self.scales: dict[int, Scales] = {}

    def __call__(self, rest: torch.Tensor, search: bool) -> torch.Tensor:
        spec, kind, quick = self.spec, encoding(self.spec.dtype), ScaleSearch(_ROUNDS["auto"], _CLIP, _LONE)
        for rows, groups in chunks(rest, spec, 0):
            if search:
                dtype = getattr(torch, spec.scale_dtype)
                self.scales[rows.start] = search_scales(groups, self.importance, kind, dtype, quick)
            error = groups.sub_(rounded(groups, self.scales[rows.start], kind)).flatten(1)
            rest[slice(None) if spec.kind == "conv_transpose" else rows] = spec.from_matrix(error)
        return rest
