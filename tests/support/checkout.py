"""Importing this loads the checkout, whatever is installed, the way ComfyUI does: by path, under another name."""

import importlib.util
import sys
from pathlib import Path

from . import ROOT

# `python -m pytest` puts the checkout on the path, where transformers would take our `kernels` for its own.
sys.path[:] = [path for path in sys.path if Path(path).resolve() != ROOT]

_spec = importlib.util.spec_from_file_location("quench-checkout", ROOT / "__init__.py")
_spec.loader.exec_module(importlib.util.module_from_spec(_spec))
assert Path(sys.modules["comfyui_quench"].__file__).resolve().parent == ROOT
