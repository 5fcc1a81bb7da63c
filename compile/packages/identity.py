"""What a package was made from, worked out without tracing: tracing is most of what a restart should not repeat.

A graph is decided by the code that runs, the settings on the modules and the form of the arguments. Code is read from
the live functions, so one that another pack has replaced gives another identity.
"""

from __future__ import annotations

import functools
import hashlib
import importlib.metadata
import platform
import re
import sys
import types
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import nn

from ... import __version__
from ...kernels.cpu.probes import processor
from ..flatten import Unsupported

_SETTLED = {"torch", "numpy", *sys.stdlib_module_names}  # their versions stand for their code
_DECORATORS = "typing_extensions"  # torch wraps its own functions in these
_MODULE_STATE = frozenset(vars(nn.Module())) - {"training"}
_SWITCHES = (bool, int, float, str, type(None))
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


class Code(NamedTuple):
    digest: str
    names: frozenset[str]  # every name and string in it: an attribute that is not among them is never read
    packages: frozenset[str]  # where its functions were written, torch and the standard library aside


def digest(*parts: object) -> str:
    return hashlib.sha256(_ADDRESS.sub("", repr(parts)).encode()).hexdigest()


def read_code(classes: frozenset[type], skip: Callable[[str], bool]) -> Code:
    """The methods of these classes, and the functions and switches that they reach through globals and closures.

    `skip` names Python modules whose functions only move weights, which never happens inside a package.
    """
    found: dict[object, str] = {}
    names: set[str] = set()

    def visit(value: object, depth: int = 0) -> None:
        value = getattr(value, "__func__", None) or getattr(value, "fget", None) or value
        if isinstance(value, type) and value not in found and _package(value) not in _SETTLED - {"torch"}:
            found[value] = value.__qualname__
            if depth == 0 or _package(value) != "torch":
                for base in value.__mro__:
                    for name, member in vars(base).items() if base not in (nn.Module, object) else ():
                        if name != "__init__" and not isinstance(member, type):
                            visit(member, depth + 1)
        elif isinstance(value, types.FunctionType) and value not in found and not skip(value.__module__ or ""):
            text, used = _read(value.__code__)
            names.update(used)
            found[value] = value.__qualname__
            if _package(value) not in _SETTLED:
                reached = _reached(value, used, skip)
                switches = [(name, item) for name, item in reached if isinstance(item, _SWITCHES) and name[:2] != "__"]
                found[value] += digest(text, value.__defaults__, value.__kwdefaults__, switches)
                for _, item in reached:
                    visit(item, depth + 1)

    for cls in classes:
        visit(cls)
    homes = {str(value.__globals__.get("__name__")) for value in found if isinstance(value, types.FunctionType)}
    packages = frozenset(home.partition(".")[0] for home in homes if not home.startswith("namedtuple_"))
    return Code(digest(sorted(found.values())), frozenset(names), packages - _SETTLED - {_DECORATORS})


def _package(value: type | types.FunctionType) -> str:
    return (value.__module__ or "").partition(".")[0]


@functools.cache
def _read(code: types.CodeType) -> tuple[str, frozenset[str]]:
    texts, names = [repr(code.co_code), repr(code.co_names)], set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            text, used = _read(constant)
            texts.append(text)
            names |= used
        else:
            texts.append(repr(sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant))
            names |= {constant} if isinstance(constant, str) else set()
    return digest(texts), frozenset(names)


def _reached(
    function: types.FunctionType, used: frozenset[str], skip: Callable[[str], bool]
) -> list[tuple[str, object]]:
    reached, spaces, seen = [], [function.__globals__], set()
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if cell != types.CellType():  # not empty
            reached.append((name, cell.cell_contents))
    for space in spaces:
        for name in sorted(used & space.keys()):
            value = space[name]
            if not isinstance(value, types.ModuleType):
                reached.append((name, value))
            elif value not in seen and value.__name__.partition(".")[0] not in _SETTLED and not skip(value.__name__):
                seen.add(value)
                spaces.append(vars(value))
    return reached


def structure(block: nn.Module, names: frozenset[str], ignore: Callable[[str], bool]) -> tuple[Hashable, ...]:
    """Each module's class and the attributes that code reads, as a constant that is cheap enough for every call."""
    parts = []
    for path, module in block.named_modules():
        state = module.__dict__
        read = [(name, _constant(name, state[name])) for name in _settings(tuple(state), names, ignore)]
        present = [name for store in (module._parameters, module._buffers) for name in store if store[name] is not None]
        if (kernel := getattr(module, "quench_kernel", None)) is not None:
            specs = module.quench_operands.specs if module.quench_operands else None  # type: ignore[union-attr]
            read.append(("kernel", (specs, kernel.activations, kernel.label, type(kernel.shared).__name__)))
        parts.append((path, type(module).__qualname__, tuple(read), tuple(present)))
    return tuple(parts)


@functools.lru_cache(maxsize=4096)
def _settings(held: tuple[str, ...], names: frozenset[str], ignore: Callable[[str], bool]) -> list[str]:
    ours = ("quench_kernel", "quench_operands", "quench_branch", "forward")
    return sorted(name for name in names.intersection(held) - _MODULE_STATE if name not in ours and not ignore(name))


def _constant(name: str, value: Any, depth: int = 3) -> Hashable:
    if value is None or isinstance(value, (bool, int, float, str, torch.dtype, torch.device)):
        return value
    if isinstance(value, torch.Tensor):
        raise Unsupported(f"its attribute {name} is a tensor that is neither a parameter nor a buffer")
    if isinstance(value, (nn.Module, type)) or depth == 0:
        return getattr(value, "__qualname__", type(value).__qualname__)
    if isinstance(value, (tuple, list)):
        return tuple(_constant(name, item, depth - 1) for item in value)
    if isinstance(code := getattr(value, "__code__", None), types.CodeType):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return _read(code)[0], _constant(name, cells, depth - 1)
    if isinstance(value, functools.partial):
        return _constant(name, (value.func, value.args, value.keywords), depth - 1)
    fields = value if isinstance(value, dict) else getattr(value, "__dict__", None)
    if not fields:
        return _ADDRESS.sub("", repr(value))
    return type(value).__qualname__, tuple((str(key), _constant(name, item, depth - 1)) for key, item in fields.items())


@functools.cache
def environment(device: torch.device, host: str) -> dict[str, str]:
    """Native code built under any other value of these must not run."""
    kind = processor()  # on a GPU too: the code that launches kernels is built for this processor
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        kind = f"{card.name} {card.major}.{card.minor} {getattr(card, 'gcnArchName', '')}; {kind}"
    installed = {d.name: d.version for name in _TRITONS for d in importlib.metadata.distributions(name=name)}
    return {
        "device": f"{device.type}: {kind}",
        "system": f"{platform.system()} {platform.machine()} {''.join(platform.libc_ver())}",
        "torch": str(torch.__version__),
        "Triton": ", ".join(f"{name} {version}" for name, version in installed.items()) or "none",
        "host": host,
        "Quench": __version__,
    }


_TRITONS = ("triton", "triton-windows", "triton-rocm", "pytorch-triton-rocm")
