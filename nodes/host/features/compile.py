"""Compile a MODEL."""

from __future__ import annotations

import dataclasses
import logging

import torch
from comfy.patcher_extension import WrappersMP
from comfy_api.torch_helpers.torch_compile import COMPILE_KEY, TORCH_COMPILE_KWARGS

from ....compile.blocks import find_blocks, find_units
from ....compile.headers import prepare_headers
from ....compile.options import CompileOptions
from ....compile.runner import Compiler
from ....compile.toolchain import check_device, graphs_note
from ....errors import QuenchError
from ....families import TRACEABLE_PARTS
from ....kernels.dispatch import backend_for
from ..call.blocks import CPU_ATTENTION
from ..call.overrides import replaces_attention
from ..call.plan import change_plan, fetched_whole
from ..patcher.record import record_of
from ..patcher.stock_formats import traces
from ..protocols import Patcher
from .quantize import adopt_codes


def compile_model(source: Patcher, settings: CompileOptions, optional: bool = False) -> Patcher:
    """If `optional`, blocks that fail to compile run eagerly, and the report says why."""
    network, device, notes = source.get_model_object("diffusion_model"), source.load_device, []
    if settings.fullgraph and record_of(source) is None and not all(map(traces, network.modules())):
        source = adopt_codes(source)
        network = source.get_model_object("diffusion_model")
        notes.append("ComfyUI's 4-bit layers cannot be traced whole, so its codes run on Quench's kernels.")
    units = find_units(network, settings)
    eager = check_device(settings, device)
    fetches_inside = not eager and len(fetched_whole(network, units)) < len(units)
    for field in ("save_packages", "captures", "fuse_qkv") if fetches_inside else ():
        if getattr(settings, field):
            name = field.replace("captures", "cuda_graphs")
            raise QuenchError(f"{name} works block by block. Set scope to blocks and name only blocks in keys.")
    if fetches_inside and settings.backend == "inductor":
        _check_fp8(network, device)
    if fetches_inside and source.is_dynamic():
        notes.append("Dynamic VRAM is off for this MODEL, as it cannot be traced. Compiling by block keeps it on.")
    if (
        partial := {type(b).__name__ for name, b in find_blocks(network).items() if name not in units}
        & TRACEABLE_PARTS.keys()
    ):
        notes.append(f"{', '.join(partial)} cannot be traced whole: by default only its MLPs are compiled.")
    out = source.clone(disable_dynamic=fetches_inside)
    if out.get_wrappers(WrappersMP.APPLY_MODEL, COMPILE_KEY):
        out.remove_wrappers_with_key(WrappersMP.APPLY_MODEL, COMPILE_KEY)
        notes.append("Quench Compile replaced the setting of an earlier TorchCompileModel node.")
    if note := graphs_note(settings, device, whole=fetches_inside):
        notes.append(note)
        settings = dataclasses.replace(settings, cuda_graphs=False)
    if eager:
        logging.info("Quench: nothing is compiled: %s", eager)
    elif replaces_attention(device):
        notes.append(CPU_ATTENTION)
    prepare_headers(settings, device)
    out.model_options[TORCH_COMPILE_KWARGS] = settings.torch_arguments()
    change_plan(out, compiler=Compiler(settings, optional), eager=eager, notes=tuple(notes))
    return out


def _check_fp8(network: torch.nn.Module, device: torch.device) -> None:
    stored = any(parameter.dtype == torch.float8_e4m3fn for parameter in network.parameters())
    if stored and device.type == "cuda" and backend_for(device).refusal("fp8"):
        raise QuenchError(
            "scope: this model holds float8_e4m3fn weights, which Triton refuses on this card. Set scope to blocks "
            "and leave keys empty: weights are then cast before the compiled code runs."
        )
