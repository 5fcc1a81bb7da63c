"""`quench doctor`: what this machine can do, and why not the rest."""

from __future__ import annotations

import argparse
import os
import platform
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from .. import __version__
from ..compile.toolchain import missing_toolchain
from ..kernels import switches
from ..kernels.attention.choice import describe
from ..kernels.dispatch import activations_of, backend_for, choose_activations, conv_activations, format_for
from ..kernels.formats import FORMATS
from ..kernels.gpu.probe import brief, fitting_triton, triton_version
from ..kernels.spec import Spec
from ..kernels.store import cache_dir
from .host import ask, find_host

Line = tuple[str, str]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The first run builds and times kernels, which can take a minute. Sampling reuses what it finds."
    parser.add_argument("--comfyui", type=Path, help="its folder (default: COMFYUI_PATH, or the one around the pack)")


def run(args: argparse.Namespace) -> int:
    """1 if a device could not be examined, or ComfyUI lacks what a node needs. A slower path is no failure."""
    folder = find_host(args.comfyui)
    _show("Versions", _versions())
    _show("ComfyUI", _host(folder, host := ask(folder, "contract")))
    healthy = [_show(f"Device {device}", _abilities(device)) for device in _devices()]
    if len(healthy) == 1:
        _show("GPU", iter([("none", _why_no_gpu())]))
    _show("Settings", _settings())
    return int(not all(healthy) or bool(host.get("problem")) or any(host.get("missing", {}).values()))


def _show(title: str, lines: Iterator[Line]) -> bool:
    """Line by line, so that what is known stays on the screen if a broken driver stops the rest."""
    print(title, flush=True)
    try:
        for label, text in lines:
            print(f"  {label:<27} {text}", flush=True)
    except Exception as error:
        print(f"  {'failed':<27} {brief(error)}")
        return False
    finally:
        print()
    return True


def _versions() -> Iterator[Line]:
    yield "Quench", __version__
    yield "Python", f"{platform.python_version()} at {sys.executable}"
    yield "system", platform.platform()
    yield "torch", torch.__version__
    found, wanted = triton_version(), fitting_triton()
    if found is None:
        yield "Triton", "missing, or it cannot be imported (only NVIDIA and AMD GPUs use it)"
    else:
        fits = wanted is None or found.split(".")[:2] == wanted.split(".")
        yield "Triton", found if fits else f"{found}, but this torch was built for {wanted}"


def _host(folder: Path | None, report: dict[str, Any]) -> Iterator[Line]:
    if "skipped" in report:
        yield "not checked", report["skipped"]
        return
    yield "version", f"{report['version']} at {folder}; Quench was tested with {report['tested']}"
    if report["problem"]:
        yield "too old", report["problem"]
        return
    for part, names in report["missing"].items():
        yield part, f"cannot work without {', '.join(names)}" if names else "has what it needs"


def _devices() -> list[torch.device]:
    devices = [torch.device("cpu")]
    for kind, module in (("cuda", torch.cuda), ("xpu", torch.xpu), ("mps", torch.mps)):
        if module.is_available():
            devices += [torch.device(kind, index) for index in range(module.device_count())]
    return devices


def _why_no_gpu() -> str:
    if not torch.version.cuda and not torch.version.hip:
        return "this build of torch has neither CUDA nor ROCm"
    hidden = [name for name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES") if name in os.environ]
    built = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    return f"torch finds no card with a driver for {built}" + "".join(f"; {n}={os.environ[n]}" for n in hidden)


def _abilities(device: torch.device) -> Iterator[Line]:
    backend = backend_for(device)
    yield from backend.describe()
    for weights, dtype in (("integer", "int8"), ("fp8", "float8_e4m3fn")):
        activations, reason = choose_activations(device, "auto", dtype)
        yield f"auto, {weights} weights", f"{activations} activations" + (f", as {reason}" if reason else "")
    activations, reason = conv_activations(device, "auto", "int8")
    yield "auto, convolutions", f"{activations} activations" + (f", as {reason}" if reason else "")
    for activations in ("int8", "fp8"):
        if refusal := backend.refusal(activations):
            yield f"matmul={activations}", f"refused: {refusal}"
        else:
            objection = backend.why_not_auto(activations)
            yield f"matmul={activations}", f"runs, but auto passes over it: {objection}" if objection else "runs"
    form = format_for(device, "W4A4_SVD")
    activations, reason = activations_of(device, "auto", Spec.of(FORMATS[form], (3072, 3072)))
    yield "W4A4_SVD", reason or f"{activations} activations"
    yield from describe(device)
    missing = missing_toolchain(device)
    yield "torch.compile", f"cannot work: {missing}" if missing else "has what it needs"


def _settings() -> Iterator[Line]:
    for name in switches.ALL:
        yield name, {None: "unset: each device's default", True: "on", False: "off"}[switches.switch(name)]
    folder = cache_dir()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        yield "cache folder", f"{folder} cannot be written ({error.strerror}). Set QUENCH_CACHE_DIR to one that can"
    else:
        yield "cache folder", str(folder)
