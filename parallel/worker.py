"""One rank. It holds blocks, and runs the server's programs on them."""

from __future__ import annotations

import datetime
import gc
import os
import pickle
import socket
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from ..compile.flatten import unflatten
from ..compile.history import History, Process
from ..compile.host import Host
from ..compile.options import CompileOptions
from ..compile.runner import Compiler, Runner
from ..families import anatomy_of
from ..families.record import Anatomy, Arguments
from ..kernels.trace import Trace, recording
from .cluster import is_loopback
from .collectives import Attend, Context
from .layers import ParallelLinear, Place
from .program import Answer, Parcel, Program, RunBlock
from .shards import ShardWeights
from .sizes import Mesh
from .stores import Sharded, Whole

_PATIENCE = datetime.timedelta(hours=1)  # with a rank that is compiling. The server notices one that has died
_set_timeout = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout  # as torch 2.11 names it


class WorkerHooks(Protocol):
    """What a worker needs of the program whose blocks it runs."""

    def adopt(self, block: nn.Module, anatomy: Anatomy) -> None:
        """Make each module in the anatomy's `keys` tell `shared_attention` where they come from."""

    def arguments(self, given: Arguments) -> Arguments:
        """A block's arguments, with which its attention goes to `shared_attention`."""

    def attention(
        self, backend: str | None, device: torch.device, status: dict[str, Any]
    ) -> AbstractContextManager[Attend]:
        """Attention on one device. It may add to the `status` that goes back to the server."""


@dataclass
class _Model:
    stores: dict[str, Whole] = field(default_factory=dict)
    places: dict[str, dict[str, list[Place]]] = field(default_factory=dict)
    blocks: dict[str, nn.Module] = field(default_factory=dict)
    bound: set[str] = field(default_factory=set)
    compiler: Compiler | None = None


class Worker:
    def __init__(self, factory: Callable[[], WorkerHooks], device: str) -> None:
        self._hooks, self._device = factory(), torch.device("cuda:0" if device == "cuda" else device)
        self._models: dict[int, _Model] = {}
        self._meshes: dict[tuple[tuple[str, int], ...], DeviceMesh] = {}
        self._compilers: list[Compiler] = []
        self._store: dist.Store | None = None
        gc.freeze()  # what the imports made would slow every collection

    def describe(self) -> dict[str, int | str]:
        name = torch.cuda.get_device_name() if self._device.type == "cuda" else "cpu"
        return {"pid": os.getpid(), "device": name, "torch": str(torch.__version__)}

    def listen(self, host: str, size: int) -> int:
        """Open the rendezvous store. By itself it would listen on every interface."""
        with socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as server:
            port = server.getsockname()[1]
            self._store = dist.TCPStore(
                host, port, size, True, wait_for_workers=False, master_listen_fd=server.detach()
            )
        return port

    def join(self, rank: int, size: int, host: str, meeting: str | int, threads: int | None) -> None:
        """`meeting` is a file if all ranks are on one machine, else rank 0's port."""
        if is_loopback(host):
            loopback = "lo0" if sys.platform == "darwin" else "lo"
            os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
        if threads:
            torch.set_num_threads(threads)
        if isinstance(meeting, str):
            self._store = dist.FileStore(meeting, size)
        elif rank:
            self._store = dist.TCPStore(host, meeting, size)
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)  # Ray shows each worker only its own
        backend = "nccl" if self._device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=self._store, rank=rank, world_size=size, timeout=_PATIENCE)

    def leave(self) -> None:
        self.drop(*self._models)
        self._meshes.clear()
        if dist.is_initialized():
            dist.destroy_process_group()
        self._store = None

    def free_memory(self) -> int | None:
        """None on a CPU."""
        if self._device.type != "cuda":
            return None
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info()[0]

    def drop(self, *keys: int) -> None:
        for key in keys:
            self._models.pop(key, None)
        gc.collect()  # runners and FSDP2's state are cyclic
        self.free_memory()

    def keep_weights(self, key: int, grid: Mesh, name: str, weights: ShardWeights) -> None:
        model = self._models.setdefault(key, _Model())
        buffer = weights.buffer.view().to(self._device, copy=True)
        if grid.fsdp == 1:
            model.stores[name] = Whole(buffer)
        else:
            mesh = self._mesh(rest=grid.workers // (grid.fsdp * grid.tp), fsdp=grid.fsdp, tp=grid.tp)
            model.stores[name] = Sharded(buffer, mesh["fsdp"])
        model.places[name] = weights.places
        if model.blocks.pop(name, None) is not None:
            gc.collect()

    def keep_block(self, key: int, name: str, pickled: bytes, compiling: tuple[CompileOptions, bool] | None) -> None:
        """Everything of a block but its linear weights. `compiling` are the arguments of a `Compiler`."""
        model, block = self._models[key], pickle.loads(pickled).to(self._device)
        anatomy = anatomy_of(block)
        assert anatomy is not None
        self._hooks.adopt(block, anatomy)
        if compiling is not None:
            model.compiler = next(
                (each for each in self._compilers if (each.settings, each.optional) == compiling), None
            )
            if model.compiler is None:
                self._compilers.append(Compiler(*compiling))
                model.compiler = self._compilers[-1]
            Runner(name, model.compiler, Host()).attach(block)
        model.blocks[name] = block
        model.bound.discard(name)

    @torch.no_grad()
    def run(self, key: int, grid: Mesh, backend: str | None, program: Program) -> Answer:
        model, trace, status = self._models[key], Trace(), dict[str, Any]()
        Context.sent = 0
        self.arrange(grid)
        with self._hooks.attention(backend, self._device, status) as Context.attend:
            values = self._follow(model, program, trace)
        wanted = program.wanted if dist.get_rank() % grid.tp == 0 else ()
        status |= {
            "trace": trace,
            **_compiled(model),
            "graphs_compiled": Process.graphs_compiled,
            "weight_bytes": _weight_bytes(model),
        }
        return Answer({number: Parcel.of(values[number]) for number in wanted}, Context.sent, status)

    def _follow(self, model: _Model, program: Program, trace: Trace) -> dict[int, torch.Tensor]:
        last = {number: at for at, step in enumerate(program.steps) for number in (*step.results, *step.reads)}
        last |= dict.fromkeys(program.wanted, len(program.steps))
        coming = [step.name for step in program.steps if isinstance(step, RunBlock)]
        values: dict[int, torch.Tensor] = {}
        for at, step in enumerate(program.steps):
            for number in set(step.reads) - values.keys():
                values[number] = program.inputs[number].view().to(self._device, copy=True)
            reads = [values[number] for number in step.reads]
            if isinstance(step, RunBlock):
                kept = {id(values[number]) for number in step.reads if last[number] > at}
                with recording(trace, coming.pop(0)):
                    results = self._block(model, step, reads, kept, next(iter(coming), None))
            else:
                results = step.apply(*reads)
            values.update(zip(step.results, results, strict=True))
            values = {number: value for number, value in values.items() if last[number] > at}
        return values

    def _block(
        self, model: _Model, step: RunBlock, reads: list[torch.Tensor], kept: set[int], following: str | None
    ) -> tuple[torch.Tensor, ...]:
        block, store = model.blocks[step.name], model.stores[step.name]
        anatomy, arguments = anatomy_of(block), unflatten(step.arguments, iter(reads))
        assert anatomy is not None
        # Blocks write into their streams.
        arguments |= {name: arguments[name].clone() for name in anatomy.streams if id(arguments[name]) in kept}
        Context.runs, Context.own_mask = step.runs, anatomy.own_mask
        buffer = store.fetch()
        if following not in (None, step.name):
            model.stores[following].prefetch()
        if step.name not in model.bound:
            for name, part in block.named_modules():
                if isinstance(part, ParallelLinear):
                    part.bind(buffer, model.places[step.name][name])
            model.bound.add(step.name)
        if anatomy.unbatched:
            arguments |= {name: arguments[name][0] for name in anatomy.streams}
        out = block(**self._hooks.arguments(anatomy.closed(arguments)))
        store.release()
        results = out if isinstance(out, tuple) else (out,)
        return tuple(result[None] for result in results) if anatomy.unbatched else results

    def _mesh(self, **sizes: int) -> DeviceMesh:
        """Without the axes of one rank: each group has threads that poll, whether it is used or not."""
        axes = {name: size for name, size in sizes.items() if size > 1}
        if (key := tuple(axes.items())) not in self._meshes:
            mesh = init_device_mesh(self._device.type, tuple(axes.values()), mesh_dim_names=tuple(axes))
            for group in mesh.get_all_groups():  # they do not inherit it
                _set_timeout(_PATIENCE, group)
            self._meshes[key] = mesh
        return self._meshes[key]

    def arrange(self, grid: Mesh) -> None:
        """All ranks make their groups together, also those that a small batch will leave idle."""
        Context.mesh = self._mesh(replica=grid.replicas, ring=grid.ring, ulysses=grid.ulysses, tp=grid.tp)


def _compiled(model: _Model) -> dict[str, object]:
    """How the model's blocks have run, and the recompiles since the last answer."""
    history = model.compiler.history if model.compiler else History()
    recompiles, history.recompiles = history.recompiles, []
    ran = [name for name, block in model.blocks.items() if name in history.blocks and "forward" in vars(block)]
    return {"blocks": [(name, history.ways[name], history.blocks[name]) for name in ran], "recompiles": recompiles}


def _weight_bytes(model: _Model) -> int:
    small = (x for block in model.blocks.values() for x in (*block.parameters(), *block.buffers()))
    return sum(store.nbytes for store in model.stores.values()) + sum(x.nbytes for x in small)
