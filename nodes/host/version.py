"""Whether this ComfyUI and this torch are new enough. It must import on any version."""

from __future__ import annotations

import re

import torch

from ...errors import QuenchError

OLDEST_HOST = (0, 33, 0)
OLDEST_TORCH = (2, 11)


def too_old() -> str | None:
    try:
        from comfyui_version import __version__ as host
    except ImportError:
        host = "0"
    for name, found, oldest in (("ComfyUI", host, OLDEST_HOST), ("torch", torch.__version__, OLDEST_TORCH)):
        if tuple(int(number) for number in re.findall(r"\d+", found)[:3]) < oldest:
            wanted = ".".join(map(str, oldest))
            return f"Quench needs {name} {wanted} or newer, and this is {found}. Update {name} and restart."
    return None


def require_versions() -> None:
    if problem := too_old():
        raise QuenchError(problem)
