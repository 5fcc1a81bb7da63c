"""What cannot run on workers is refused by name, before the first step."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import NoReturn, TypeGuard, cast

import comfy.model_management
from torch import nn

from .....compile.blocks import denoiser_lists, find_blocks, holder_of
from .....compile.swap import wrapped
from .....errors import QuenchError
from .....families import anatomy_of
from .....families.record import Anatomy
from .....parallel.shards import check_groups, slice_of
from .....parallel.sizes import Mesh, Sizes
from ...call.blocks import OUTSIDE_BLOCKS
from ...call.plan import STOCK_COMPILES, Layout, Plan
from ...patcher.layers import HostStorage, host_layer_kind
from ...protocols import HostLayer, Options, Patcher
from ..attention import OVERRIDE, Override
from ..quantize import is_readable
from .foreign import patched_forward, patches_on, replaced_code

ROOT = "diffusion_model."
_NODES = {"offload": "Quench Offload", "calibration": "Quench Calibrate"}


def blocks_of(patcher: Patcher) -> dict[str, nn.Module]:
    """Those that go to the workers. A refiner of the text stays in the server."""
    network = patcher.get_model_object("diffusion_model")
    network = getattr(network, "_orig_mod", network)
    main = [block for blocks in denoiser_lists(network).values() for block in blocks.values()]
    unknown = sorted({type(block).__name__ for block in main if anatomy_of(block) is None})
    if unknown or not main:
        raise QuenchError(
            "Quench Parallel can divide the blocks of MiniMax H3, LTX-2, Flux, Wan and Qwen-Image, but this model has "
            f"{', '.join(unknown) or 'no repeated blocks'}. Remove the node."
        )
    return {name: block for name, block in find_blocks(network).items() if anatomy_of(block)}


def known_anatomy(block: nn.Module) -> Anatomy:
    """Of a block from `blocks_of`, which takes only those that have one."""
    return cast(Anatomy, anatomy_of(block))


def grid_for(blocks: Mapping[str, nn.Module], sizes: Sizes) -> Mesh:
    anatomies = {name: known_anatomy(block) for name, block in blocks.items()}
    heads = (operator.attrgetter(path)(block) for name, block in blocks.items() for path in anatomies[name].heads)
    grid = sizes.grid(math.gcd(*heads))
    for name, block in blocks.items():
        for path, layer in linears(block).items():
            if not is_readable(layer._parameters.get("weight")) or getattr(layer, "scale_weight", None) is not None:
                raise _stays(f"The weight of {name}.{path}, which another pack has packed,", "Use a stock loader")
            cut = slice_of(block, anatomies[name], path, layer.weight.shape, 0, grid.tp)
            check_groups(f"{name}.{path}", layer.quench_specs if isinstance(layer, HostStorage) else (), cut, grid.tp)
    return grid


def linears(block: nn.Module) -> dict[str, HostLayer]:
    return {name: layer for name, layer in block.named_modules() if _is_linear(layer)}


def _is_linear(module: nn.Module) -> TypeGuard[HostLayer]:
    return host_layer_kind(module) == "linear"


def block_of(key: str, blocks: Mapping[str, nn.Module]) -> str | None:
    """The block that holds what a patcher's key names."""
    return holder_of(key.removeprefix(ROOT), blocks) if key.startswith(ROOT) else None


def check_company(patcher: Patcher, plan: Plan, layout: Layout, blocks: Mapping[str, nn.Module], grid: Mesh) -> None:
    """The other nodes on the MODEL, which may come later than ours."""
    for key in plan.features.keys() & _NODES.keys():
        raise QuenchError(
            f"{_NODES[key]} needs the blocks in the server. Remove it or Quench Parallel from this MODEL."
        )
    if comfy.model_management.in_training:
        raise QuenchError("Quench Parallel cannot train. Remove it from this MODEL.")
    _check_compiling(plan, layout)
    backend = getattr(plan.features.get("attention"), "backend", "auto")
    if grid.ring > 1 and backend not in ("auto", "sdpa"):
        raise QuenchError(
            f"Attention backend {backend} gives no log-sum-exp, which the ring needs. Set it to auto, or use "
            "ulysses_size in place of ring_size, and an fsdp_size that divides the heads."
        )
    for what in _attached(patcher, blocks):
        raise _stays(what)
    check_options(patcher.model_options.get("transformer_options", {}))


def check_options(options: Options) -> None:
    for kind, patches in (*options.get("patches", {}).items(), *options.get("patches_replace", {}).items()):
        if patches and kind not in OUTSIDE_BLOCKS:
            each = patches.values() if isinstance(patches, dict) else patches
            raise _stays(f"The patch {kind!r} ({', '.join(dict.fromkeys(map(_name, each)))})")
    if (override := options.get(OVERRIDE)) is not None and type(override) is not Override:
        name = _name(getattr(override, "theirs", override))
        raise _stays(f"The attention override {name}", "Use Quench Attention in the place of its node")


class Guard:
    """What a wrapper does to a block for the length of one call cannot be seen before the run."""

    def __init__(self, name: str, block: nn.Module) -> None:
        self.name, self.block = name, block
        _, *self._parts = block.named_modules(prefix=name)
        *_, self._last = linears(block).values()

    def watching(self) -> AbstractContextManager[None]:
        """Any copy of the block's `forward` would call its last layer, which in the server has no LoRA."""
        for what in patched_forward(self.name, self.block):
            raise _stays(what)
        return wrapped(self._last, self._refuse)

    def check_parts(self) -> None:
        for what in patches_on(self._parts):
            raise _stays(what)

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise _stays(f"Code that calls the layers of {self.name} in the place of its forward")


def _check_compiling(plan: Plan, layout: Layout) -> None:
    if layout.eager == STOCK_COMPILES:
        raise _stays("TorchCompileModel's graph", "Use Quench Compile in its place")
    if plan.compiler is None or layout.eager:
        return
    if not layout.units.keys() <= find_blocks(layout.network).keys():
        raise QuenchError(
            "With Quench Parallel, only whole blocks can be compiled. In Quench Compile, set scope to blocks and name "
            "only blocks in keys."
        )
    settings = plan.compiler.settings
    if settings.save_packages or settings.captures or settings.replays:
        what = "save_packages" if settings.save_packages else "CUDA graphs"
        raise QuenchError(f"Quench Parallel's workers cannot use {what}. Turn that off in Quench Compile.")


def _attached(patcher: Patcher, blocks: Mapping[str, nn.Module]) -> Iterator[str]:
    inside = functools.partial(block_of, blocks=blocks)
    if patcher.get_additional_models_with_key("multigpu"):
        yield "The multi-GPU node's copy of the model"
    if "bypass_lora" in patcher.injections:
        yield "A bypass LoRA"
    if any(inside(key) for patches in patcher.hook_patches.values() for key in patches):
        yield "A hook LoRA"
    yield from (f"The weight wrapper on {key}" for key in patcher.weight_wrapper_patches if inside(key))
    yield from (f"The object patch {key!r}" for key in patcher.object_patches if inside(key))
    for name, block in blocks.items():
        yield from patches_on(block.named_modules(prefix=name))
    yield from replaced_code(blocks.values())


def _name(patch: object) -> str:
    return getattr(patch, "__qualname__", type(patch).__name__).replace(".<locals>", "")


def _stays(what: str, remedy: str = "Remove the node that adds it") -> QuenchError:
    return QuenchError(f"{what} cannot travel to Quench Parallel's workers. {remedy}, or remove Quench Parallel.")
