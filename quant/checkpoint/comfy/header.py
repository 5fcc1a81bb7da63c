"""What Quench adds to the header of a file in ComfyUI's format. ComfyUI ignores it, and the weights never need it."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Collection, Mapping
from typing import Any

import torch

from ....errors import QuenchError
from ...storage.tensorfile import dtype_name, parse_object
from ..entry import FLOAT_DTYPES, Contents

KEY = "comfyui_quench"  # without the `quench.` that marks our own format
VERSION = 1

_FLOATS = {dtype_name(dtype): dtype for dtype in FLOAT_DTYPES}
_FIELDS = {"format_version": int, "dtype": str, "matmul": list, "settings": dict, "config": dict}


def header_entry(
    dtype: torch.dtype, matmul: Collection[str], settings: Mapping[str, object], config: Mapping[str, object]
) -> dict[str, str]:
    """`dtype` is what packed weights stand for. Those in `matmul` ask for float activations only of ComfyUI."""
    values = VERSION, dtype_name(dtype), list(matmul), dict(settings), dict(config)
    try:
        return {KEY: json.dumps(dict(zip(_FIELDS, values, strict=True)), separators=(",", ":"))}
    except (TypeError, ValueError) as error:
        raise QuenchError(f"The file cannot be written: its settings are not JSON ({error}).") from None


def with_our_settings(contents: Contents, path: object) -> Contents:
    """ComfyUI reads the file whatever this entry says, so one that we cannot follow costs only the settings."""
    if (text := contents.metadata.pop(KEY, None)) is None:
        return contents
    try:
        ours = _parsed(text)
    except QuenchError as error:
        contents.warnings.append(f"{path} is read without Quench's settings, as any file of ComfyUI's. {error}")
        return contents
    contents.version, contents.settings = ours["format_version"], ours["settings"]
    contents.config, matmul = contents.config or ours["config"], set(map(str, ours["matmul"]))
    for key, item in contents.items.items():
        if (entry := item.entry).packed:
            entry = dataclasses.replace(entry, dtype=_FLOATS[ours["dtype"]], matmul=entry.matmul or key in matmul)
            contents.items[key] = item._replace(entry=entry)
    return contents


def _parsed(text: str) -> dict[str, Any]:
    ours = parse_object(text, f"Its {KEY} entry")
    if isinstance(version := ours.get("format_version"), int) and version > VERSION:
        raise QuenchError(f"They have format version {version}, and this Quench reads up to {VERSION}. Update Quench.")
    if {name: type(value) for name, value in ours.items()} != _FIELDS or ours["dtype"] not in _FLOATS:
        raise QuenchError(f"Its {KEY} entry is damaged.")
    return ours
