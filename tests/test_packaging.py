"""The pack as users install it: a wheel, and a clone under any name."""

import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

import comfyui_quench
from support import ROOT

LOAD = """
import importlib.util, sys
def load(folder):
    spec = importlib.util.spec_from_file_location(folder, folder + "/__init__.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module
"""


def python(code, folder, **env):
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=folder, env=os.environ | env, capture_output=True, text=True
    )
    return done.stdout + done.stderr


def sources():
    found = (path for pattern in ("*.py", "*.c", "*.h") for path in ROOT.rglob(pattern))
    names = (path.relative_to(ROOT) for path in found)
    return [name for name in names if name.parts[0] not in ("tests", "benchmarks", "build") and name.parts[0][0] != "."]


def test_importing_is_cheap_and_a_second_copy_reuses_the_first(tmp_path):
    text = (ROOT / "__init__.py").read_text()
    for folder, version in (("a-1", comfyui_quench.__version__), ("b.2", comfyui_quench.__version__), ("c", "0.0.1")):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "__init__.py").write_text(text.replace(comfyui_quench.__version__, version))
    shutil.copy(ROOT / "errors.py", tmp_path / "a-1")
    out = python(
        LOAD + "print(load('a-1').QuenchError is load('b.2').QuenchError, 'torch' in sys.modules)\nload('c')", tmp_path
    )
    assert out.startswith("True False")
    assert re.search(r"already loaded from .*a-1, so version 0\.0\.1 in .* cannot load\. Remove one copy", out)


def test_the_two_version_numbers_agree():
    assert f'\nversion = "{comfyui_quench.__version__}"' in (ROOT / "pyproject.toml").read_text()


def test_only_the_nodes_import_the_host():
    host = re.compile(r"^\s*(import|from) (comfy(_api|_kitchen|_aimdo|_extras)?|folder_paths)\b", re.MULTILINE)
    assert {name.parts[0] for name in sources() if host.search((ROOT / name).read_text(encoding="utf-8"))} == {"nodes"}


@pytest.mark.slow
def test_the_wheel_holds_every_source_and_runs_outside_the_checkout(tmp_path):
    shutil.copytree(ROOT, tmp_path / "clone", ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    subprocess.run([sys.executable, "-m", "build", "--wheel", "-o", tmp_path, tmp_path / "clone"], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {f"comfyui_quench/{name.as_posix()}" for name in sources()} <= set(wheel.namelist())
        wheel.extractall(tmp_path / "site")
    code = """
import torch, comfyui_quench as q
from comfyui_quench.cli.main import main
layer, x = torch.nn.Linear(64, 64), torch.randn(40, 64)
print(q.__file__, (q.quantize(layer)(x) - layer(x)).norm().item() < 0.02 * layer(x).norm().item(), main(["doctor"]))
"""
    out = python(code, tmp_path, PYTHONPATH=str(tmp_path / "site"))
    assert f"{tmp_path / 'site' / 'comfyui_quench' / '__init__.py'} True 0" in out
