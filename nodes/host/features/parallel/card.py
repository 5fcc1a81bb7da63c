"""One worker shares the server's card, and the host knows nothing of the memory that it takes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import comfy.model_management as management
from torch import nn

from .....parallel.sizes import Mesh
from ...protocols import HostModel, Patcher
from . import shipping
from .loading import EVERYTHING

_sampling: list[HostModel] = []  # module trees


def _loaded(model: HostModel) -> list[object]:
    return [each for each in management.current_loaded_models if each.real_model and each.real_model() is model]


def make_room(patcher: Patcher, blocks: Mapping[str, nn.Module], grid: Mesh, shape: Sequence[int]) -> None:
    if management.is_device_cpu(patcher.load_device):
        return
    needed = max(patcher.memory_required(shape), management.minimum_inference_memory())
    if shipping.must_travel(patcher.model, blocks, grid):
        needed += shipping.share_of(patcher.model, blocks, grid)
        if patcher.is_dynamic():  # it would keep the blocks' pages from a run without workers
            patcher.partially_unload(None, EVERYTHING)
    management.free_memory(needed, patcher.load_device, keep_loaded=_loaded(patcher.model))
    management.soft_empty_cache()


@contextlib.contextmanager
def sampling(model: HostModel) -> Iterator[None]:
    """The workers keep this tree's blocks, whatever the host unloads meanwhile."""
    _sampling.append(model)
    try:
        yield
    finally:
        _sampling.pop()


def on_detach(patcher: Patcher, unloaded: bool) -> None:
    if patcher.model not in _sampling and (unloaded or _is_crowded_out(patcher)):
        shipping.recall(patcher.model)


def _is_crowded_out(patcher: Patcher) -> bool:
    """Whether it has left the host's list for a clone without workers, whose blocks would not fit beside theirs."""
    if _loaded(patcher.model) or not shipping.is_shipped(patcher.model):  # as when a clone has only been freed
        return False
    needed = patcher.model_size() + management.minimum_inference_memory()
    return management.get_free_memory(patcher.load_device) < needed
