"""Start processes that run on the null card."""

import functools
import inspect
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from .. import ROOT
from ..host import find_host, require_host
from . import build

_INSIDE = "NULL_CARD_SM"


@dataclass(frozen=True)
class Card:
    sm: int = 89
    gb: float = 24
    host: bool = True  # whether ComfyUI is started
    flags: tuple = ()  # ComfyUI's, as on its command line
    pinned: bool = False  # ComfyUI's default is to pin, which takes as much real RAM as the model is large
    env: dict = field(default_factory=dict)

    @property
    def host_flags(self):
        return [*self.flags, "--disable-nvml-pressure", *([] if self.pinned else ["--disable-pinned-memory"])]

    def environment(self, scratch):
        """What a process needs. Quench's decisions go to `scratch`, so that no run depends on an earlier one."""
        if reason := build.missing():
            pytest.skip(reason)
        library, cache = build.library(), build.cache()
        variables = {
            _INSIDE: self.sm,
            "NULL_CARD_MB": int(self.gb * 1024),
            "LD_PRELOAD": library,
            "CUDA_VISIBLE_DEVICES": 0,
            "CUDA_HOME": library.parent,
            "TRITON_LIBCUDA_PATH": library.parent,
            "TRITON_CACHE_DIR": cache / "triton",
            "TORCHINDUCTOR_CACHE_DIR": cache / "inductor",
            "TORCHINDUCTOR_COMPILE_THREADS": 1,
            "QUENCH_CACHE_DIR": Path(scratch) / "quench",
            "OMP_NUM_THREADS": 1,
            "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")])),
        }
        if not self.host and "--disable-cuda-malloc" not in self.flags:  # ComfyUI sets it for itself
            variables["PYTORCH_CUDA_ALLOC_CONF"] = "backend:cudaMallocAsync"
        return {name: str(value) for name, value in (variables | self.env).items()}

    def server(self, base):
        """ComfyUI's own server on this card, as a context manager."""
        (nodes := base / "custom_nodes").mkdir(exist_ok=True)
        for file in (build.HERE / "custom_node.py", build.HERE.parent / "stand_ins.py"):
            shutil.copy(file, nodes)
        from ..server import running  # it imports torch, which the child must not do before ComfyUI has started

        return running(require_host(), base, *self.host_flags, env=self.environment(base), cpu=False)

    def run(self, function, *args, **kwargs):
        """Call a function from the top level of a file in a new process. Arguments and result must pickle."""
        if self.host and find_host() is None:
            require_host()
        function = inspect.unwrap(function)
        with tempfile.TemporaryDirectory(prefix="null-card-") as name:
            folder, environment = Path(name), os.environ | self.environment(name)
            (folder / "call").write_bytes(pickle.dumps((self, inspect.getfile(function), function.__name__)))
            (folder / "arguments").write_bytes(pickle.dumps((args, kwargs)))
            status = subprocess.run([sys.executable, "-m", f"{__package__}.child", name], env=environment).returncode
            if not (folder / "outcome").exists():
                pytest.fail(f"the process on the null card ended with status {status}", pytrace=False)
            outcome, value = pickle.loads((folder / "outcome").read_bytes())
        if outcome == "skipped":
            pytest.skip(value)
        if outcome == "failed":
            pytest.fail(value, pytrace=False)
        return value


def on_null_card(**settings):
    """Each call of the decorated function runs in a new process, on `Card(**settings)`."""

    def decorate(function):
        @functools.wraps(function)
        def call(*args, **kwargs):
            if _INSIDE in os.environ:
                return function(*args, **kwargs)
            return Card(**settings).run(function, *args, **kwargs)

        return call

    return decorate
