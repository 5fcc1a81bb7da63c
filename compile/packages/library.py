"""Find, load or build the package for a call, and run it."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...errors import QuenchError
from ...families.record import Arguments
from ...writing import no_room
from ..arguments import is_count, mapped, varying_dims
from ..flatten import Unsupported, flatten, modes, weights_of
from ..history import History, Process
from ..host import Host, Memo, recall
from ..options import CompileOptions
from ..toolchain import missing_toolchain
from .build import Count, ExportedCall, build
from .delegate import Delegate
from .identity import Code, digest, environment, read_code, structure
from .store import Refused, Store, prefix


class PackageLibrary:
    """The packages that one compiled model has loaded."""

    def __init__(self, settings: CompileOptions, history: History) -> None:
        self.settings, self.history = settings, history
        self._code: dict[frozenset[type], Code] = {}
        self._loaded: dict[Hashable, list[Delegate]] = {}
        self._failed: dict[Hashable, str] = {}

    def run(
        self, block: nn.Module, args: tuple[object, ...], kwargs: Arguments, varies: bool, host: Host, memo: Memo | None
    ) -> object:
        """Raises Unsupported, before anything has run, if no package can serve this call."""
        if varies and self.settings.dynamic != "false":
            device = host.device_of(block)
            args, kwargs = mapped(lambda _, value: Count.of(value, device) if is_count(value) else value, args, kwargs)
        if memo is None or torch.is_grad_enabled():
            delegate, inputs = self.find(block, args, kwargs, host)
            return _from_json(delegate.outputs, iter(delegate(*inputs)))
        tensors: list[torch.Tensor] = []
        arguments = flatten(args, tensors, "argument"), flatten(kwargs, tensors)

        def prepare() -> tuple[Delegate, list[torch.Tensor]]:
            delegate, inputs = self.find(block, args, kwargs, host)
            return delegate, inputs[len(tensors) :]

        forms = tuple([(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors])
        delegate, weights = recall(memo, (arguments, forms, modes(host.device_of(block))), prepare)
        return _from_json(delegate.outputs, iter(delegate.run_accepted([*map(_dense, tensors), *weights])))

    def find(
        self, block: nn.Module, args: tuple[object, ...], kwargs: Arguments, host: Host
    ) -> tuple[Delegate, list[torch.Tensor]]:
        call = self._call(block, args, kwargs)
        code, device = self.code_of(block, host), call.inputs[0].device
        sizes = tuple(
            (tensor.dtype, *(None if dim in varying else size for dim, size in enumerate(tensor.shape)))
            for tensor, varying in zip(call.inputs, call.varying, strict=True)
        )
        form = (code.digest, structure(block, code.names, host.is_load_state), call.arguments, sizes, modes(device))
        key = (*form, device)
        if key in self._failed:
            raise Unsupported(self._failed[key])
        delegates = self._loaded.setdefault(key, [])
        delegate = next((each for each in delegates if each.accepts(call.inputs)), None)
        if delegate is None:
            identity = digest(form, self.settings.mode, sorted((self.settings.options or {}).items()))
            try:
                delegates.append(delegate := self._load_or_build(block, call, identity, host))
            except Unsupported as reason:
                self._failed[key] = str(reason)
                raise
        return delegate, call.inputs

    def code_of(self, block: nn.Module, host: Host) -> Code:
        classes = frozenset(map(type, block.modules()))
        if (code := self._code.get(classes)) is None:
            code = self._code[classes] = read_code(classes, host.moves_weights)
        return code

    def forget_code(self) -> None:
        """Read it again at the next call: another pack may have replaced a function since."""
        self._code.clear()

    def _call(self, block: nn.Module, args: tuple[object, ...], kwargs: Arguments) -> ExportedCall:
        tensors: list[torch.Tensor] = []
        positional, named = flatten(args, tensors, "argument"), []
        names = [""] * len(tensors)
        for name, value in kwargs.items():
            named.append((name, flatten(value, tensors, name)))
            names += [name] * (len(tensors) - len(names))
        if not tensors:
            raise Unsupported("none of its arguments is a tensor")
        varying = [
            tuple(dim for dim in varying_dims(name, tensor) if tensor.shape[dim] > 1)
            for name, tensor in zip(names, tensors, strict=True)
        ]
        if self.settings.dynamic == "false":
            varying = [()] * len(tensors)
        weights = weights_of(block)
        branches = {id(m.quench_operands.branch) for m in block.modules() if "quench_operands" in m.__dict__}  # type: ignore[union-attr]
        inputs = [*map(_dense, tensors), *weights]
        if any(tensor.device != inputs[0].device for tensor in inputs):
            raise Unsupported("its inputs and weights are on more than one device")
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
            raise Unsupported("gradients are needed")
        varying += [(0,) if id(weight) in branches else () for weight in weights]
        return ExportedCall((tuple, (0, positional), (1, (dict, *named))), inputs, len(tensors), varying)

    def _load_or_build(self, block: nn.Module, call: ExportedCall, identity: str, host: Host) -> Delegate:
        store, device, title = Store(host.package_folder()), call.inputs[0].device, type(block).__name__
        here, refusals = environment(device, host.version), []
        ours = store.packages(identity)
        ours = [package for package in ours if package.name.startswith(prefix(identity, here))] or ours[:1]
        for package in ours:
            try:
                delegate = _load(store, package, identity, here, device)
            except Refused as reason:
                refusals.append((package, f"The package {package.name} for {title} was refused: {reason}."))
                continue
            if delegate.accepts(call.inputs):
                self.history.packages_loaded += 1
                return delegate
        for package, refusal in refusals:
            if self.settings.strict_packages:
                raise QuenchError(
                    f"{refusal} Turn strict_packages off to build it again, or replace it in {store.folder}."
                )
            self.history.note(refusal)
            if package.name.startswith(prefix(identity, here)):  # one for another machine may share the store
                store.remove(package)
        if missing := missing_toolchain(device):
            raise Unsupported(f"no package is saved for it, and {missing}")
        try:
            package = store.add(identity, here, title, functools.partial(build, block, call, self.settings))
            delegate = _load(store, package, identity, here, device)
        except (Unsupported, torch.OutOfMemoryError):
            raise
        except Exception as error:  # export and the compilers raise many kinds
            if words := no_room(error):
                places = f"{store.folder}, and for torch's cache and the temporary files"
                raise Unsupported(f"its package could not be saved ({words}). Make room in {places}") from error
            cause = str(error).strip().partition("\n")[0][:300]
            raise Unsupported(f"its package could not be built ({type(error).__name__}: {cause})") from error
        Process.graphs_compiled += 1
        self.history.packages_built += 1
        if not delegate.accepts(call.inputs):
            raise Unsupported("its package does not accept the layout of its inputs")
        return delegate


def _load(store: Store, package: Path, identity: str, here: dict[str, str], device: torch.device) -> Delegate:
    manifest = store.open(package, identity, here)
    try:
        return Delegate(package, manifest, device)
    except (OSError, RuntimeError) as error:
        raise Refused(f"it could not be loaded ({str(error).strip().partition(chr(10))[0][:200]})") from error


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    """Its strides follow from its shape, also in dimensions of size 1."""
    return tensor.contiguous().view(-1).view(tensor.shape)


def _from_json(shape: Any, tensors: Iterator[torch.Tensor]) -> object:
    if shape is None or shape == "tensor":
        return next(tensors) if shape else None
    values = {key: _from_json(item, tensors) for key, item in shape[1]}
    return values if shape[0] == "dict" else (tuple if shape[0] == "tuple" else list)(values.values())
