"""`compile_blocks`, for any torch module."""

from __future__ import annotations

import dataclasses
import warnings

from torch import nn

from ..errors import QuenchError
from ..quant.tree import own_copy
from .blocks import find_units
from .headers import prepare_headers
from .host import Host
from .marks import mark_layers, unmark_layers
from .options import CompileOptions
from .runner import Compiler, Runner
from .toolchain import check_device, graphs_note


def compile_blocks(module: nn.Module, **options: object) -> nn.Module:
    """A copy of `module` whose repeated blocks run through torch.compile, with one graph for each block class.

    The options are those of the QuenchCompile node. `module` is left unchanged; the copy shares its tensors, and has
    the same module paths and state-dict keys. A module without repeated blocks is compiled whole.
    """
    if not isinstance(module, nn.Module):
        raise QuenchError(f"compile_blocks takes a torch.nn.Module, but got {type(module).__name__}.")
    settings = CompileOptions.parse(**options)
    result = own_copy(module)
    for child in result.modules():
        Runner.detach(child)
    unmark_layers(result)
    host = Host()
    units, device = find_units(result, settings), host.device_of(result)
    if missing := check_device(settings, device):
        warnings.warn(f"Nothing is compiled: {missing}.", stacklevel=2)
        units = {}
    if note := graphs_note(settings, device):
        warnings.warn(note, stacklevel=2)
        settings = dataclasses.replace(settings, cuda_graphs=False)
    compiler = Compiler(settings)
    prepare_headers(settings, device)
    if settings.nvtx:
        mark_layers(result, units)
    for name, unit in units.items():
        Runner(name, compiler, host).attach(unit)
    return result
