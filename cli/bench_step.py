"""Have a ComfyUI time a whole step, in a process of its own, and print the outcome."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from ..errors import QuenchError
from .bench_timing import race_table

_ROOT = Path(__file__).parents[1]
_SCRIPT = _ROOT / "nodes" / "host" / "bench" / "start.py"


def find_host(named: Path | None) -> Path | None:
    """The folder that was named, else COMFYUI_PATH, else the ComfyUI around the pack, else comfy-cli's."""
    chosen = str(named or os.environ.get("COMFYUI_PATH", ""))
    for place in [chosen] if chosen else [str(_ROOT.parent.parent), "~/comfy/ComfyUI"]:
        if ((folder := Path(os.path.expanduser(place))) / "comfy" / "model_patcher.py").is_file():
            return folder.resolve()
    if chosen:
        option = "--comfyui" if named else "COMFYUI_PATH"
        raise QuenchError(f"{option}: there is no ComfyUI in {chosen}. Name the folder that holds its main.py.")
    return None


def measure(host: Path | None, device: torch.device, rounds: int, quick: bool) -> dict[str, Any]:
    """`skipped` says why nothing was measured, and `failed` whether that is a fault."""
    if host is None:
        return {"skipped": "no ComfyUI was found. Name its folder with --comfyui"}
    if device.type == "cuda":
        torch.cuda.empty_cache()
    settings = json.dumps({"device": str(device), "rounds": rounds, "quick": quick})
    with tempfile.TemporaryDirectory() as folder:
        target = Path(folder) / "step.json"
        command = [sys.executable, str(_SCRIPT), str(host), settings, str(target)]
        status = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL).returncode
        if not target.exists() or not target.stat().st_size:
            return {"skipped": f"ComfyUI's process ended with status {status}, as shown above", "failed": True}
        return json.loads(target.read_text(encoding="utf-8"))


def failures(step: dict[str, Any]) -> list[str]:
    return (
        ["the whole step"] if step.get("failed") else [row["name"] for row in step.get("results", ()) if row["failed"]]
    )


def text(step: dict[str, Any]) -> str:
    if "skipped" in step:
        return f"A whole step was not measured: {step['skipped']}."
    rows = [
        row | {f"{name}_gb": row[f"{name}_bytes"] and row[f"{name}_bytes"] / 1e9 for name in ("weight", "peak")}
        for row in step["results"]
    ]
    setting = f"{step['versions']}, dynamic VRAM {'on' if step['dynamic_vram'] else 'off'}. {step['note']}".strip()
    choices = [row["choices"]["summary"] for row in rows if "choices" in row]
    return "\n\n".join([step["title"], setting, race_table(rows), *choices])
