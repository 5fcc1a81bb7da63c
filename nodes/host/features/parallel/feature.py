"""The model runs in the server as ever, but its calls of blocks are only recorded, for the workers to carry out."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any

import comfy.model_management as management
import torch
from comfy.patcher_extension import CallbacksMP, WrappersMP

from .....compile.arguments import by_name
from .....compile.swap import wrapped
from .....errors import QuenchError
from .....families import anatomy_of
from .....kernels.attention import ops as attention
from .....parallel.cluster import given_address, require_ray
from .....parallel.interleave import current_replica
from .....parallel.pool import POOL, check_devices
from .....parallel.program import Answer
from .....parallel.recorder import Recorder, Share
from .....parallel.sizes import Mesh, Sizes
from ...call.blocks import BOOKKEEPING
from ...call.feature import Call, Feature
from ...call.plan import Layout, plan_of, set_feature
from ...patcher.record import KEY
from ...protocols import Executor, Patcher
from ..attention import OVERRIDE
from ..optimize import drop_chosen_offload
from . import card, shipping
from .cfg import is_patched, side_by_side
from .checks import Guard, blocks_of, check_company, check_options, grid_for
from .loading import decoded_layers, without_blocks

_COUNTS = ("weight_bytes_sent", "patch_bytes_sent", "round_trips", "bytes_to_workers", "bytes_from_workers")
_KEY = f"{KEY}_parallel"  # the plan replaces the wrappers and callbacks that have its own key


def set_parallel(source: Patcher, sizes: Sizes) -> Patcher:
    out, feature = source.clone(), None
    wrappers: dict[str, Callable[..., object]] = {
        WrappersMP.OUTER_SAMPLE: _sample,
        WrappersMP.CALC_COND_BATCH: side_by_side,
    }
    for kind in wrappers:
        out.remove_wrappers_with_key(kind, _KEY)
    out.remove_callbacks_with_key(CallbacksMP.ON_DETACH, _KEY)
    if sizes.workers > 1:
        drop_chosen_offload(out)
        grid_for(blocks_of(source), sizes)
        check_devices(sizes.workers, str(sizes), source.load_device)
        require_ray()
        given_address()
        shipping.adopt(out.model, feature := Parallel(sizes))
        for kind, wrapper in wrappers.items():
            out.add_wrapper_with_key(kind, _KEY, wrapper)
        out.add_callback_with_key(CallbacksMP.ON_DETACH, _KEY, card.on_detach)
    if feature or "parallel" in plan_of(out).features:
        set_feature(out, "parallel", feature)
    return out


def _sample(executor: Executor, noise: torch.Tensor, *args: object, **kwargs: object) -> torch.Tensor:
    """Around the whole run: a ControlNet that needs its VAE has the host load the MODEL again in the first step."""
    patcher: Patcher = executor.class_obj.model_patcher
    if not isinstance(feature := plan_of(patcher).features.get("parallel"), Parallel):
        return executor(noise, *args, **kwargs)
    blocks = blocks_of(patcher)
    card.make_room(patcher, blocks, grid_for(blocks, feature.sizes), noise.shape)
    with card.sampling(patcher.model), without_blocks(patcher, blocks):
        return executor(noise, *args, **kwargs)


class Parallel(Feature):
    """Apart from its sizes, its state is about the last sampling run."""

    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        self._run: tuple[int, Mesh, list[Guard]] | None = None
        self._start_counting()

    def _start_counting(self) -> None:
        self._counts = collections.Counter(dict.fromkeys(_COUNTS, 0))
        self._workers: list[dict[str, Any]] = []
        self._notes: list[str] = []

    def begin(self, patcher: Patcher) -> None:
        self._start_counting()
        plan, blocks = plan_of(patcher), blocks_of(patcher)
        grid, layout = grid_for(blocks, self.sizes), Layout(plan, patcher.model.diffusion_model, patcher)
        check_company(patcher, plan, layout, blocks, grid)
        check_devices(grid.workers, str(self.sizes), patcher.load_device)
        POOL.ready(grid.workers, str(self.sizes), patcher.load_device.type, shipping.hooks_factory(), shipping.poll)
        key, sent = shipping.ship(patcher, plan, layout, blocks, grid, self)
        self._counts.update(sent)
        self._workers = [each | {"programs": 0, "bytes_exchanged": 0} for each in POOL.described]
        self._run = key, grid, [Guard(name, block) for name, block in blocks.items()]
        if decoded := decoded_layers(blocks):
            self._notes.append(f"{len(decoded)} layers have no packed form in Quench, and travel decoded")
        if not management.is_device_cpu(patcher.offload_device):
            self._notes.append(
                "with --highvram or --gpu-only the server keeps all blocks on its GPU, beside a worker's: start "
                "ComfyUI without them"
            )
        if grid.ring > 1:
            self._notes.append("the ring runs on PyTorch's attention")

    def run(self, call: Call, proceed: Callable[[], torch.Tensor]) -> torch.Tensor:
        if self._run is None:
            raise QuenchError("A node calls this MODEL outside a sampling run, where Quench Parallel has no workers.")
        _, grid, guards = self._run
        replicas = range(grid.replicas)
        if (own := current_replica.get()) is not None:
            replicas = replicas[own.index * self.sizes.dp_size :][: self.sizes.dp_size]
        check_options(call.options)
        recorder = Recorder(replicas, grid.parts, functools.partial(self._send, call), is_patched(call.options))
        with contextlib.ExitStack() as stack:
            stack.callback(recorder.forget)
            for guard in guards:
                stack.enter_context(guard.watching())
                stack.enter_context(wrapped(guard.block, functools.partial(_record, recorder, guard)))
            out = proceed()
            recorder.flush()  # what a patch has kept for later
            return out

    def _send(self, call: Call, shares: list[Share]) -> list[Answer]:
        assert self._run is not None
        key, grid, _ = self._run
        backend, jobs = getattr(call.options.get(OVERRIDE), "backend", None), []
        for share in shares:
            program = POOL.share(share.program) if grid.tp > 1 else share.program
            jobs += [
                POOL.call(rank, "run", key, grid, backend, program) for rank in grid.ranks(share.replica, share.part)
            ]
            self._counts["bytes_to_workers"] += sum(parcel.data.nbytes for parcel in share.program.inputs.values())
        self._counts["round_trips"] += 1
        if (own := current_replica.get()) is not None:
            own.give_way()
        answers = POOL.wait(jobs, shipping.poll)
        for job, answer in zip(jobs, answers, strict=True):
            self._take_in(call, self._workers[job.rank], answer)
        return answers[:: grid.tp]

    def _take_in(self, call: Call, worker: dict[str, Any], answer: Answer) -> None:
        """What ran on the workers goes to the report, and to Quench Attention's watch for NaN."""
        status = answer.status
        self._counts["bytes_from_workers"] += sum(parcel.data.nbytes for parcel in answer.outputs.values())
        worker["programs"] += 1
        worker["bytes_exchanged"] += answer.exchanged
        worker |= {name: status[name] for name in ("weight_bytes", "graphs_compiled")}
        call.layout.trace.update(status["trace"])
        if compiler := call.plan.compiler:
            for block in status["blocks"]:
                compiler.history.ran(*block)
            compiler.history.recompiles += status["recompiles"] if worker is self._workers[0] else []
        if watch := attention.current_watch.get():
            ran, checksum = status["attention"]
            watch.ran.update(dict.fromkeys(ran))
            attention.checksum_on(call.x.device).add_(checksum)

    def end(self, patcher: Patcher) -> None:
        idle = sum(not worker["programs"] for worker in self._workers)
        if self._run is not None and 0 < idle < len(self._workers):
            self._notes.append(
                f"{idle} of {len(self._workers)} workers had nothing to do: dp_size needs a batch at least as large, "
                "and cfg_size a cfg above 1 (with another node's patch, also prompts that ComfyUI can batch)"
            )
            logging.warning("Quench: %s.", self._notes[-1])
        if self._run is not None:
            POOL.tell("free_memory", wait=True)  # of its activations, before the VAE needs the card
        self._run = None

    def report(self) -> dict[str, Any]:
        held = max((worker.get("weight_bytes", 0) for worker in self._workers), default=0)
        ran = f"{len(self._workers)} workers with up to {held / 1e6:,.1f} MB each" if self._workers else "not run yet"
        return {
            **dataclasses.asdict(self.sizes),
            **self._counts,
            "workers": self._workers,
            "notes": self._notes,
            "summary": "; ".join([f"Parallel ({self.sizes}): {ran}", *self._notes]),
        }


def _record(recorder: Recorder, guard: Guard, _: object, /, *args: object, **kwargs: object) -> object:
    arguments, anatomy = by_name(guard.block, args, kwargs)[1], anatomy_of(guard.block)
    assert anatomy is not None
    options = arguments.get("transformer_options") or {}
    check_options(options)  # a patch around the block, or a wrapper inside the call, may have added one
    guard.check_parts()
    arguments["transformer_options"] = {
        key: value
        for key, value in options.items()
        if key not in BOOKKEEPING and type(value) in (bool, int, float, str)
    }
    return recorder.block(guard.name, anatomy, arguments)
