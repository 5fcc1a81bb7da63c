"""DoRA, LoKr and the host's other adapters as terms of a side branch (kernels/stack.py).

Only the form of a term is known here. Its values are read off the host's own merge into the decoded weight.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import comfy.lora
import torch
from comfy.weight_adapter import WeightAdapterBase

from ....kernels.stack import Term
from ..protocols import Patch

Tensor = torch.Tensor
Fields = dict[str, Any]  # an adapter's tensors, numbers and shapes, or None for those that it lacks

# What an adapter's `weights` hold, by the adapter's name in the host. Saved files have these names.
FIELDS = {
    "lora": ("up", "down", "alpha", "mid", "dora_scale", "reshape"),
    "loha": ("w1_a", "w1_b", "alpha", "w2_a", "w2_b", "t1", "t2", "dora_scale"),
    "lokr": ("w1", "w2", "alpha", "w1_a", "w1_b", "w2_a", "w2_b", "t2", "dora_scale"),
    "glora": ("a1", "a2", "b1", "b2", "alpha", "dora_scale"),
    "oft": ("blocks", "rescale", "alpha", "dora_scale"),
    "boft": ("blocks", "rescale", "alpha", "dora_scale"),
    "diff": ("diff",),
}
_OVERSAMPLING = 8  # directions beyond its rank, without which a sketch of a matrix is ill-conditioned


def parts_of(adapter: object) -> tuple[str, Fields]:
    """Its kind and its fields. Both are empty for a model merge, and for what another pack or a later host brings."""
    kind, values = "", tuple[object, ...]()
    if isinstance(adapter, WeightAdapterBase) and type(adapter).__module__.startswith("comfy.weight_adapter"):
        kind, values = adapter.name, adapter.weights
    elif isinstance(adapter, tuple) and (len(adapter) == 1 or (len(adapter) == 2 and isinstance(adapter[0], str))):
        kind, values = ("diff", adapter) if len(adapter) == 1 else adapter
    if len(values) != len(FIELDS.get(kind, [None])) or kind not in FIELDS:
        return "", {}
    return kind, dict(zip(FIELDS[kind], values, strict=True))


def terms_of(patch: Patch, shape: tuple[int, ...]) -> tuple[Term, ...] | None:
    """None if it can only be merged. With DoRA, a term that scales the weight comes first."""
    _, adapter, weight_strength, offset, function = patch
    (kind, fields), spans = parts_of(adapter), [range(shape[0]), range(math.prod(shape[1:]))]
    if not kind or weight_strength != 1.0 or fields.get("reshape") is not None:
        return None
    if offset is not None:
        if offset[0] >= (2 if len(shape) == 2 else 1) or offset[1] + offset[2] > shape[offset[0]]:
            return None
        spans[offset[0]] = range(offset[1], offset[1] + offset[2])
    rows, columns = spans
    size, dora = (len(rows), len(columns)), fields.get("dora_scale")
    sides = [fields[name] for name in ("diff", "up") if name in fields]
    if not all(isinstance(side, Tensor) and side.shape[:1] == size[:1] for side in sides):
        return None
    if kind == "lora" and fields["mid"] is None and fields["down"].flatten(1).shape[1] != size[1]:
        return None  # it is for another model: the host says so, and leaves it out
    dense = Term("dense", rows, columns, (size,))
    if function is not None or not (form := _form(kind, fields, *size, math.prod(shape[2:]))):
        return (dense,)
    terms = [Term(form[0], rows, columns, form[1])]
    if dora is not None:
        by_rows = len(dora) == len(rows)
        odd = dora.ndim != len(shape) or dora.numel() != dora.shape[not by_rows]
        if odd or form[0] == "rows" or not (by_rows or len(rows) == shape[0]):
            return (dense,)
        scales = (size[0], 1) if by_rows else (1, size[1])
        terms[0] = terms[0]._replace(shapes=(*form[1], scales)) if form[0] == "kronecker" else terms[0]
        terms.insert(0, Term("rows" if by_rows else "columns", rows, columns, ((*scales, 1) if by_rows else scales,)))
    partial = terms[0].kind == "rows" and len(columns) < math.prod(shape[1:])
    return (dense,) if partial or sum(map(math.prod, terms[-1].shapes)) >= math.prod(size) else tuple(terms)


def _form(
    kind: str, fields: Fields, rows: int, columns: int, taps: int
) -> tuple[Literal["kronecker", "rows", "low_rank"], tuple[tuple[int, ...], ...]] | None:
    """The kind and the shapes of the term that holds the adapter without its DoRA."""
    if kind == "lokr":
        left, right = (fields["w1_a"], fields["w1_b"]) if fields["w1"] is None else [fields["w1"]] * 2
        if left.ndim != 2 or rows % (down := len(left)) or columns % (across := right.shape[1]):
            return None
        return "kronecker", ((down, across), (rows // down, columns // across))
    if kind in ("oft", "boft"):  # each stage of a butterfly doubles the blocks
        block = fields["blocks"].shape[-1] * (2 ** (len(fields["blocks"]) - 1) if kind == "boft" else 1)
        rescale = fields["rescale"] if kind == "boft" else None
        if rows % block or (rescale is not None and (len(rescale), rescale.numel()) != (rows, rows)):
            return None
        return "rows", ((rows // block, block, block),)
    if kind == "lora":
        rank = fields["up"].shape[1]
    elif kind == "loha":
        rank = math.prod(len(fields[f"w{n}_b"]) for n in "12") if fields["t1"] is None else rows
    elif kind == "glora":  # the weight's own part is mixed over channels, tap by tap
        rank = min(fields["a1"].shape[:2]) * taps + min(fields["b1"].shape[:2])
    else:
        return None
    return "low_rank", ((rows, rank + _OVERSAMPLING), (rank + _OVERSAMPLING, columns))


def tensors_of(patches: Sequence[Patch], weight: Tensor) -> Iterator[list[Tensor]]:
    """For each term of each patch. `weight` is in fp32, and has the patches merged into it afterwards."""
    for patch in patches:
        strength, adapter, _, offset, function = patch
        *scaling, term = terms_of(patch, tuple(weight.shape)) or ()
        part = weight if offset is None else weight.narrow(*offset)
        merged = _merged(part, strength, adapter, function)
        if term.kind == "rows":  # what it makes of a column of identities is its blocks
            count, size, _ = term.shapes[0]
            eyes = torch.eye(size, device=weight.device).repeat(count, 1).view(-1, size, *[1] * (weight.ndim - 2))
            yield [(_merged(eyes, strength, adapter) - eyes).view(term.shapes[0])]
        elif not scaling:
            yield _factored((merged - part).flatten(1), term)
        else:  # the merge is (1 - strength) * part + scales * summed
            summed, dim = _merged(part, 1.0, _without_dora(adapter)).flatten(1), int(scaling[0].kind == "rows")
            scales = _multiples((merged - (1 - strength) * part).flatten(1), summed, dim)
            yield [(scales - strength).view(scaling[0].shapes[0])]
            change = summed - part.flatten(1)
            yield [*_factored(change, term), scales] if term.kind == "kronecker" else _factored(scales * change, term)
        part.copy_(merged)


def _merged(
    weight: Tensor, strength: float, adapter: object, function: Callable[[Tensor], Tensor] | None = None
) -> Tensor:
    copy = weight.clone(memory_format=torch.contiguous_format)
    return comfy.lora.calculate_weight([(strength, adapter, 1.0, None, function)], copy, "a quantized layer")


def _without_dora(adapter: WeightAdapterBase) -> WeightAdapterBase:
    return type(adapter)(adapter.loaded_keys, tuple((parts_of(adapter)[1] | {"dora_scale": None}).values()))


def _multiples(x: Tensor, of: Tensor, dim: int) -> Tensor:
    return (x * of).sum(dim, keepdim=True) / of.square().sum(dim, keepdim=True).clamp(min=torch.finfo(x.dtype).tiny)


def _factored(change: Tensor, term: Term) -> list[Tensor]:
    if term.kind == "low_rank":
        sketch = torch.randn(term.shapes[1], generator=torch.Generator().manual_seed(0)).to(change.device)
        up = torch.linalg.qr(change @ sketch.T).Q
        return [up, up.T @ change]
    if term.kind == "kronecker":  # every block is a multiple of the largest
        left, right = term.shapes[:2]
        blocks = change.reshape(left[0], right[0], left[1], right[1]).transpose(1, 2).reshape(math.prod(left), -1)
        largest = blocks.index_select(0, blocks.norm(dim=1).argmax()[None])
        return [_multiples(blocks, largest, 1).view(left), largest.view(right)]
    return [change]
