"""Find out whether Triton works before a model depends on it, and what to do if it does not."""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import logging
import re
import sys
from typing import NamedTuple

import torch

from .card import selected

# For builds of torch whose metadata names no Triton, as on Windows.
_TRITON_FOR_TORCH = {"2.10": "3.6", "2.11": "3.6", "2.12": "3.7", "2.13": "3.7", "2.14": "3.8"}
_STICKY = re.compile(
    "illegal memory access|illegal instruction|misaligned address|unspecified launch failure|device-side assert\\b"
    "|launch timed out|hardware stack error|invalid program counter|uncorrectable ECC error"
)


class Problem(NamedTuple):
    summary: str
    remedy: str

    @property
    def message(self) -> str:
        return f"{self.summary}. {self.remedy}"


@functools.cache
def warn_once(message: str) -> None:
    logging.getLogger("comfyui_quench").warning(message)


def out_of_memory(error: BaseException) -> bool:
    """Also as the driver, cuBLAS and Triton word it. It says nothing about a kernel, so it is never a verdict."""
    wording = re.search("out of memory|ALLOC_FAILED", str(error))
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or wording is not None


def lost_context(error: BaseException) -> bool:
    """Whether it is one of CUDA's sticky errors, after which every call on the card fails until the process ends."""
    return _STICKY.search(str(error)) is not None


def brief(error: BaseException) -> str:
    """One line. Triton's messages begin with source code and end with the cause."""
    while error.__cause__ is not None:
        error = error.__cause__
    lines = str(error).strip().splitlines() or [""]
    line = lines[-1] if type(error).__module__.startswith("triton") else lines[0]
    return f"{type(error).__name__}: {line.strip()[:200]}"


def triton_version() -> str | None:
    """None if it cannot be imported."""
    try:
        import triton
    except Exception:  # a mismatched build raises anything from OSError to AttributeError
        return None
    return str(getattr(triton, "__version__", "of unknown version"))


def fitting_triton() -> str | None:
    """The major and minor version that this torch was built with."""
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        for requirement in importlib.metadata.requires("torch") or ():
            if match := re.match(r"[\w-]*triton[\w-]*\W+(\d+\.\d+)", requirement):
                return match[1]
    return _TRITON_FOR_TORCH.get(".".join(torch.__version__.split(".")[:2]))


def install_advice() -> str:
    windows, version = sys.platform == "win32", fitting_triton()
    package = "triton-windows" if windows else "triton-rocm" if torch.version.hip else "triton"
    # PowerShell takes a quoted path for a string, not a command.
    python = f'"{sys.executable}"' if " " in sys.executable else sys.executable
    command = f'{python} -m pip install -U "{package}{f"=={version}.*" if version else ""}"'
    source = " (from the package index that torch came from)" if package == "triton-rocm" else ""
    return f"Install the Triton that fits torch {torch.__version__}{source}: {command}"


def triton_problem(device: torch.device) -> Problem | None:
    """Build and run one real kernel: a Triton that imports may still lack a compiler, or not fit the driver."""
    try:
        import triton  # noqa: F401
    except Exception as error:
        absent = isinstance(error, ModuleNotFoundError) and error.name == "triton"
        return Problem(
            "Triton is not installed" if absent else f"Triton{_installed()} cannot be imported ({brief(error)})",
            install_advice(),
        )
    try:
        with selected(device):
            _run_kernel(device)
    except Exception as error:
        if out_of_memory(error) or lost_context(error):
            raise
        return Problem(
            f"Triton {triton_version()} cannot run a kernel ({brief(error)})",
            f"It needs a C compiler, Python's header files and a version that fits. {install_advice()}",
        )
    return None


def _installed() -> str:
    for package in ("triton", "triton-windows", "triton-rocm", "pytorch-triton-rocm"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            return f" {importlib.metadata.version(package)}"
    return ""


def _run_kernel(device: torch.device) -> None:
    from .quantize import quantizer

    expected = torch.arange(-127, 128, dtype=torch.int8, device="cpu")[None]
    rows = quantizer(255, torch.int8, 0)(expected.float().to(device), None)
    if not torch.equal(rows.codes.cpu(), expected):
        raise RuntimeError("the test kernel gave a wrong result")
