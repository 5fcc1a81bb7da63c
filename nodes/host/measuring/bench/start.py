"""The script behind `quench bench` and `doctor`: start ComfyUI without its server, and write a report as JSON.

It needs a process of its own, as ComfyUI chooses the allocator and loads dynamic VRAM before torch is imported.
"""

from __future__ import annotations

import importlib
import importlib.util
import json
import sys
from pathlib import Path


def start_host(folder: str, cpu: bool) -> None:
    """Through ComfyUI's own main.py, so that its defaults for this machine hold."""
    sys.path.insert(0, folder)
    sys.argv[1:] = ["--disable-all-custom-nodes", "--verbose", "WARNING", *(["--cpu"] if cpu else [])]
    importlib.import_module("comfy.options").enable_args_parsing()
    if not cpu:
        importlib.import_module("cuda_malloc")  # main.py leaves it out when it is imported
    importlib.import_module("main")


def main(folder: str, module: str, settings: str, target: str) -> None:
    asked = json.loads(settings)
    try:
        start_host(folder, asked.get("device", "cpu") == "cpu")
    except ImportError as error:
        result = {"skipped": f"{sys.executable} cannot start ComfyUI ({error}). Run quench with ComfyUI's Python"}
    else:
        spec = importlib.util.spec_from_file_location("quench-bench", Path(__file__).parents[4] / "__init__.py")
        assert spec is not None and spec.loader is not None
        spec.loader.exec_module(importlib.util.module_from_spec(spec))
        result = importlib.import_module(f"comfyui_quench.nodes.host.{module}").report(**asked)
    Path(target).write_text(json.dumps(result), encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
