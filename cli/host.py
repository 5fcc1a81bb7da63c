"""Find a ComfyUI, and ask it something in a process of its own."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from ..errors import QuenchError

_ROOT = Path(__file__).parents[1]
_SCRIPT = _ROOT / "nodes" / "host" / "measuring" / "bench" / "start.py"


def host_places(named: Path | None = None) -> list[Path]:
    """The folder that was named, else COMFYUI_PATH, else the ComfyUI around the pack and comfy-cli's."""
    chosen = named or os.environ.get("COMFYUI_PATH")
    places: list[Path | str] = [chosen] if chosen else [_ROOT.parent.parent, "~/comfy/ComfyUI"]
    return [Path(os.path.expanduser(place)) for place in places]


def find_host(named: Path | None) -> Path | None:
    for folder in host_places(named):
        if (folder / "comfy" / "model_patcher.py").is_file():
            return folder.resolve()
    if chosen := named or os.environ.get("COMFYUI_PATH"):
        option = "--comfyui" if named else "COMFYUI_PATH"
        raise QuenchError(f"{option}: there is no ComfyUI in {chosen}. Name the folder that holds its main.py.")
    return None


def ask(host: Path | None, module: str, **settings: object) -> dict[str, Any]:
    """The `report` of a module in nodes/host. Else `skipped` says why, and `failed` whether that is a fault."""
    if host is None:
        return {"skipped": "no ComfyUI was found. Name its folder with --comfyui"}
    with tempfile.TemporaryDirectory() as folder:
        target = Path(folder) / "report.json"
        command = [sys.executable, str(_SCRIPT), str(host), module, json.dumps(settings), str(target)]
        status = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL).returncode
        if not target.exists() or not target.stat().st_size:
            return {"skipped": f"ComfyUI's process ended with status {status}, as shown above", "failed": True}
        return json.loads(target.read_text(encoding="utf-8"))
