"""What Quench remembers about this machine between runs: decisions, tuning results and built kernels."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from ..writing import write_whole

T = TypeVar("T")

FORMAT_VERSION = 1


def cache_dir() -> Path:
    if chosen := os.environ.get("QUENCH_CACHE_DIR"):
        return Path(chosen)
    base = os.environ.get("LOCALAPPDATA" if os.name == "nt" else "XDG_CACHE_HOME")
    return (Path(base) if base else Path.home() / ".cache") / "quench"


def remembered(key: str, decide: Callable[[], T], valid: Callable[[Any], bool] = lambda value: True) -> T:
    """The JSON value stored under `key`, else `decide()`, which is then stored.

    Each key has its own file, replaced atomically, so processes need no lock. A damaged or invalid entry is decided
    again, and a folder that cannot be written only costs deciding again in the next process.
    """
    name = f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.json"
    path = cache_dir() / f"decisions-v{FORMAT_VERSION}" / name
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        entry = json.loads(path.read_text(encoding="utf-8"))
        if entry["format_version"] == FORMAT_VERSION and entry["key"] == key and valid(entry["value"]):
            return entry["value"]
    value = decide()
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, json.dumps({"format_version": FORMAT_VERSION, "key": key, "value": value}).encode())
    return value
