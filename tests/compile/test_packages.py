"""Saved packages, through the Python API. The module builds one real package and copies it for each test."""

import copy
import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from comfyui_quench import QuenchError, compile_blocks, quantize
from comfyui_quench.cli.main import main
from comfyui_quench.compile.host import Host
from comfyui_quench.compile.packages import library
from comfyui_quench.compile.packages.store import Store, read_manifest
from support import ROOT, error, networks
from support.networks import Network


def network():
    return quantize(Network(), "uint4", matmul="off")


def packaged(model, **options):
    result = compile_blocks(model, save_packages=True, **options)
    return result, result.stages[0].forward.quench_runner.compiler


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Host, "package_folder", lambda self: folder)
        eager, x = network(), torch.randn(2, 40, 16)
        model, compiler = packaged(eager, strict_packages=True)
        assert error(model(x), eager(x)) < 1e-5
    assert (compiler.history.packages_built, len(list(folder.iterdir()))) == (1, 1), "one for twelve blocks"
    return folder


@pytest.fixture
def store(built, tmp_path, monkeypatch):
    """A copy of the store at another path, on a machine that can build nothing unless a test allows it."""
    folder = shutil.copytree(built, tmp_path / "another place" / "packages")
    monkeypatch.setattr(Host, "package_folder", lambda self: folder)
    monkeypatch.setenv("CXX", "no-such-compiler")
    return Store(folder)


def test_other_weights_and_sizes_load_it_and_compile_nothing(store):
    torch.manual_seed(5)
    eager = network()
    model, compiler = packaged(eager, strict_packages=True)
    for shape in ((2, 40, 16), (2, 2, 16), (3, 7, 16), (2, 300, 16)):
        x = torch.randn(shape[::-1]).permute(2, 1, 0)
        assert error(model(x), eager(x)) < 1e-5
    assert (compiler.history.packages_built, compiler.history.packages_loaded) == (0, 1)
    assert set(compiler.history.ways.values()) == {"package"}


def test_a_new_process_with_no_cache_and_no_compiler(store, tmp_path):
    code = f"""
import sys, torch
sys.path.insert(0, {str(ROOT / "tests")!r})
import support.checkout
from comfyui_quench import compile_blocks, quantize
from support import error, networks
eager, x = quantize(networks.Network(), "uint4", matmul="off"), torch.randn(2, 9, 16)
assert error(compile_blocks(eager, save_packages=True, strict_packages=True)(x), eager(x)) < 1e-5
"""
    env = {"PATH": "", "QUENCH_CACHE_DIR": str(store.folder.parent), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "empty")}
    subprocess.run([sys.executable, "-c", code], env=os.environ | env, cwd=tmp_path, check=True)
    assert not [path for path in (tmp_path / "empty").rglob("*") if path.is_file()]


def test_the_delegate_on_real_fake_and_traced_calls(store):
    model, compiler = packaged(network())
    block, x = model.stages[0], torch.randn(2, 9, 64)
    delegate, inputs = compiler.library.find(block, (x,), {"gain": 0.5}, Host())
    expected = type(block).forward(block, x, gain=0.5)
    assert not delegate.state_dict()
    with FakeTensorMode() as mode:
        assert delegate(*map(mode.from_tensor, inputs))[0].shape == x.shape
    changed = [x, *(weight * 2 if weight.is_floating_point() else weight for weight in inputs[1:])]
    traced = [
        make_fx(delegate, tracing_mode="symbolic")(*inputs),
        torch.compile(delegate, backend="aot_eager", fullgraph=True),
        torch.export.export(delegate, tuple(inputs)).module(),
    ]
    assert error(delegate(*changed)[0], expected) > 0.5
    for function in (delegate, *traced):
        assert error(function(*inputs)[0], expected) < 1e-5
        assert error(function(*changed)[0], delegate(*changed)[0]) < 1e-5
    for wrong in (
        [x[..., :32].contiguous(), *inputs[1:]],
        [x.double(), *inputs[1:]],
        inputs[:-1],
        [x.mT.contiguous().mT, *inputs[1:]],
    ):
        with pytest.raises(QuenchError, match="not built for inputs"):
            delegate(*wrong)


def test_a_model_that_holds_one_can_be_compiled_and_exported(store):
    model, x = packaged(network())[0], torch.randn(2, 9, 16)
    expected = model(x)
    assert error(torch.compile(model, backend="aot_eager", fullgraph=True)(x), expected) < 1e-5
    assert error(torch.export.export(model, (x,)).module()(x), expected) < 1e-5
    assert error(make_fx(model)(x)(x), expected) < 1e-5
    assert error(copy.deepcopy(model)(x), expected) < 1e-5


def truncate(name):
    return lambda package, patch: (package / name).write_bytes((package / name).read_bytes()[:-9])


def other(key):
    def change(package, patch):
        real = library.environment
        patch.setattr(library, "environment", lambda *args: real(*args) | {key: "another"})

    return change


def newer_format(package, patch):
    (package / "manifest.json").write_text(json.dumps({"format_version": 2}))


DAMAGE = [
    (truncate("built.pt2"), "built.pt2 is missing, truncated"),
    (truncate("manifest.json"), "manifest.json is missing, truncated"),
    (newer_format, "format version 2"),
    *(
        (other(key), f"built for {key} .*, and this is another")
        for key in ("device", "torch", "Triton", "host", "Quench")
    ),
]


@pytest.mark.parametrize(("damage", "reason"), DAMAGE)
def test_a_bad_package_is_refused_with_the_reason(store, damage, reason, monkeypatch):
    eager, x = network(), torch.randn(2, 40, 16)
    damage(store.packages()[0], monkeypatch)
    with pytest.raises(QuenchError, match=f"was refused: .*{reason}.*Turn strict_packages off"):
        packaged(eager, strict_packages=True)[0](x)
    model, compiler = packaged(eager)
    assert torch.equal(model(x), eager(x))
    assert "was refused" in compiler.history.notes[0] and "C++ compiler" in compiler.history.blocks["stages.0"]


@pytest.mark.slow
def test_two_processes_rebuild_a_truncated_package_at_once(store, tmp_path, monkeypatch):
    monkeypatch.delenv("CXX")
    truncate("built.pt2")(store.packages()[0], None)
    code = f"""
import sys, torch
sys.path.insert(0, {str(ROOT / "tests")!r})
import support.checkout
from comfyui_quench import compile_blocks, quantize
from support import networks
model = compile_blocks(quantize(networks.Network(), "uint4", matmul="off"), save_packages=True)
model(torch.randn(2, 40, 16))
assert set(model.stages[0].forward.quench_runner.compiler.history.ways.values()) == {{"package"}}
"""
    env = os.environ | {"QUENCH_CACHE_DIR": str(store.folder.parent)}
    builders = [subprocess.Popen([sys.executable, "-c", code], env=env, cwd=tmp_path) for _ in range(2)]
    assert [builder.wait() for builder in builders] == [0, 0]
    assert len(list(store.folder.iterdir())) == 1
    eager, x = network(), torch.randn(2, 40, 16)
    model, compiler = packaged(eager, strict_packages=True)
    assert error(model(x), eager(x)) < 1e-5 and compiler.history.packages_loaded == 1


CHANGES = {
    "a setting": lambda model, patch: setattr(model.stages[2].norm, "eps", 0.5),
    "a class": lambda model, patch: model.stages[2].mix.__setitem__(1, nn.ReLU()),
    "a function that it calls": lambda model, patch: patch.setattr(networks, "residual", lambda x, y: x - y),
    "a hook": lambda model, patch: model.stages[2].norm.register_forward_hook(lambda module, args, out: -out),
    "an argument": lambda model, patch: setattr(model, "gain", 0.25),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_package_never_runs_for_a_block_that_differs(store, change, monkeypatch):
    eager, x = network(), torch.randn(2, 40, 16)
    model, compiler = packaged(eager)
    before = model(x)
    for each in (eager, model):
        CHANGES[change](each, monkeypatch)
    if "function" in change:  # code is read once for each compiled model
        model, compiler = packaged(eager)
    assert error(model(x), eager(x)) < 1e-5 < error(before, eager(x)) / 100
    assert compiler.history.ways["stages.2"] == "eager" and "not from a package" in compiler.history.notes[0]


def test_the_cap_drops_the_least_recently_used(tmp_path, monkeypatch):
    monkeypatch.setenv("QUENCH_PACKAGES_GB", "0.000035")
    store = Store(tmp_path)

    def add(letter):
        return store.add(
            letter * 64, {}, letter, lambda folder: (folder / "code").write_bytes(bytes(10000)) and {"guards": ""}
        )

    for age, letter in enumerate("abc"):
        os.utime(add(letter), (age, age))
    store.open(store.packages("a")[0], "a" * 64, {})
    add("d")
    assert {read_manifest(package)["block"] for package in store.packages()} == {"a", "c", "d"}


def test_the_command_lists_and_clears_only_packages(store, capsys):
    (store.folder / "notes.txt").write_text("mine")
    assert main(["packages", "list", "--store", str(store.folder)]) == 0
    out = capsys.readouterr().out
    assert ": 1 packages" in out and f"Stage, torch {torch.__version__}" in out
    assert main(["packages", "clear", "--store", str(store.folder)]) == 0
    assert [path.name for path in store.folder.iterdir()] == ["notes.txt"]
