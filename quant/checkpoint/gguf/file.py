"""The GGUF container: its header through the `gguf` package, and its tensors as places on disk."""

from __future__ import annotations

import dataclasses
import math
import os
import re
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from ....errors import QuenchError
from ...storage.tensorfile import (
    AGAIN,
    MAX_NAME,
    MAX_TENSORS,
    Stored,
    checked_shape,
    reading,
    refuse_placeholder,
    stamp_of,
)

if TYPE_CHECKING:
    import numpy as np

MAGIC = b"GGUF"

_SPLIT = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)
_SHAPE = "comfy.gguf.orig_shape."  # of a tensor that was cut into rows of 256 to be quantized
_LONG = 64  # items, from which an array stays on disk until it is asked for


class GgufTensor(NamedTuple):
    name: str
    type: str  # such as Q4_K
    shape: tuple[int, ...]  # in torch's order
    data: Stored  # its bytes

    @property
    def what(self) -> str:
        return f"{self.data.path}: {self.name}"

    def bytes(self, start: int, stop: int) -> torch.Tensor:
        return dataclasses.replace(self.data, offset=self.data.offset + start, shape=(stop - start,)).read()


class _LongArray(NamedTuple):
    dtype: type[np.generic] | None  # None for strings
    length: int
    data: Stored

    def read(self) -> list[Any]:
        data = self.data.read().numpy()
        if self.dtype is not None:
            return data.view(self.dtype).tolist()
        view = data.data
        return [str(view[start:stop], "utf-8", "replace") for start, stop in _strings(view, 0, self.length)]


@dataclass(frozen=True)
class GgufFile:
    """It holds no data, no map and no open file."""

    files: tuple[Path, ...]  # several if it is split
    fields: dict[str, Any]
    tensors: dict[str, GgufTensor]

    @property
    def path(self) -> Path:
        return self.files[0]

    @property
    def architecture(self) -> str:
        """Empty in the files of stable-diffusion.cpp."""
        return str(self.fields.get("general.architecture", ""))

    def array(self, name: str) -> list[Any]:
        value = self.fields.get(name)
        return value.read() if isinstance(value, _LongArray) else value if isinstance(value, list) else []


def is_gguf(path: Path) -> bool:
    if not os.path.isfile(path):
        return False
    with reading(path) as file:
        return path.suffix.lower() == ".gguf" or file.read(4) == MAGIC


def open_gguf(path: Path) -> GgufFile:
    files = [path]
    if (match := _SPLIT.fullmatch(path.name)) and 1 <= int(match[2]) <= int(match[3]):
        files = [path.with_name(f"{match[1]}-{n + 1:05}-of-{match[3]}{match[4]}") for n in range(int(match[3]))]
    fields: dict[str, Any] = {}
    tensors: dict[str, GgufTensor] = {}
    for file in files:
        more, found = _read_header(file)
        fields = more | fields
        for tensor in found:
            if tensors.setdefault(tensor.name, tensor) is not tensor:
                raise QuenchError(f"{tensor.what} is there twice. {AGAIN}")
    if (parts := fields.get("split.count") or 1) != len(files):
        raise QuenchError(
            f"{path} is one of {parts!r:.20} parts. Put them all in one folder, under their published names, such as "
            "model-00001-of-00003.gguf."
        )
    if not tensors:
        raise QuenchError(f"{path} holds no tensors. {AGAIN}")
    return GgufFile(tuple(files), fields, {name: _reshaped(tensor, fields) for name, tensor in tensors.items()})


def _reshaped(tensor: GgufTensor, fields: Mapping[str, object]) -> GgufTensor:
    if _SHAPE + tensor.name not in fields:
        return tensor
    shape = checked_shape(fields[_SHAPE + tensor.name], tensor.what)
    if math.prod(shape) != math.prod(tensor.shape):
        raise QuenchError(f"{tensor.what} of shape {tensor.shape} cannot have had the shape {shape}. {AGAIN}")
    return tensor._replace(shape=shape)


def _read_header(path: Path) -> tuple[dict[str, Any], list[GgufTensor]]:
    with reading(path) as file:
        stamp, start = stamp_of(file), file.read(64)
    _check_start(path, start)
    try:
        import gguf
    except ImportError:
        raise QuenchError(
            f"{path} is a GGUF file, which needs the gguf package. With the Python that runs ComfyUI or quench, run: "
            "python -m pip install gguf"
        ) from None
    try:
        fields, records = _parse(gguf, path, stamp)
    except (ValueError, LookupError, OverflowError, RecursionError, struct.error, OSError) as error:
        cause = f"{type(error).__name__}: {error}"
    else:
        tensors = [_tensor(gguf, path, stamp, *record) for record in records]
        _check_places(tensors, stamp[0])
        return fields, tensors
    # Out here, so that no traceback keeps the file mapped.
    raise QuenchError(f"{path} is truncated or damaged: its GGUF header cannot be read ({cause:.200}). {AGAIN}")


def _check_start(path: Path, start: bytes) -> None:
    refuse_placeholder(path, start)
    if len(start) < 24:
        raise QuenchError(f"{path} is truncated: it has only {len(start)} bytes. {AGAIN}")
    magic, version, *counts = struct.unpack_from("<4sIQQ", start)
    if magic != MAGIC:
        remedy = "It looks like a safetensors file: give it that suffix." if start[8:9] == b"{" else AGAIN
        raise QuenchError(f"{path} is not a GGUF file. {remedy}")
    if version not in (2, 3):
        kind = "is big-endian" if version and not version & 0xFFFF else f"has GGUF version {version}"
        raise QuenchError(f"{path} {kind}, and Quench reads little-endian versions 2 and 3. Use another file.")
    if max(counts) > MAX_TENSORS:
        raise QuenchError(f"{path} is damaged: it lists {max(counts)} entries, beyond {MAX_TENSORS}. {AGAIN}")


def _parse(
    gguf: Any, path: Path, stamp: tuple[int, int]
) -> tuple[dict[str, Any], list[tuple[str, list[int], int, int]]]:
    """The fields, and the name, sizes, type and offset of each tensor."""
    arrays: dict[int, _LongArray] = {}
    records = []

    class Reader(gguf.GGUFReader):
        def _get_field_parts(self, offset: int, kind: int) -> tuple[object, ...]:
            """The package maps each item of an array on its own: seconds and a gigabyte for a vocabulary."""
            item, length = struct.unpack_from("<IQ", self.data, offset) if kind == gguf.GGUFValueType.ARRAY else (0, 0)
            if length < _LONG:
                return super()._get_field_parts(offset, kind)
            start = stop = offset + 12
            dtype = None if item == gguf.GGUFValueType.STRING else self.gguf_scalar_to_np[item]
            if dtype is None:
                for _, end in _strings(memoryview(self.data), start, length):
                    stop = end
            else:
                stop += length * np.dtype(dtype).itemsize
            if stop > stamp[0]:
                raise ValueError("an array ends after the file")
            arrays[offset] = _LongArray(dtype, length, Stored(path, stamp, start, (stop - start,), torch.uint8))
            return stop - offset, [], [], []

        def _build_tensors(self, start: int, fields: list[Any]) -> None:
            """The package's errors would not name the tensor."""
            for field in fields:
                sizes, kind, offset = (part.tolist() for part in field.parts[3:])
                records.append((field.name, sizes, kind[0], int(start) + offset[0]))

    fields = {}
    for name, field in Reader(path).fields.items():
        fields[name] = arrays.get(field.offset + sum(part.nbytes for part in field.parts)) or field.contents()
    return fields, records


def _strings(data: memoryview, stop: int, count: int) -> Iterator[tuple[int, int]]:
    """Where each string of an array starts and stops."""
    length_at = struct.Struct("<Q").unpack_from
    for _ in range(count):
        start = stop + 8
        stop = start + length_at(data, stop)[0]
        yield start, stop


def _tensor(
    gguf: ModuleType, path: Path, stamp: tuple[int, int], name: str, sizes: list[int], kind: int, at: int
) -> GgufTensor:
    if len(name) > MAX_NAME or not name.isprintable():
        raise QuenchError(f"{path}: the tensor name {name!r:.80} is not printable, or beyond {MAX_NAME} characters.")
    shape = checked_shape(sizes[::-1], f"{path}: {name}")
    if kind not in gguf.GGML_QUANT_SIZES:
        raise QuenchError(f"{path}: {name} has the unknown GGUF type {kind}. Use a Q8_0 or K file of the model.")
    (block, size), label = gguf.GGML_QUANT_SIZES[kind], gguf.GGMLQuantizationType(kind).name
    if (sizes or [1])[0] % block:
        raise QuenchError(f"{path}: {name} of shape {shape} cannot be made of {label} blocks of {block}. {AGAIN}")
    return GgufTensor(name, label, shape, Stored(path, stamp, at, (math.prod(shape) // block * size,), torch.uint8))


def _check_places(tensors: list[GgufTensor], size: int) -> None:
    end = 0
    for tensor in sorted(tensors, key=lambda tensor: (tensor.data.offset, tensor.data.nbytes)):
        data = tensor.data
        if data.offset < end:
            raise QuenchError(f"{data.path} is damaged: {tensor.name} overlaps another tensor. {AGAIN}")
        end = data.offset + data.nbytes
        if end > size:
            raise QuenchError(
                f"{data.path} is truncated: it has {size} bytes, and {tensor.name} ends at {end}. {AGAIN}"
            )
