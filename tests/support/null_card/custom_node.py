"""A server on the null card loads this file from its custom_nodes, before or after the pack."""

import importlib.util
from pathlib import Path

for _pack in Path(__file__).parent.glob("*/__init__.py"):
    _spec = importlib.util.spec_from_file_location("quench-on-the-null-card", _pack)
    _spec.loader.exec_module(importlib.util.module_from_spec(_spec))

from support.null_card import libraries, patches  # noqa: E402

libraries.replace()
patches.patch_kernels()
patches.patch_nodes()

NODE_CLASS_MAPPINGS = {}
