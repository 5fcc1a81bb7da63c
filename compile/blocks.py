"""Find the parts of a network to compile."""

from __future__ import annotations

import collections
import difflib
from collections.abc import Container

from torch import nn

from .. import families
from ..errors import QuenchError
from ..quant.patterns import matching
from .options import CompileOptions

_LISTS = (nn.ModuleList, nn.Sequential)
_SMALLEST_SHARE = 0.1


def find_blocks(root: nn.Module) -> dict[str, nn.Module]:
    """The members of known block lists; failing that, the outermost list members whose structure repeats."""
    members = {
        f"{path}.{index}".lstrip("."): member
        for path, parent in root.named_modules()
        if isinstance(parent, _LISTS) and path.rpartition(".")[2] not in families.TRUNKS
        for index, member in parent.named_children()
        if member._modules and not isinstance(member, nn.ModuleList) and next(member.parameters(), None) is not None
    }
    known = [
        n for n in members if n.split(".")[-2:][0] in families.BLOCK_LISTS and not holder_of(n, families.SENSITIVE)
    ]
    if not known:
        shapes = {name: (type(m), tuple(child for child, _ in m.named_modules())) for name, m in members.items()}
        counts = collections.Counter(shapes.values())
        known = [name for name in members if counts[shapes[name]] > 1]
    return {name: members[name] for name in _outermost(known)}


def denoiser_lists(network: nn.Module) -> dict[str, dict[str, nn.Module]]:
    """The lists of blocks that see the latent. Encoders, refiners and other small lists may see only the prompt."""
    lists: dict[str, dict[str, nn.Module]] = collections.defaultdict(dict)
    for name, block in find_blocks(network).items():
        lists[name.rpartition(".")[0]][name] = block
    sizes = {path: sum(p.numel() for b in blocks.values() for p in b.parameters()) for path, blocks in lists.items()}
    sizes = {path: size for path, size in sizes.items() if not _prepares_conditioning(path)} or sizes
    largest = max(sizes, key=sizes.__getitem__, default="")
    return {
        path: lists[path]
        for path, size in sizes.items()
        if path.partition(".")[0] in families.TRUNKS
        or (path.rpartition(".")[0] == largest.rpartition(".")[0] and size >= _SMALLEST_SHARE * sizes[largest])
    }


def _prepares_conditioning(path: str) -> bool:
    return "refiner" in path or any(word in path.rpartition(".")[0] for word in families.ENCODERS)


def _traceable(blocks: dict[str, nn.Module]) -> dict[str, nn.Module]:
    units: dict[str, nn.Module] = {}
    for name, block in blocks.items():
        parts = families.TRACEABLE_PARTS.get(type(block).__name__, ("",))
        units |= {f"{name}.{part}".rstrip("."): module for part, module in block.named_modules() if part in parts}
    return units


def find_units(root: nn.Module, settings: CompileOptions) -> dict[str, nn.Module]:
    """What the settings ask to compile, by name. The whole network has the name ''."""
    if not settings.keys:
        return (settings.scope == "blocks" and _traceable(find_blocks(root))) or {"": root}
    modules, chosen = dict(root.named_modules()), []
    for key in settings.keys:
        found = [""] if key == "diffusion_model" else matching(key, filter(None, modules), members=False)
        if not found:
            near = difflib.get_close_matches(key, modules, n=3) or [name for name, _ in root.named_children()]
            raise QuenchError(f"keys: {key!r} names no module. Correct it or leave keys empty. Try: {', '.join(near)}.")
        for name in found:
            if isinstance(modules[name], (nn.ModuleList, nn.ModuleDict)):  # never called itself
                chosen += [f"{name}.{child}" for child, _ in modules[name].named_children()]
            else:
                chosen.append(name)
    return {name: root.get_submodule(name) for name in _outermost(chosen)}


def holder_of(name: str, units: Container[str]) -> str | None:
    """The unit that is, or holds, the module of this name."""
    parts = name.split(".")
    return next((path for end in range(len(parts) + 1) if (path := ".".join(parts[:end])) in units), None)


def _outermost(names: list[str]) -> list[str]:
    every = set(names)
    return [name for name in dict.fromkeys(names) if holder_of(name, every) == name]
