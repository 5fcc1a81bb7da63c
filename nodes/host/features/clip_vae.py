"""Quantize a CLIP or a VAE, and compile a VAE. They have no wrapper to swap kernels in, so their trees keep them."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import logging
import re
from collections.abc import Collection, Iterator

import torch
from torch import nn

from ....compile.blocks import find_units
from ....compile.host import Host
from ....compile.options import CompileOptions
from ....compile.runner import Compiler, Runner
from ....compile.toolchain import check_device
from ....errors import QuenchError
from ....quant.layers import layer_kind
from ....quant.options import QuantOptions
from ....quant.routing import route
from ..call.residency import Residency
from ..patcher.fork import fork, seal
from ..patcher.record import record_of
from ..protocols import HostClip, HostVae, Patcher
from .quantize import quantize_patcher

_COMPILER = "quench_compiler"  # the attachment that a compiled VAE's patcher has
_RESIDUAL = re.compile(r"Res(net|idual)?Block")


def quantize_clip(source: HostClip, options: QuantOptions, embeddings: bool) -> HostClip:
    tables = token_tables(source.cond_stage_model) if embeddings else []
    out = source.clone()
    # The host runs every text encoder in float32, which T5's activations need.
    out.patcher = quantize_patcher(source.patcher, with_tables(options, tables), "", torch.float32, tables)
    out.cond_stage_model = out.patcher.model
    route_for_good(out.patcher)
    return out


def token_tables(root: nn.Module) -> list[str]:
    """The embeddings of vocabularies. Those of positions are small, and some are read without being called."""
    found = []
    for module in root.modules():
        with contextlib.suppress(AttributeError, NotImplementedError):
            found.append(module.get_input_embeddings())  # type: ignore[operator]
    return [name for name, module in root.named_modules() if isinstance(module, nn.Embedding) and module in found]


def with_tables(options: QuantOptions, tables: Collection[str]) -> QuantOptions:
    """Every later layer inherits a table's error, so tables get 8 bits unless the user's overrides say otherwise."""
    return dataclasses.replace(options, overrides=(*options.overrides, *((f".{name}", "int8") for name in tables)))


def route_for_good(patcher: Patcher) -> None:
    if record := record_of(patcher):
        # Under `auto` a VAE's convolutions stay in float: their noise would land in the picture with no step after it.
        convs = [name for name, layer in patcher.model.named_modules() if layer_kind(layer) == "conv"]
        exact = dict.fromkeys(convs if record.options.matmul == "auto" else (), "matmul is not int8") | record.exact
        # Blocks share a compiled graph only if their labels are equal.
        routes = route(patcher.model, record.options.matmul, lambda name: name.rpartition(".")[2], exact)
        for layer, kernel, _ in routes.values():
            layer.quench_kernel = kernel


def quantize_vae(source: HostVae, options: QuantOptions) -> HostVae:
    source.throw_exception_if_invalid()
    patcher = quantize_patcher(source.patcher, options, "", source.vae_dtype)
    route_for_good(patcher)
    return _around(source, patcher)


def compile_vae(source: HostVae, settings: CompileOptions) -> HostVae:
    source.throw_exception_if_invalid()
    _units(source.first_stage_model, settings)
    if eager := check_device(settings, source.device):
        logging.warning("Quench: the VAE is not compiled: %s", eager)
        return source
    patcher = fork(source.patcher)
    patcher.set_attachments(_COMPILER, Compiler(settings))
    seal(patcher)
    return _around(source, patcher)


def _around(source: HostVae, patcher: Patcher) -> HostVae:
    """A VAE like `source`, for another tree."""
    out = copy.copy(source)
    out.patcher, out.first_stage_model, out.size = patcher, patcher.model, None
    if compiler := patcher.get_attachment(_COMPILER):
        for module in patcher.model.modules():
            Runner.detach(module)
        for name, unit in _units(patcher.model, compiler.settings).items():
            _VaeRunner(name, compiler, _VaeHost()).attach(unit)
    return out


def _units(network: nn.Module, settings: CompileOptions) -> dict[str, nn.Module]:
    """A VAE's block lists hold containers that are never called, so its blocks are found by their class."""
    if not settings.keys:
        names = tuple(f".{name}" for name, module in network.named_modules() if _RESIDUAL.search(type(module).__name__))
        if not names:
            parts = ", ".join(name for name, _ in network.named_children())
            raise QuenchError(f"This VAE has no residual blocks to compile. Name modules in keys, such as: {parts}.")
        settings = dataclasses.replace(settings, keys=names)
    return find_units(network, settings)


class _VaeHost(Host):
    """It holds no module, so it serves the copies of a block too."""

    device: torch.device
    dtype: torch.dtype

    @contextlib.contextmanager
    def holding(self, name: str, block: nn.Module) -> Iterator[None]:
        with Residency(block).holding(self.device, self.dtype):
            yield


class _VaeRunner(Runner):
    host: _VaeHost

    def __call__(self, block: nn.Module, /, *args: object, **kwargs: object) -> object:
        x = next((value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)), None)
        if x is None:
            raise QuenchError(f"keys: {self.name} is not called with a tensor, so it cannot be compiled. Leave it out.")
        self.host.device, self.host.dtype = x.device, x.dtype
        return super().__call__(block, *args, **kwargs)
