"""Find the real ComfyUI and import it in this process."""

import functools
import os
import sys
from pathlib import Path

import pytest

from . import ROOT


def find_host():
    if chosen := os.environ.get("COMFYUI_PATH"):
        candidates = [Path(chosen)]
    else:
        candidates = [ROOT.parent.parent, Path.home() / "comfy" / "ComfyUI"]
    return next((path for path in candidates if (path / "comfy" / "model_patcher.py").is_file()), None)


@functools.cache
def _import_host():
    """Returns what is missing, or None."""
    path = find_host()
    if path is None:
        return "ComfyUI was not found: set COMFYUI_PATH, or install it at ~/comfy/ComfyUI"
    if "comfy.sd" in sys.modules:  # started already, on the null card
        return None
    sys.path.insert(0, str(path))
    try:
        import comfy.cli_args

        comfy.cli_args.args.cpu = True
        comfy.cli_args.args.use_pytorch_cross_attention = True
        import comfy.sample
        import comfy.sd
    except ModuleNotFoundError as error:
        return f"ComfyUI needs {error.name}: pip install -r {path / 'requirements.txt'}"
    return None


def require_host():
    """Call at the top of a test module, before importing comfy. Returns the host's folder."""
    if missing := _import_host():
        if os.environ.get("QUENCH_REQUIRE_HOST") == "1":
            pytest.fail(missing, pytrace=False)
        pytest.skip(missing, allow_module_level=True)
    return find_host()
