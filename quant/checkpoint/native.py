"""Quench's own file format, as docs/file-format.md describes it. Every released format is permanent."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import os
import re
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

import torch

from ...errors import QuenchError
from ...kernels.encodings import W4A4, encoding
from ...kernels.floats import E4M3
from ...kernels.formats import CODED_SCALES, FORMATS
from ...kernels.spec import Segment, Spec, format_of, logical_shape
from ..packed import PackedWeight
from ..storage.atomic import new_file
from ..storage.tensorfile import (
    AGAIN,
    Shapes,
    Stored,
    checked_shape,
    dtype_name,
    parse_object,
    total_bytes,
    write_tensors,
)
from .entry import FLOAT_DTYPES, Contents, Entry, Hint, Item, Value, checked_weight, plain_items, savable
from .locate import Located, absolute
from .signposts import signposts, without_signposts

FORMAT_VERSION = 3
MAX_HADAMARD = 8192  # its matrix takes 256 MB

_PREFIX = "quench."
_VERSION = "quench.format_version"
_FLOATS = {dtype_name(dtype): dtype for dtype in FLOAT_DTYPES}
# Spelled out, so that a new field of Spec cannot change the format unnoticed.
_FIELDS = {
    "dtype": str, "kind": str, "shape": list, "group": int, "hadamard": int, "rank": int,
    "scale_dtype": str, "factor_dtype": str,
}  # fmt: skip
_SINCE_2: dict[str, object] = {"smooth": False, "block": 1, "algorithm": ""}  # left out where they have these values
_ALGORITHMS_OF_2 = ("FP8", "FP8_BLOCK_SCALES", "NVFP4", "W4A16_AWQ", "W4A8_AWQ", "W8A8_SQ_PER_CHANNEL")
_PLANE = re.compile(r".*weight\.\d+\.codes")

Progress = Callable[[int, int], None]


def is_native(found: Located) -> bool:
    return any(name.startswith(_PREFIX) for name in found.metadata) or any(map(_PLANE.fullmatch, found.tensors))


def save_checkpoint(
    path: str | os.PathLike[str],
    tensors: Mapping[str, Value | Entry],
    settings: Mapping[str, object] | None = None,
    *,
    produce: Callable[[str], Value] | None = None,
    metadata: Mapping[str, str] | None = None,
    config: Mapping[str, object] | None = None,
    progress: Progress | None = None,
) -> None:
    """Write one safetensors file, atomically. Raises AlreadyExists rather than overwrite.

    For each Entry in `tensors`, `produce(key)` is called once, in order, and its result is dropped once written.
    A PackedWeight that is given directly is recorded as standing for float32; an Entry can say otherwise.
    `settings` and `config` (a diffusers config.json) come back as the attributes of the same name.
    `progress(bytes done, bytes in all)` follows each tensor, and may raise to cancel.
    """
    target = absolute(path)
    entries = {key: value if isinstance(value, Entry) else Entry.of(value) for key, value in tensors.items()}
    records = {key: _record(entry) for key, entry in entries.items() if entry.packed}
    for key, record in records.items():
        _entry(record, f"{target}: {key}", FORMAT_VERSION)  # never write what could not be read back
    shapes = {name: shape for key, entry in entries.items() for name, shape in _shapes(key, entry).items()}
    size = total_bytes(shapes)
    if clash := next((key for key in entries if key not in records and _like_a_plane(key, records)), None):
        raise QuenchError(f"{target} cannot be written: {clash} is named like a packed weight's plane. Rename it.")
    header = {"format": "pt"} | {k: v for k, v in (metadata or {}).items() if not k.startswith(_PREFIX)}
    if not all(isinstance(value, str) for value in header.values()):
        raise QuenchError(f"{target} cannot be written: metadata values must be text.")
    empty, pointers = signposts(entries)
    header |= pointers | {_VERSION: str(FORMAT_VERSION)}
    for name, part in {"weights": records, "settings": settings, "config": config}.items():
        try:
            header[_PREFIX + name] = json.dumps(dict(part or {}), separators=(",", ":"))
        except (TypeError, ValueError) as error:
            raise QuenchError(f"{target} cannot be written: its {name} are not JSON ({error}).") from None

    def stream() -> Iterator[tuple[str, torch.Tensor]]:
        yield from ((name, torch.empty(shape, dtype=dtype, device="cpu")) for name, (shape, dtype) in empty.items())
        done = 0
        for key, value in tensors.items():
            if isinstance(value, Entry):
                if produce is None:
                    raise QuenchError(f"{key} is an Entry, so save_checkpoint needs `produce`.")
                value = produce(key)
            if Entry.of(value).specs != entries[key].specs:
                raise QuenchError(f"{key} is stored as {Entry.of(value).specs}, not as {entries[key].specs}.")
            planes = value.planes if isinstance(value, PackedWeight) else [savable(value, key)]
            yield from zip(_shapes(key, entries[key]), planes, strict=True)
            del value, planes
            done += entries[key].nbytes
            if progress:
                progress(done, size)

    with new_file(target, size) as file:
        write_tensors(file, {**shapes, **empty}, header, stream())


def read_native(found: Located, hints: Mapping[str, Hint]) -> Contents:
    path, version = found.path, found.metadata.get(_VERSION)
    if version is None:
        raise QuenchError(f"{path} has Quench's tensors, but another tool removed their metadata. Use the original.")
    if version not in map(str, range(1, FORMAT_VERSION + 1)):
        raise QuenchError(
            f"{path} has format version {version:.20}, and this Quench reads up to version {FORMAT_VERSION}. "
            "Update Quench to load a newer format."
        )
    records, settings, config = (
        parse_object(found.metadata.get(_PREFIX + name, "{}"), f"{_PREFIX}{name} in {path}")
        for name in ("weights", "settings", "config")
    )
    (rest, metadata), items = without_signposts(found), {}
    for key, record in records.items():
        what = f"{path}: {key:.200}"
        entry, planes = _entry(record, what, int(version)), []
        for name, needed in _shapes(key, entry).items():
            plane = rest.pop(name, None)
            if plane is None or (plane.shape, plane.dtype) != needed:
                state = "is missing" if plane is None else f"is {(plane.shape, plane.dtype)}"
                raise QuenchError(f"{what} needs {name:.200} as {needed}, but it {state}. {AGAIN}")
            planes.append(plane)
        read = functools.partial(_read, entry.specs, planes, what)
        items[key] = _as_hinted(Item(entry, read), hints.get(key))
    for name in rest:
        if name in items or _like_a_plane(name, items):
            raise QuenchError(f"{path} holds the leftover tensor {name}, which its header does not explain. {AGAIN}")
    metadata = {name: value for name, value in metadata.items() if not name.startswith(_PREFIX)}
    return Contents("quench", plain_items(rest) | items, config, metadata, settings, version=int(version))


def _like_a_plane(name: str, packed: Container[str]) -> bool:
    return name.rsplit(".", 2)[0] in packed or bool(_PLANE.fullmatch(name))


def _as_hinted(item: Item, hint: Hint | None) -> Item:
    """`quench convert` has no architecture, and may have taken a layer for one of another kind."""
    entry, read = item
    if hint is None or hint.kind.replace("embedding", "linear") == entry.specs[0].kind:
        return item
    shape = hint.shape if math.prod(hint.shape) == math.prod(entry.shape) else entry.shape
    dense = dataclasses.replace(entry, shape=shape, specs=())
    return Item(dense, lambda: read().decode(entry.dtype).view(shape))  # type: ignore[union-attr]


def _read(specs: tuple[Spec, ...], planes: list[Stored], what: str) -> PackedWeight:
    stored = iter(planes)
    return checked_weight((Segment(spec, {name: next(stored).read() for name in spec.planes}) for spec in specs), what)


def _shapes(key: str, entry: Entry) -> Shapes:
    if not entry.packed:
        return {key: (tuple(entry.shape), entry.dtype)}
    return {f"{key}.{n}.{name}": plane for n, spec in enumerate(entry.specs) for name, plane in spec.planes.items()}


def _version(spec: Spec) -> int:
    """The first format that can hold it."""
    if spec.algorithm:
        return 2 if spec.algorithm in _ALGORITHMS_OF_2 else 3
    if spec.scale_dtype in CODED_SCALES or encoding(spec.dtype).kind == "grid" or spec.dtype == W4A4:
        return 3
    return 2 if spec.smooth else 1


def _record(entry: Entry) -> dict[str, object]:
    segments = [
        {name: kind(getattr(spec, name)) for name, kind in _FIELDS.items()}
        | {name: getattr(spec, name) for name, usual in _SINCE_2.items() if getattr(spec, name) != usual}
        for spec in entry.specs
    ]
    dtype = entry.dtype if entry.dtype in FLOAT_DTYPES else torch.float32
    return {"dtype": dtype_name(dtype), "matmul": bool(entry.matmul), "segments": segments}


def _has_fields(record: object, fields: Mapping[str, type]) -> bool:
    return isinstance(record, dict) and {name: type(value) for name, value in record.items()} == fields


def _entry(record: Any, what: str, version: int) -> Entry:
    if not _has_fields(record, {"dtype": str, "matmul": bool, "segments": list}) or record["dtype"] not in _FLOATS:
        raise QuenchError(f"{what} has an invalid description, {record!r:.200}. {AGAIN}")
    specs = tuple(_spec(segment, what, version) for segment in record["segments"])
    if len({(spec.kind, spec.shape[1:]) for spec in specs}) != 1 or (specs[0].kind == "conv_transpose" and specs[1:]):
        raise QuenchError(f"{what} has row segments that do not fit together. {AGAIN}")
    shape = checked_shape(list(logical_shape(specs)), what)
    names = "+".join(dict.fromkeys(spec.algorithm or spec.dtype for spec in specs))
    size = sum(total_bytes(spec.planes) for spec in specs)
    return Entry(shape, _FLOATS[record["dtype"]], specs, record["matmul"], size, names)


def _spec(record: Any, what: str, version: int) -> Spec:
    optional = _SINCE_2 if version >= 2 and isinstance(record, dict) else {}
    if not _has_fields(record, _FIELDS | {name: type(usual) for name, usual in optional.items() if name in record}):
        raise QuenchError(f"{what} has an invalid segment, {record!r:.200}. {AGAIN}")
    spec = Spec(**record | {"shape": checked_shape(record["shape"], what)})
    try:
        encoding(spec.dtype[:64])
    except KeyError:
        raise QuenchError(f"{what} has the unknown type {spec.dtype!r:.64}. Update Quench.") from None
    if spec.algorithm and (spec.algorithm not in FORMATS or FORMATS[spec.algorithm].activations is None):
        raise QuenchError(f"{what} has the unknown algorithm {spec.algorithm!r:.64}. Update Quench.")
    dims = {"linear": (2,), "conv": (3, 4, 5), "conv_transpose": (3, 4, 5)}.get(spec.kind, ())
    if len(spec.shape) not in dims or 0 in spec.shape:
        raise QuenchError(f"{what} cannot be a {spec.kind!r:.40} weight of shape {spec.shape}. {AGAIN}")
    block, columns = abs(spec.hadamard), spec.matrix_shape[1]
    channels = spec.shape[1] if spec.kind == "conv" else columns
    valid = {
        "group": spec.group > 0 and (channels % spec.group == 0 or spec.group == columns),
        "hadamard": not block
        or (2 <= block <= MAX_HADAMARD and block.bit_count() == 1 and math.prod(spec.shape[1:]) % block == 0),
        "rank": spec.rank >= 0,
        "scale_dtype": spec.group > 0 and _has_its_scales(spec),
        "factor_dtype": spec.factor_dtype in _FLOATS,
        "smooth": not spec.smooth or spec.kind != "conv_transpose",
        "block": spec.block == 1 or (spec.algorithm and spec.block == FORMATS[spec.algorithm].block),
        "algorithm": not spec.algorithm or _follows_algorithm(spec),
    }
    for name, fits in valid.items():
        if not fits:
            raise QuenchError(f"{what} of shape {spec.shape} cannot have the {name} {record[name]!r:.40}. {AGAIN}")
    if _version(spec) > version:
        raise QuenchError(f"{what} has a segment that format {version} does not have, {record!r:.200}. {AGAIN}")
    return spec


def _has_its_scales(spec: Spec) -> bool:
    """Coded scales come only as a named format has them."""
    form, columns = format_of(spec), spec.matrix_shape[1]
    if encoding(spec.dtype).kind == "grid":
        return spec.kind == "linear" and spec.scale_dtype in ("float32", E4M3)
    if form is None or form.scale_dtype not in CODED_SCALES:
        return spec.scale_dtype in _FLOATS
    return spec.scale_dtype == form.scale_dtype and columns % (spec.outer_group or 1) == 0


def _follows_algorithm(spec: Spec) -> bool:
    form = FORMATS[spec.algorithm]
    scales = spec.scale_dtype == form.scale_dtype or bool(form.smoothing)
    scales = scales and (form.scale_dtype not in CODED_SCALES or spec.group == form.group)
    codes = spec.dtype == form.dtype or (spec.dtype, form.dtype) == ("int4", W4A4)
    return codes and (spec.kind == "linear" or (spec.kind == "conv" and not form.rank)) and scales
