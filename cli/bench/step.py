"""Have a ComfyUI time a whole step, in a process of its own, and print the outcome."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from ..host import ask
from .timing import race_table


def measure(host: Path | None, device: torch.device, rounds: int, quick: bool, w4a4: bool = False) -> dict[str, Any]:
    if device.type == "cuda":
        torch.cuda.empty_cache()
    return ask(host, "measuring.bench.step", device=str(device), rounds=rounds, quick=quick, w4a4=w4a4)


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
    choices = [row["choices"]["summary"] for row in rows if "choices" in row][:1]
    return "\n\n".join([step["title"], setting, race_table(rows), *choices])
