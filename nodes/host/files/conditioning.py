"""Encoded prompts as safetensors files, so that a later run needs no text encoder."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any

import torch

from ....errors import QuenchError
from ....quant.storage.atomic import new_file
from ....quant.storage.tensorfile import Stored, parse_object, read_header, total_bytes, write_tensors
from ..protocols import Conditioning
from .paths import write_numbered

FORMAT_VERSION = 1

_KEY = "quench.conditioning"
_AGAIN = "Save it again with Quench Save Conditioning."


def save_conditioning(positive: Conditioning, negative: Conditioning | None, prefix: str) -> Path:
    tensors: dict[str, torch.Tensor] = {}
    sides = {"positive": positive} | ({} if negative is None else {"negative": negative})
    record = {side: _encoded(value, side, tensors) for side, value in sides.items()}
    if name := _not_finite(sides):
        raise QuenchError(
            f"{name} has NaN or infinite values, which would give a black image, so nothing was saved. Run the text "
            "encoder in bfloat16 or float32, and check its LoRAs."
        )
    metadata = {_KEY: json.dumps({"format_version": FORMAT_VERSION, **record})}
    shapes = {name: (tuple(tensor.shape), tensor.dtype) for name, tensor in tensors.items()}

    def write(path: Path) -> None:
        with new_file(path, total_bytes(shapes)) as file:
            write_tensors(file, shapes, metadata, tensors.items())

    return write_numbered(prefix, write)


def load_conditioning(path: Path) -> tuple[Conditioning, Conditioning]:
    """The positive and the negative, which is all zeros if none was saved."""
    stored, metadata = read_header(path)
    if _KEY not in metadata:
        raise QuenchError(f"{path} holds no conditioning. Choose a file that Quench Save Conditioning wrote.")
    record = parse_object(metadata[_KEY], f"The header of {path}")
    if record.get("format_version") != FORMAT_VERSION:
        raise QuenchError(
            f"{path} has conditioning format {record.get('format_version')!r:.20}, and this Quench reads format "
            f"{FORMAT_VERSION}. Update Quench."
        )
    positive = _side(record, "positive", stored, path)
    if "negative" in record:
        return positive, _side(record, "negative", stored, path)
    return positive, [[torch.zeros_like(text), _without_pooled(extras)] for text, extras in positive]


def _without_pooled(extras: dict[str, object]) -> dict[str, object]:
    pooled = extras.get("pooled_output")
    return extras | ({"pooled_output": torch.zeros_like(pooled)} if isinstance(pooled, torch.Tensor) else {})


def _encoded(value: object, name: str, tensors: dict[str, torch.Tensor]) -> object:
    """JSON for `value`, in which each tensor is replaced by its name in `tensors`."""
    if isinstance(value, torch.Tensor):
        tensors[key := str(len(tensors))] = value
        return {"tensor": key}
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {"dict": {key: _encoded(item, f"{name}.{key}", tensors) for key, item in value.items()}}
    if isinstance(value, (list, tuple)):
        items = [_encoded(item, name, tensors) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    raise QuenchError(
        f"{name} is a {type(value).__name__}, which a file cannot hold. Save the conditioning straight after the text "
        "encoder, and apply ControlNets and hooks after loading it."
    )


def _decoded(value: object, stored: dict[str, Stored]) -> Any:
    """Uses up `stored`: each tensor is named once, so the result takes no more memory than the file."""
    if isinstance(value, list):
        return [_decoded(item, stored) for item in value]
    if not isinstance(value, dict):
        return value
    if "tensor" in value:
        return stored.pop(value["tensor"]).read()
    if "tuple" in value:
        return tuple(_decoded(item, stored) for item in value["tuple"])
    return {key: _decoded(item, stored) for key, item in value["dict"].items()}


def _side(record: dict[str, object], side: str, stored: dict[str, Stored], path: Path) -> Conditioning:
    try:
        entries = _decoded(record[side], stored)
        sound = entries and all(isinstance(text, torch.Tensor) and isinstance(more, dict) for text, more in entries)
    except QuenchError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError):
        sound = False
    if not sound:
        raise QuenchError(
            f"{path} is damaged: its header does not describe a conditioning that names each tensor once. {_AGAIN}"
        )
    if name := _not_finite(entries, side):
        raise QuenchError(f"{path} has NaN or infinite values in {name}, which would give a black image. {_AGAIN}")
    return entries


def _not_finite(value: object, name: str = "") -> str | None:
    """The name of the first such part. A mask that is added to attention has -inf where it hides a token."""
    if isinstance(value, (dict, list, tuple)):
        parts = value.items() if isinstance(value, dict) else (("", item) for item in value)
        return next(filter(None, (_not_finite(item, f"{name}.{key}".strip(".")) for key, item in parts)), None)
    if isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex()):
        wide = value.float() if value.element_size() == 1 else value  # fp8 has no comparisons
        return None if (wide.isfinite() | ("mask" in name and wide == -math.inf)).all() else name
    return name if isinstance(value, float) and not math.isfinite(value) else None
