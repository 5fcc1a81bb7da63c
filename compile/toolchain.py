"""Whether Inductor can build for a device."""

from __future__ import annotations

import os
import shutil
import sys

import torch

from ..errors import QuenchError
from ..kernels.dispatch import backend_for
from .options import CompileOptions

_COMPILERS = {
    "win32": ("cl", "Visual Studio Build Tools (C++), then start from its x64 Native Tools prompt"),
    "darwin": ("clang++", "the command line tools: xcode-select --install"),
}


def missing_toolchain(device: torch.device) -> str | None:
    """What Inductor lacks on this device, with the remedy."""
    if device.type == "cpu":
        default, remedy = _COMPILERS.get(sys.platform, ("g++", "g++, for example with: apt install g++"))
        compiler = os.environ.get("CXX", default)
        if shutil.which(compiler) is None:
            return (
                f"compiling for the CPU needs a C++ compiler, and {compiler} was not found. "
                f"Install {remedy}; or point CXX at one"
            )
    return backend_for(device).triton_problem


def check_device(settings: CompileOptions, device: torch.device) -> str | None:
    """Raise if the settings cannot work here. A missing Triton is returned instead, as sampling must go on."""
    if settings.captures and (refusal := graph_refusal(device)):
        raise QuenchError(f"cuda_graphs: {refusal}, or turn cuda_graphs off.")
    if settings.replays and device.type == "cuda" and torch.cuda.get_allocator_backend() == "cudaMallocAsync":
        raise QuenchError(
            "torch.compile's own CUDA graphs do not work under the cudaMallocAsync allocator. Start ComfyUI with "
            "--disable-cuda-malloc, or use cuda_graphs with backend inductor and mode default or "
            "max-autotune-no-cudagraphs."
        )
    if settings.backend != "inductor" or settings.save_packages:  # a saved package needs no toolchain
        return None
    missing = missing_toolchain(device)
    if missing and device.type == "cpu":
        raise QuenchError(f"Cannot compile: {missing}. Quantized models also run without compiling.")
    return missing


def graph_refusal(device: torch.device) -> str | None:
    if device.type != "cuda":
        return f"CUDA graphs need an NVIDIA or AMD card, and this model runs on {device.type}. Use such a card"
    return None


def graphs_note(settings: CompileOptions, device: torch.device, whole: bool = False) -> str | None:
    """Why compiled code runs without the CUDA graphs that were asked for. `whole`: a unit is larger than a block."""
    if not settings.cuda_graphs or settings.captures:
        return None
    if settings.replays:
        return "cuda_graphs is not used, as torch.compile takes priority: this mode or backend has graphs of its own."
    if refusal := graph_refusal(device):
        return f"cuda_graphs is not used: {refusal}."
    return "cuda_graphs is not used, as it works block by block. Set scope to blocks." if whole else None
