"""Keep account of what the workers hold, and send them only what has changed."""

from __future__ import annotations

import itertools
import pickle
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import comfy.cli_args
import comfy.model_management as management
from torch import nn

from .....parallel.pool import POOL, Job
from .....parallel.sizes import Mesh
from ...call.plan import Layout, Plan
from ...patcher.weights import is_packed
from ...protocols import HostModel, Patch, Patcher
from .checks import linears
from .loading import block_bytes
from .packing import Packer, travelling_dtype, travelling_format

if TYPE_CHECKING:
    from .....parallel.worker import WorkerHooks

_GRACE_SECONDS = 30  # the host frees a node's old MODEL before it makes the new one
_keys, _lock = itertools.count(), threading.RLock()

poll = management.throw_exception_if_processing_interrupted


class _Sent(NamedTuple):
    merges: Hashable
    patches: list[list[Patch]]  # which `merges` names by identity
    specs: list[dict[str, str]]


@dataclass
class Shipment:
    """The blocks of one module tree on the workers."""

    form: Hashable
    owner: weakref.ref[object]
    key: int = field(default_factory=_keys.__next__)
    weights: dict[str, _Sent] = field(default_factory=dict)
    rest: Hashable = None  # for which patches and plan the rest of the blocks was sent


_shipments: dict[weakref.ref[HostModel], Shipment] = {}


def hooks_factory() -> Callable[[], WorkerHooks]:
    """A closure, which travels by value: ComfyUI must be found and set up before any of our nodes is imported."""
    folder, flags = str(Path(comfy.cli_args.__file__).parents[1]), pickle.dumps(vars(comfy.cli_args.args))
    name = f"{__package__}.worker_hooks"

    def factory() -> WorkerHooks:
        import importlib
        import sys

        sys.path.insert(0, folder)
        vars(importlib.import_module("comfy.cli_args").args).update(pickle.loads(flags))
        return importlib.import_module(name).ComfyWorkerHooks()

    return factory


def adopt(model: HostModel, owner: object) -> None:
    """The workers keep the tree's weights for as long as `owner` lives, and a little longer."""
    weakref.finalize(owner, _sweep_later).atexit = False
    with _lock:
        if shipment := _shipments.get(weakref.ref(model)):
            shipment.owner = weakref.ref(owner)


def is_shipped(model: HostModel) -> bool:
    return weakref.ref(model) in _shipments


def must_travel(model: HostModel, blocks: Mapping[str, nn.Module], grid: Mesh) -> bool:
    shipment = _shipments.get(weakref.ref(model))
    return shipment is None or shipment.form != _form(model, grid) or len(shipment.weights) < len(blocks)


def recall(model: HostModel) -> None:
    """Returns when the memory is free, as the host is about to measure it."""
    _drop(lambda tree, _: tree is model, wait=True)


def _sweep() -> None:
    _drop(lambda tree, shipment: tree is None or shipment.owner() is None)


def _sweep_later() -> None:
    if _shipments:
        timer = threading.Timer(_GRACE_SECONDS, _sweep)
        timer.daemon = True
        timer.start()


def _drop(chosen: Callable[[HostModel | None, Shipment], bool], wait: bool = False) -> None:
    with _lock:
        for tree in [tree for tree, shipment in _shipments.items() if chosen(tree(), shipment)]:
            POOL.tell("drop", _shipments.pop(tree).key, wait=wait)


def share_of(model: HostModel, blocks: Mapping[str, nn.Module], grid: Mesh) -> int:
    """The bytes of weights on one worker, roughly."""
    whole, dtype = block_bytes(blocks), model.get_dtype_inference()
    for layer in (layer for block in blocks.values() for layer in linears(block).values()):
        if not is_packed(weight := layer.weight) and not travelling_format(layer):
            whole += weight.numel() * travelling_dtype(layer, weight, dtype).itemsize - weight.nbytes
    gathered = 2 * whole // len(blocks) if grid.fsdp > 1 else 0
    return (whole // grid.fsdp + gathered) // grid.tp


def _form(model: HostModel, grid: Mesh) -> Hashable:
    return POOL.epoch, grid.workers, grid.tp, grid.fsdp, model.get_dtype_inference()


def ship(
    patcher: Patcher, plan: Plan, layout: Layout, blocks: Mapping[str, nn.Module], grid: Mesh, owner: object
) -> tuple[int, dict[str, int]]:
    """Returns the key under which the workers hold the blocks, and the bytes that were sent."""
    model, sent = patcher.model, {"weight_bytes_sent": 0, "patch_bytes_sent": 0}
    form = _form(model, grid)
    with _lock:
        _drop(lambda tree, old: old.form != form if tree is model else tree is None or old.owner() is None)
        shipment = _shipments.setdefault(weakref.ref(model), Shipment(form, weakref.ref(owner)))
        shipment.owner = weakref.ref(owner)
    POOL.wait(POOL.everyone("arrange", grid), poll)
    if not shipment.weights:
        management.soft_empty_cache()
        needed = share_of(model, blocks, grid) + management.minimum_inference_memory()
        if any(free is not None and free < needed for free in POOL.wait(POOL.everyone("free_memory"), poll)):
            _drop(lambda tree, _: tree is not model)
    if shipment.rest != (rest := (patcher.patches_uuid, weakref.ref(plan))):
        shipment.rest = None
        earlier: list[Job] = []
        for name, block in blocks.items():
            jobs = _ship_block(shipment, Packer(patcher, name, block, grid.tp), name, plan, layout, grid, sent)
            POOL.wait(earlier, poll)  # so that two blocks at most are under way
            earlier = jobs
        POOL.wait(earlier, poll)
        shipment.rest = rest
    return shipment.key, sent


def _ship_block(
    shipment: Shipment, packer: Packer, name: str, plan: Plan, layout: Layout, grid: Mesh, sent: dict[str, int]
) -> list[Job]:
    ranks = range(grid.workers)
    if name not in shipment.weights or shipment.weights[name].merges != packer.merges:
        buffers, specs = packer.weights()
        shared = [POOL.share(each) for each in buffers]
        for rank in ranks:
            POOL.call(rank, "keep_weights", shipment.key, grid, name, shared[rank % grid.tp])
        shipment.weights[name] = _Sent(packer.merges, [split.merged for split in packer.loras.values()], specs)
        sent["weight_bytes_sent"] += sum(each.buffer.data.nbytes for each in buffers)
    if plan.record:
        plan.record.loras |= {packer.key(path): split.label for path, split in packer.loras.items() if split.label}
    rests = [packer.rest(rank, specs, layout) for rank, specs in enumerate(shipment.weights[name].specs)]
    sent["patch_bytes_sent"] += sum(map(len, rests))
    compiler = plan.compiler if name in layout.units and not layout.eager else None
    compiling = compiler and (replace(compiler.settings, cuda_graphs=False), compiler.optional)
    shared = [POOL.share(each) for each in rests]
    return [POOL.call(rank, "keep_block", shipment.key, name, shared[rank % grid.tp], compiling) for rank in ranks]
