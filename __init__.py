"""Quench: the ComfyUI entry point and the Python API. Importing it loads neither torch nor ComfyUI."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .cli.job.api import job_workflow, run_job
    from .compile.api import compile_blocks
    from .errors import QuenchError
    from .quant.api import quantize
    from .quant.calibration import Calibration, gather

__version__ = "0.3.0"
__all__ = [
    "Calibration",
    "QuenchError",
    "comfy_entrypoint",
    "compile_blocks",
    "gather",
    "job_workflow",
    "quantize",
    "run_job",
]

WEB_DIRECTORY = "web"  # not [tool.comfy] web: the frontend looks for help pages under the name of the folder

_NAME = "comfyui_quench"
_HOMES = {
    "quantize": "quant.api",
    "compile_blocks": "compile.api",
    "QuenchError": "errors",
    "Calibration": "quant.calibration",
    "gather": "quant.calibration",
    "run_job": "cli.job.api",
    "job_workflow": "cli.job.api",
}


def _the_one_copy() -> ModuleType:
    """ComfyUI names this module after its folder, but ops and pickles need one copy under one name."""
    loaded = sys.modules.get(_NAME)
    if loaded is None:
        spec = importlib.util.spec_from_file_location(
            _NAME, __file__, submodule_search_locations=[os.path.dirname(__file__)]
        )
        assert spec is not None and spec.loader is not None
        loaded = sys.modules[_NAME] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(loaded)
    elif loaded.__version__ != __version__:
        raise ImportError(
            f"Quench {loaded.__version__} is already loaded from {loaded.__path__[0]}, so version {__version__} in "
            f"{os.path.dirname(__file__)} cannot load. Remove one copy, or update both to the same version."
        )
    return loaded


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {_NAME!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{_NAME}.{_HOMES[name]}"), name)


def comfy_entrypoint() -> object:
    """ComfyUI calls this to get the nodes."""
    importlib.import_module(f"{_NAME}.nodes.host.server.web").serve_from(os.path.dirname(__file__))
    return importlib.import_module(f"{_NAME}.nodes").extension()


if __name__ != _NAME:
    _the_one_copy()
