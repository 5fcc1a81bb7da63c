"""The process on the null card: start as ComfyUI's main.py does, call one function, and leave its outcome."""

import ast
import faulthandler
import importlib
import os
import pickle
import sys
import traceback
import types
from pathlib import Path

import pytest
from _pytest.assertion.rewrite import rewrite_asserts

from ..host import find_host


def start_host(flags):
    """The order matters: the allocator is chosen, and comfy-aimdo loaded, before torch is."""
    sys.path.insert(0, str(find_host()))
    import comfy.options

    comfy.options.enable_args_parsing()
    sys.argv[1:] = flags
    import comfy.cli_args
    import comfy_aimdo.control

    importlib.import_module("cuda_malloc")
    if dynamic := comfy.cli_args.enables_dynamic_vram():
        comfy_aimdo.control.init(nvml_pressure=False)

    import comfy.memory_management
    import comfy.model_patcher
    import comfy.sd

    if dynamic:
        assert comfy_aimdo.control.init_devices([(0, 0)])
        comfy_aimdo.control.set_log_warning()
        comfy.model_patcher.CoreModelPatcher = comfy.model_patcher.ModelPatcherDynamic
        comfy.memory_management.aimdo_enabled = True


def _load(path):
    """With pytest's detailed assertions, and without running a script's main part."""
    source, module = Path(path).read_bytes(), types.ModuleType(Path(path).stem)
    rewrite_asserts(tree := ast.parse(source, path), source, path)
    module.__file__, sys.modules[module.__name__] = path, module
    sys.path.append(str(Path(path).parent))
    exec(compile(tree, path, "exec"), vars(module))  # noqa: S102
    return module


def _call(folder):
    card, path, name = pickle.loads((folder / "call").read_bytes())
    if card.host:
        start_host(card.host_flags)
    importlib.import_module("support.checkout")
    import torch

    from . import libraries, patches

    libraries.replace()
    patches.patch_kernels()
    if card.host:
        patches.patch_nodes()
    function = getattr(_load(path), name)
    args, kwargs = pickle.loads((folder / "arguments").read_bytes())
    with torch.inference_mode():
        return function(*args, **kwargs)


def main(folder):
    faulthandler.enable()
    try:
        outcome = pickle.dumps(("returned", _call(folder)))
    except pytest.skip.Exception as reason:
        outcome = pickle.dumps(("skipped", str(reason)))
    except (Exception, pytest.fail.Exception):
        outcome = pickle.dumps(("failed", traceback.format_exc()))
    (folder / "outcome").write_bytes(outcome)
    sys.stdout.flush()
    os._exit(0)  # tearing torch down takes seconds


if __name__ == "__main__":
    main(Path(sys.argv[1]))
