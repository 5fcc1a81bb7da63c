"""The safetensors container.

The library, in the versions that ComfyUI allows, maps a whole file, which would count against RAM beside our copies.
It cannot read into a buffer that we have pinned, writes only what is all in memory at once, and does not say whether a
bad file is truncated, a web page or a Git LFS pointer. Here each tensor is read or written on its own.
"""

from __future__ import annotations

import json
import math
import os
import stat
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import torch

from ...errors import QuenchError
from ...limits import check_depth

MAX_JSON_BYTES = 100_000_000  # of a header or a config; the safetensors library has the same limit
MAX_TENSORS = 1_000_000
MAX_NAME = 1024
MAX_DIMS = 8
MAX_ELEMENTS = 2**36

_NAMES = {
    "BOOL": "bool", "U8": "uint8", "I8": "int8", "U16": "uint16", "I16": "int16", "U32": "uint32", "I32": "int32",
    "U64": "uint64", "I64": "int64", "F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64",
    "C64": "complex64", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz", "F8_E8M0": "float8_e8m0fnu",
}  # fmt: skip
_DTYPES: dict[str, torch.dtype] = {tag: getattr(torch, name) for tag, name in _NAMES.items()}
_TAGS = {dtype: tag for tag, dtype in _DTYPES.items()}

AGAIN = "Download or copy it again."
NO_PICKLE = "Quench never unpickles, as that can run code. Use the model's .safetensors version."

Shapes = Mapping[str, tuple[tuple[int, ...], torch.dtype]]


@dataclass(frozen=True)
class Stored:
    """Where a tensor lies on disk."""

    path: Path
    stamp: tuple[int, int]  # the file's size and time when its header was read
    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    def read(self, into: torch.Tensor | None = None) -> torch.Tensor:
        """`into` is a tensor of its shape and dtype, in RAM."""
        tensor = torch.empty(self.shape, dtype=self.dtype, device="cpu") if into is None else into
        with reading(self.path) as file:
            file.seek(self.offset)
            if stamp_of(file) != self.stamp or file.readinto(_bytes_of(tensor)) != self.nbytes:  # type: ignore[attr-defined]
                raise QuenchError(f"{self.path} changed while it was being read. Load it again.")
        return tensor


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@contextmanager
def reading(path: Path) -> Iterator[BinaryIO]:
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):  # opening a pipe would wait for ever
            raise QuenchError(f"{path} is not a regular file.")
        with open(path, "rb") as file:
            yield file
    except FileNotFoundError:
        raise QuenchError(f"{path} is {'a broken link' if path.is_symlink() else 'missing'}. {AGAIN}") from None
    except OSError as error:
        raise QuenchError(f"{path} cannot be read: {error.strerror or error}.") from error


def parse_object(text: str | bytes, what: object) -> dict[str, Any]:
    """A JSON object. From bytes, json itself recognises UTF-8, UTF-16 and UTF-32, with or without a BOM."""

    def unique(pairs: list[tuple[str, object]]) -> dict[str, object]:
        found: dict[str, object] = {}
        for key, value in pairs:
            if found.setdefault(key, value) is not value and found[key] != value:
                raise ValueError(f"{key!r} has two different values")
        return found

    try:
        parsed = json.loads(text, object_pairs_hook=unique)
        check_depth(parsed)
    except (ValueError, RecursionError) as error:
        raise QuenchError(f"{what} is not valid JSON: {error}. {AGAIN}") from None
    if not isinstance(parsed, dict):
        raise QuenchError(f"{what} must hold a JSON object, not {type(parsed).__name__}. {AGAIN}")
    return parsed


def read_json(path: Path) -> dict[str, Any]:
    with reading(path) as file:
        if stamp_of(file)[0] > MAX_JSON_BYTES:
            raise QuenchError(f"{path} is larger than the limit of {MAX_JSON_BYTES} bytes for a config.")
        data = file.read()
    refuse_placeholder(path, data)
    return parse_object(data, path)


def checked_shape(value: object, what: str) -> tuple[int, ...]:
    if not isinstance(value, list) or not all(type(size) is int and size >= 0 for size in value):
        raise QuenchError(f"{what} has the invalid shape {value!r:.80}. {AGAIN}")
    if len(value) > MAX_DIMS or math.prod(size or 1 for size in value) > MAX_ELEMENTS:
        raise QuenchError(
            f"{what} has the shape {value!r:.80}, beyond the limits of {MAX_DIMS} dimensions and "
            f"{MAX_ELEMENTS} elements. {AGAIN}"
        )
    return tuple(value)


def read_header(path: Path) -> tuple[dict[str, Stored], dict[str, str]]:
    """The tensors and the metadata of one file, checked against the limits and the file's real size."""
    with reading(path) as file:
        stamp, start = stamp_of(file), file.read(64)
        size, length = stamp[0], int.from_bytes(start[:8], "little")
        if size < 8 or length > min(MAX_JSON_BYTES, size - 8):
            raise QuenchError(f"{path} {_not_a_header(path, start, size, length)}")
        file.seek(8)
        header = parse_object(file.read(length), f"The header of {path}")
    metadata = header.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise QuenchError(f"The header of {path} has metadata that is not text. {AGAIN}")
    if len(header) > MAX_TENSORS:
        raise QuenchError(f"{path} lists {len(header)} tensors, beyond the limit of {MAX_TENSORS}.")
    tensors = {name: _stored(path, stamp, 8 + length, name, record) for name, record in header.items()}
    end = 8 + length
    for name, tensor in sorted(tensors.items(), key=lambda item: (item[1].offset, item[1].nbytes)):
        if tensor.offset != end:
            raise QuenchError(f"{path} is damaged: {name} overlaps another tensor or follows a gap. {AGAIN}")
        end += tensor.nbytes
    if end != size:
        cause = "is truncated" if size < end else "has data after its last tensor"
        raise QuenchError(f"{path} {cause}: it has {size} bytes, and its header describes {end}. {AGAIN}")
    return tensors, metadata


def _stored(path: Path, stamp: tuple[int, int], base: int, name: str, record: Any) -> Stored:
    if len(name) > MAX_NAME or not name.isprintable():
        raise QuenchError(f"{path}: the tensor name {name!r:.80} is not printable, or beyond {MAX_NAME} characters.")
    tag = record.get("dtype") if isinstance(record, dict) else None
    if not isinstance(tag, str) or tag not in _DTYPES:
        raise QuenchError(f"{path}: {name} has the unknown type {tag!r:.40}. Use a float version of the model.")
    shape, span = checked_shape(record.get("shape"), f"{path}: {name}"), record.get("data_offsets")
    size = math.prod(shape) * _DTYPES[tag].itemsize
    if not (isinstance(span, list) and [type(at) for at in span] == [int, int] and span[1] - span[0] == size):
        raise QuenchError(f"{path}: {name} needs {size} bytes, but its offsets are {span!r:.80}. {AGAIN}")
    return Stored(path, stamp, base + span[0], shape, _DTYPES[tag])


def refuse_placeholder(path: Path, start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise QuenchError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository.")
    if start[:64].lstrip().lower().startswith((b"<!doctype", b"<html")):
        raise QuenchError(f"{path} is a web page, not the file itself. Download it by its direct link.")


def _not_a_header(path: Path, start: bytes, size: int, length: int) -> str:
    refuse_placeholder(path, start)
    if start[8:9] == b"{" and length > MAX_JSON_BYTES:
        return f"claims a header of {length} bytes, beyond the limit of {MAX_JSON_BYTES}. {AGAIN}"
    if start[8:9] == b"{" or size <= 8:
        return f"is truncated: it has only {size} bytes. {AGAIN}"
    if start.startswith((b"PK\x03\x04", b"\x80")):
        return f"is a pickle or a zip archive. {NO_PICKLE}"
    return f"is {'a GGUF file, ' if start.startswith(b'GGUF') else ''}not a safetensors file."


def file_header(shapes: Shapes, metadata: Mapping[str, str]) -> tuple[bytes, dict[str, int]]:
    """The bytes that start a file, and each tensor's position. Wide types go first, so that all are aligned."""
    records: dict[str, Any] = {"__metadata__": dict(metadata)}
    end = 0
    for name, (shape, dtype) in sorted(shapes.items(), key=lambda item: -item[1][1].itemsize):
        if dtype not in _TAGS or name in records or len(name) > MAX_NAME or not name.isprintable():
            raise QuenchError(f"A safetensors file cannot hold a {dtype_name(dtype)} tensor named {name!r:.200}.")
        start, end = end, end + math.prod(shape) * dtype.itemsize
        records[name] = {"dtype": _TAGS[dtype], "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps(records, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_JSON_BYTES:
        raise QuenchError(f"The header would take {len(text)} bytes, beyond the limit of {MAX_JSON_BYTES}.")
    offsets = {name: 8 + len(text) + records[name]["data_offsets"][0] for name in shapes}
    return len(text).to_bytes(8, "little") + text, offsets


def total_bytes(shapes: Shapes) -> int:
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in shapes.values())


def write_tensors(
    file: BinaryIO, shapes: Shapes, metadata: Mapping[str, str], tensors: Iterable[tuple[str, torch.Tensor]]
) -> None:
    """Write `tensors` as they come, in any order. They must be exactly those that `shapes` announces."""
    header, offsets = file_header(shapes, metadata)
    file.write(header)
    for name, tensor in tensors:
        if name not in offsets or (tuple(tensor.shape), tensor.dtype) != shapes[name]:
            raise QuenchError(f"{name} is {tensor.dtype} {tuple(tensor.shape)}, but {shapes.get(name)} was announced.")
        if tensor.is_meta or hasattr(tensor, "__tensor_flatten__"):
            raise QuenchError(f"{name} holds no plain data to save. Load its weights first.")
        file.seek(offsets.pop(name))
        file.write(_bytes_of(tensor.detach().cpu().contiguous()))
        del tensor  # or it would stay alive while the next one is made
    if offsets:
        raise QuenchError(f"{next(iter(offsets))} was announced, but not written.")


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    # `view(-1)` would keep the odd stride that a contiguous tensor of one element may have.
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data


def stamp_of(file: BinaryIO) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns
