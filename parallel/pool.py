"""The workers of this process, as Ray actors. They are started once, and serve every MODEL and choice of sizes."""

from __future__ import annotations

import collections
import contextlib
import os
import sys
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from .. import __file__ as package_file
from .. import __version__
from ..errors import QuenchError
from .cluster import ADDRESS, Cluster, given_address

if TYPE_CHECKING:
    from ray import ObjectRef
    from ray.actor import ActorHandle

    from .worker import WorkerHooks

_PLACEMENT_SECONDS = 120

Poll = Callable[[], None]  # raises to cancel


@dataclass(eq=False)
class Job:
    rank: int
    done: bool = False
    result: Any = None


def _shell() -> type:
    """Defined in a function, so that it travels by value: a new worker cannot import this package by name."""

    class QuenchWorker:
        def start(self, path: str, version: str, factory: Callable[[], WorkerHooks], device: str) -> None:
            import importlib
            import importlib.util

            spec: Any = importlib.util.spec_from_file_location("quench-on-a-worker", path)
            spec.loader.exec_module(package := importlib.util.module_from_spec(spec))
            if package.__version__ != version:
                raise ImportError(f"it has Quench {package.__version__}, and the server has {version}")
            self.worker = importlib.import_module("comfyui_quench.parallel.worker").Worker(factory, device)

        def place(self) -> tuple[str, str]:
            import ray

            node: Any = ray._private.worker._global_node
            return node.node_ip_address, node.get_session_dir_path()

        def call(self, method: str, *args: object) -> object:
            return getattr(self.worker, method)(*args)

    return QuenchWorker


def check_devices(count: int, what: str, device: torch.device) -> None:
    """What can be known without starting Ray."""
    if sys.platform == "win32":
        raise QuenchError(
            "Quench Parallel does not run on Windows, which has no NCCL, and where gloo cannot be kept on loopback. "
            "Use WSL, or remove the node."
        )
    if device.type not in ("cpu", "cuda"):
        raise QuenchError(f"Quench Parallel runs on CUDA, ROCm and CPUs, but this MODEL is on {device}. Remove it.")
    if device.type == "cuda" and not torch.distributed.is_nccl_available():
        raise QuenchError("Quench Parallel needs NCCL on GPUs, and this build of torch lacks it. Install another.")
    if device.type == "cuda" and given_address() is None and count > torch.cuda.device_count():
        raise _too_few(count, what, f"this machine shows {torch.cuda.device_count()} GPUs")


def _too_few(count: int, what: str, found: str) -> QuenchError:
    return QuenchError(f"{what} needs {count} workers, but {found}. Lower the sizes, or name a cluster in {ADDRESS}.")


class Pool:
    def __init__(self) -> None:
        self.cluster = Cluster()
        self.size = 0  # of the process group. Any further actors wait, empty, for larger sizes
        self.epoch = 0  # counts the times that the workers have lost what they held
        self.described: list[dict[str, Any]] = []
        self._ray: Any = None
        self._actors: list[ActorHandle] = []
        self._kind: str | None = None
        self._flying: dict[ObjectRef, Job] = {}

    def ready(self, count: int, what: str, device: str, factory: Callable[[], WorkerHooks], poll: Poll) -> None:
        """Have `count` ranks in one process group. `factory` runs once on each."""
        # One may have died while idle. One may be stuck in a step that was cancelled, so a second cancel ends them.
        busy = self._unfinished(list(self._flying), 0)
        with contextlib.suppress(QuenchError), self._all_or_none() if busy else contextlib.nullcontext():
            self.wait([self.call(rank, "describe") for rank in range(len(self._actors))], poll)
        if (self.size, self._kind) == (count, device):
            return
        if self._kind != device:
            self.stop()
        self._ray = self.cluster.connect()
        found = int(self._ray.cluster_resources().get("GPU", 0))
        if device == "cuda" and count > found:
            raise _too_few(count, what, f"the Ray cluster has {found} GPUs")
        with self._all_or_none():
            self.wait(self.everyone("leave"), poll)
            self.size, self.epoch, self._kind = 0, self.epoch + 1, device
            self._join(self._grow(count, what, device, factory, poll)[:count], poll)

    def call(self, rank: int, method: str, *args: object) -> Job:
        """Each worker does its jobs in order."""
        return self._track(rank, self._actors[rank].call.remote(method, *args))

    def everyone(self, method: str, *args: object) -> list[Job]:
        return [self.call(rank, method, *args) for rank in range(self.size)]

    def tell(self, method: str, *args: object, wait: bool = False) -> None:
        """For any thread, and it never fails. It does not `wait` behind a step that was cancelled."""
        told: list[ObjectRef] = [actor.call.remote(method, *args) for actor in self._actors[: self.size]]
        if wait and told and not self._unfinished(list(self._flying), 0):
            self._unfinished(told, 10)

    def share(self, value: object) -> ObjectRef:
        """An argument for several calls, stored once."""
        return self._ray.put(value)

    def wait(self, jobs: Sequence[Job], poll: Poll) -> list[Any]:
        """Any job's failure stops all workers, as the others may be waiting for it in a collective."""
        while not all(job.done for job in jobs):
            if not set(jobs) & set(self._flying.values()):
                raise QuenchError("Quench Parallel's workers were stopped. Queue the prompt again.")
            poll()
            for done in self._ray.wait(list(self._flying), timeout=0.1)[0]:
                job = self._flying.pop(done)
                try:
                    job.result, job.done = self._ray.get(done), True
                except self._ray.exceptions.RayError as error:
                    raise self._failure(job.rank, error) from error
        return [job.result for job in jobs]

    def stop(self) -> None:
        actors, self._actors, self._flying, self.described = self._actors, [], {}, []
        self.size, self.epoch = 0, self.epoch + 1
        for actor in actors:
            with contextlib.suppress(Exception):  # Ray itself may be what has gone
                self._ray.kill(actor)

    def close(self) -> None:
        self.stop()
        self.cluster.close()

    def _grow(
        self, count: int, what: str, device: str, factory: Callable[[], WorkerHooks], poll: Poll
    ) -> list[tuple[str, str]]:
        """Returns each actor's address and Ray's folder there."""
        needs: dict[str, float | str] = {"num_cpus": 0, "num_gpus": 1}
        if device == "cpu":  # Ray places an actor that needs nothing at random, whatever the strategy
            needs = {"num_cpus": 0.01, "scheduling_strategy": "SPREAD"}
        kind = self._ray.remote(**needs)(_shell())
        first, deadline = len(self._actors), time.monotonic() + _PLACEMENT_SECONDS

        def patient() -> None:
            poll()
            if time.monotonic() > deadline:
                raise _too_few(count, what, f"Ray has found no room for them in {_PLACEMENT_SECONDS} s")

        self._actors += [kind.remote() for _ in range(first, count)]
        ranks = list(enumerate(self._actors))
        places = self.wait([self._track(rank, actor.place.remote()) for rank, actor in ranks], patient)
        start = (package_file, __version__, factory, device)
        self.wait([self._track(rank, actor.start.remote(*start)) for rank, actor in ranks[first:]], poll)
        crowd = collections.Counter(places)
        order = sorted(range(len(places)), key=lambda rank: (-crowd[places[rank]], places[rank]))
        self._actors = [self._actors[rank] for rank in order]  # neighbouring ranks share a machine
        return [places[rank] for rank in order]

    def _join(self, places: list[tuple[str, str]], poll: Poll) -> None:
        (host, folder), count = places[0], len(places)
        meeting = os.path.join(folder, f"quench-{uuid.uuid4().hex}")
        if len(set(places)) > 1:
            (meeting,) = self.wait([self.call(0, "listen", host, count)], poll)
        threads = [max(1, torch.get_num_threads() // places.count(place)) for place in places]
        self.wait([self.call(rank, "join", rank, count, host, meeting, threads[rank]) for rank in range(count)], poll)
        self.size = count
        described = self.wait(self.everyone("describe"), poll)
        self.described = [each | {"host": place[0]} for each, place in zip(described, places, strict=True)]

    @contextlib.contextmanager
    def _all_or_none(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.stop()
            raise

    def _unfinished(self, references: list[ObjectRef], seconds: float) -> list[ObjectRef]:
        return references and self._ray.wait(references, num_returns=len(references), timeout=seconds)[1]

    def _track(self, rank: int, reference: ObjectRef) -> Job:
        job = self._flying[reference] = Job(rank)
        return job

    def _failure(self, rank: int, error: Exception) -> QuenchError:
        """A rank's death reaches its neighbours as a broken connection, and sometimes before it reaches Ray."""
        cause = getattr(error, "cause", None)
        if cause is not None:
            probes = [actor.place.remote() for actor in self._actors]
            for done in self._ray.wait(probes, num_returns=len(probes), timeout=2)[0]:
                try:
                    self._ray.get(done)
                except self._ray.exceptions.RayError:
                    rank, cause = probes.index(done), None
        self.stop()
        if cause is None:
            return QuenchError(
                f"Quench Parallel's worker {rank} has died: it was killed, or its machine ran out of memory. "
                "Queue the prompt again, and new workers start."
            )
        remedy = "New workers start with the next prompt."
        if isinstance(cause, torch.OutOfMemoryError):
            remedy = "Give more devices to tp_size or fsdp_size, or quantize to fewer bits."
        elif isinstance(cause, (ImportError, FileNotFoundError)):
            remedy = "Every machine needs the same ComfyUI and Quench, at the same paths."
        said = f"{type(cause).__name__}: {str(cause)[:800].rstrip('. ')}"
        return QuenchError(f"Quench Parallel's worker {rank} failed with {said}. {remedy}")


POOL = Pool()
