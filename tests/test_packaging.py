"""The pack as users install it: a wheel, a git URL, the Registry's archive, and a clone under any name."""

import ast
import collections
import functools
import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

import comfyui_quench
from comfyui_quench.cli.job.reading import tomllib
from support import ROOT
from support.host import require_host
from support.server import node, running

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))

LOAD = """
import importlib.util, sys
def load(folder):
    spec = importlib.util.spec_from_file_location(folder, folder + "/__init__.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module
"""
STARTING = """
import asyncio, sys
sys.path.insert(0, {host!r})
import comfy.cli_args
comfy.cli_args.args.cpu, comfy.cli_args.args.base_directory = True, {base!r}
import nodes, comfy_api.latest, comfy_config.config_parser, comfyui_version, aiohttp.web
before = set(sys.modules)
loaded = asyncio.run(nodes.load_custom_node({pack!r}))
print("LOADED", loaded, *(name for name in sys.modules.keys() - before if name.split(".")[0].isidentifier()))
"""
WATCHING = """
import sys, traceback
def watch(event, arguments):
    if event in ("socket.bind", "socket.connect", "socket.sendto", "socket.getaddrinfo", "socket.gethostbyname"):
        names = [str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(sys._getframe())]
        ours = any(name.startswith("comfyui_quench") for name in names)
        print("NETWORK", event, arguments[1:] or arguments, "in the pack" * ours, file=sys.__stderr__)
sys.addaudithook(watch)
"""
HEAVY = ("cli", "kernels.cpu", "kernels.gpu", "compile.runner", "compile.packages", "quant.checkpoint")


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


@functools.cache
def parsed():
    return {name: ast.parse((ROOT / name).read_bytes()) for name in sources() if name.suffix == ".py"}


@functools.cache
def statements(*kinds):
    return [(name, found) for name, tree in parsed().items() for found in ast.walk(tree) if isinstance(found, kinds)]


@functools.cache
def calls():
    return [(f"{name}:{call.lineno}", ast.unparse(call.func), call) for name, call in statements(ast.Call)]


def importers(*modules):
    def imported(statement):
        start = f"{'.' * statement.level}{statement.module}." if isinstance(statement, ast.ImportFrom) else ""
        return [f"{start}{alias.name}." for alias in statement.names]

    starts, every = tuple(f"{module}." for module in modules), statements(ast.Import, ast.ImportFrom)
    return {name.as_posix() for name, found in every if any(module.startswith(starts) for module in imported(found))}


def test_no_class_name_stands_twice():
    names = collections.Counter(
        found.name for tree in parsed().values() for found in tree.body if isinstance(found, ast.ClassDef)
    )
    assert [name for name, count in names.items() if count > 1] == []


def test_no_file_imports_anothers_private_name():
    ours = [(name, found) for name, found in statements(ast.ImportFrom) if found.level]
    assert ours and [name for name, found in ours for alias in found.names if re.match("_[^_]", alias.name)] == []


def test_the_wheel_lists_every_package():
    found = {".".join(("comfyui_quench", *name.parts[:-1])) for name in sources()}
    assert set(PROJECT["tool"]["setuptools"]["packages"]) == found


def test_the_registrys_conventions():
    project, comfy = PROJECT["project"], PROJECT["tool"]["comfy"]
    assert re.fullmatch(r"[a-z]([._-]?[a-z0-9])+", project["name"]) and re.fullmatch(
        r"\d+\.\d+\.\d+", project["version"]
    )
    assert project["description"] and project["license"] and comfy["PublisherId"] and comfy["requires-comfyui"]
    assert "Operating System :: OS Independent" in project["classifiers"]
    assert [place for place, function, _ in calls() if function in ("eval", "exec", "compile", "os.system")] == []
    assert importers("pip", "ensurepip") == set()
    assert [name for name, constant in statements(ast.Constant) if constant.value == "pip"] == []  # in a command
    assert not (ROOT / "install.py").exists() and not (ROOT / "prestartup_script.py").exists()
    required = (ROOT / "requirements.txt").read_text().split()
    assert set(required) <= set(project["dependencies"]) - {"torch"}  # pip would replace the user's build


def test_only_the_command_line_has_a_network_client():
    clients = ("urllib.request", "http.client", "requests", "httpx", "huggingface_hub", "fsspec", "torch.hub")
    assert {name.partition("/")[0] for name in importers(*clients, "aiohttp.ClientSession")} == {"cli"}


def test_nothing_assumes_linux():
    assert importers("fcntl", "resource", "pwd", "grp", "termios", "posix") == set()
    absent = re.compile(r"os\.(fork|getuid|uname|sysconf|killpg|setsid|pread|pwrite|sched_\w+)|signal\.(alarm|pause)")
    assert [place for place, function, _ in calls() if absent.fullmatch(function)] == []
    for place, function, call in calls():  # on Windows, text is not UTF-8 by default
        if function == "open" or function.endswith((".read_text", ".write_text")):
            assert re.search(r"encoding=|'[rwxa+]*b[+]?'|/proc/", ast.unparse(call)), place
    names = [name.as_posix().lower() for name in sources()]
    assert len(set(names)) == len(names) and not any(re.search(r"\b(aux|con|nul|prn)\.", name) for name in names)


def test_the_command_survives_a_narrow_code_page_and_a_closed_pipe(tmp_path):
    shutil.copy(ROOT / "tests" / "fixtures" / "format1.safetensors", tmp_path / "\u6a21.safetensors")
    code = LOAD + f"load({str(ROOT)!r})\nfrom comfyui_quench.cli.main import main\n"
    assert "\\u6a21" in python(code + "main(['inspect', '\\u6a21.safetensors'])", tmp_path, PYTHONIOENCODING="cp1252")
    if sys.platform != "win32":
        (tmp_path / "worker.toml").write_text("model_path = 'wan'")
        code += "import os\nread, write = os.pipe()\nos.close(read)\nos.dup2(write, 1)\n"
        assert python(code + "main(['run', 'worker.toml', '--prompt', 'a', '--print-workflow'])", tmp_path) == ""


def test_start_up_imports_nothing_heavy(tmp_path):
    """Through the host's own loader. benchmarks/startup.py times the same."""
    host = require_host()
    out = python(STARTING.format(host=str(host), pack=str(ROOT), base=str(tmp_path)), tmp_path)
    loaded, *modules = out.partition("LOADED ")[2].split()
    assert loaded == "True", out
    ours = {name.removeprefix("comfyui_quench.") for name in modules if name.startswith("comfyui_quench.")}
    assert "nodes.quantize" in ours and not any(name.startswith(HEAVY) for name in ours), ours
    others = {name.partition(".")[0] for name in modules} - {"comfyui_quench", *sys.stdlib_module_names}
    assert others == set()


def copy_of_the_checkout(folder, *left_out):
    return shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "*.pyc", *left_out))


def install(requirement, site):
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, requirement], check=True
    )
    assert {name.as_posix() for name in sources()} <= {
        path.relative_to(site / "comfyui_quench").as_posix() for path in (site / "comfyui_quench").rglob("*")
    }
    return site


@pytest.fixture(scope="module")
def from_wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "build", "-o", folder, copy_of_the_checkout(folder / "clone")], check=True)
    with zipfile.ZipFile(wheel := next(folder.glob("*.whl"))) as archive:
        assert not any("/tests/" in name for name in archive.namelist())
    return install(wheel, folder / "site")


@pytest.fixture
def from_git(tmp_path):
    clone, who = copy_of_the_checkout(tmp_path / "clone", "tests"), ["-c", "user.name=a", "-c", "user.email=a@b.c"]
    for step in (["init", "-q"], ["add", "."], [*who, "-c", "commit.gpgsign=false", "commit", "-qm", "All"]):
        subprocess.run(["git", *step], cwd=clone, check=True)
    return install(f"git+{clone.as_uri()}", tmp_path / "site")


def quench(site, folder, *arguments):
    command, env = shutil.which("quench", path=site / "bin"), os.environ | {"PYTHONPATH": str(site)}
    done = subprocess.run([command, *arguments], cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("source", ["from_wheel", "from_git"])
def test_the_command_and_the_api_work_outside_the_checkout(source, request, tmp_path):
    site = request.getfixturevalue(source)
    code = """
import torch, comfyui_quench as q
from comfyui_quench.cli.main import main
layer, x = torch.nn.Linear(64, 64), torch.randn(40, 64)
print(q.__file__, (q.quantize(layer)(x) - layer(x)).norm().item() < 0.02 * layer(x).norm().item(), main(["doctor"]))
"""
    assert f"{site / 'comfyui_quench' / '__init__.py'} True 0" in python(code, tmp_path, PYTHONPATH=str(site))
    (tmp_path / "worker.toml").write_text("model_path = 'wan'")
    assert "KSampler" in quench(site, tmp_path, "run", "worker.toml", "--prompt", "a fox", "--print-workflow")


@pytest.mark.slow
@pytest.mark.parametrize("first", ["clone", "wheel"])
def test_a_server_with_every_copy_makes_no_network_request(first, from_wheel, tmp_path):
    """The wheel, a clone, and the Registry's archive. Another pack may import the wheel before the nodes load."""
    host = require_host()
    from support.models import write_files

    write_files("flux", tmp_path / "models")
    ignored = [line.strip("/") for line in (ROOT / ".comfyignore").read_text().splitlines() if line.startswith("/")]
    copy_of_the_checkout(
        tmp_path / "custom_nodes" / "comfyui_quench"
        if first == "clone"
        else tmp_path / "custom_nodes" / "qu\u00e9nch.v2",
        *ignored,
    )
    (tmp_path / "hook").mkdir()
    imports = "import comfyui_quench\n" * (first == "wheel")
    (tmp_path / "hook" / "sitecustomize.py").write_text(WATCHING + imports)
    env = {"PYTHONPATH": os.pathsep.join(map(str, (tmp_path / "hook", from_wheel))), "PYTHONUNBUFFERED": "1"}
    with running(host, tmp_path, env=env) as server:
        chain = [node("QuenchQuantize", weights_dtype="uint4"), node("QuenchAttention"), node("QuenchStepCache")]
        chain += [node("QuenchCompile", backend="eager"), node("QuenchSaveModel")]
        latent, report = server.sample(*chain, loader=node("QuenchLoadModel", model_name="tiny_flux.safetensors"))
        assert latent.isfinite().all() and report["blocks_compiled"] == 6
        saved = server.run({"t": node("LotusConditioning"), "s": node("QuenchSaveConditioning", positive=["t", 0])})
        fields = "model_path = 'tiny_flux'\nskip_components = 'vae'\ndisable_torch_compile = true\ntorch_dtype = 'auto'"
        (tmp_path / "worker.toml").write_text(fields)
        name = f"conditioning/{saved['s']['conditioning'][0]['filename']}"
        request = ["--conditioning", name, "--size", "64x64", "--steps", "2", "--server", server.url]
        assert os.path.isfile(quench(from_wheel, tmp_path, "run", "worker.toml", *request).strip())
    assert "IMPORT FAILED" not in server.log and "pyproject.toml" not in server.log
    assert "NETWORK socket.bind" in server.log  # the hook sees the host's own socket
    assert not re.search(r"NETWORK .* in the pack|NETWORK socket\.(connect|sendto).*\('(?!127\.)", server.log)
