"""Run blocks as CUDA graphs: captured once for each shape, and dropped when the weights move."""

from __future__ import annotations

import collections
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ..quant.layers import Storage
from .flatten import Shape, Unsupported, flatten, unflatten, weights_of

_SHAPES_KEPT = 8  # each holds a copy of a block's inputs and outputs


def capture(run: Callable[[], None], device: torch.device, pool: list[Any]) -> Callable[[], None]:
    """Record `run` without running it, and return its replay. Graphs given the same `pool` share scratch memory."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device):
        if not pool:
            pool += [torch.cuda.graph_pool_handle(), torch.cuda.Stream()]  # memory is reused only within a stream
        with torch.cuda.graph(graph, pool=pool[0], stream=pool[1], capture_error_mode="thread_local"):
            run()
    return graph.replay


@dataclass
class _Stage:
    """For one form of arguments. All blocks read and write the same tensors, so memory does not grow with depth."""

    inputs: list[torch.Tensor]
    outputs: list[torch.Tensor]
    result: Shape
    graphs: dict[str, tuple[tuple[Any, ...], Callable[[], None] | None]] = field(default_factory=dict)
    pool: list[Any] = field(default_factory=list)


class Replayer:
    def __init__(self) -> None:
        self._stages: collections.OrderedDict[tuple[Any, ...], _Stage] = collections.OrderedDict()
        self._failed: dict[type, str] = {}
        self._lock = threading.Lock()  # with several GPUs, the host samples on one thread for each

    def run(self, name: str, block: nn.Module, args: Any, kwargs: Any) -> tuple[Any, str | None]:
        """The result, and the reason if it was not replayed. Raises Unsupported before anything has run."""
        if type(block) in self._failed:
            raise Unsupported(self._failed[type(block)])
        inputs: list[torch.Tensor] = []
        arguments = flatten({"args": args} | kwargs, inputs)
        key = (type(block), arguments, tuple((t.shape, t.dtype, t.device) for t in inputs))
        # A graph reads weights by address, so it is right exactly while they are where it found them.
        addresses = tuple((weight.data_ptr(), weight.shape, weight.dtype) for weight in weights_of(block))
        layers = (module for module in block.modules() if isinstance(module, Storage))
        meaning = tuple(
            (layer.quench_specs, layer.quench_kernel and layer.quench_kernel.activations) for layer in layers
        )
        places = (addresses, meaning)  # another quantization may come to lie at the same addresses
        with self._lock:
            stage = self._stages.get(key)
            if stage is not None:
                self._stages.move_to_end(key)
        seen, replay = stage.graphs.get(name, (None, None)) if stage else (None, None)
        if stage is None or seen != places:
            out = type(block).forward(block, *args, **kwargs)  # also the warm-up, in which kernels are tuned
            self._remember(key, name, places, inputs, out)
            return out, "it is captured once its weights stay in one place for two calls"
        if replay is None:
            replay = self._capture(block, arguments, stage)
            stage.graphs[name] = places, replay
        for target, source in zip(stage.inputs, inputs, strict=True):
            target.copy_(source)
        replay()
        return unflatten(stage.result, (tensor.clone() for tensor in stage.outputs)), None

    def _remember(self, key: Any, name: str, places: Any, inputs: list[torch.Tensor], out: Any) -> None:
        outputs: list[torch.Tensor] = []
        try:
            result = flatten(out, outputs)
        except Unsupported as reason:
            self._failed[key[0]] = str(reason)
            return
        with self._lock:
            if key not in self._stages:
                blank = [[tensor.new_empty(tensor.shape) for tensor in tensors] for tensors in (inputs, outputs)]
                self._stages[key] = _Stage(blank[0], blank[1], result)
            stage = self._stages[key]
            stage.graphs[name] = places, None
            if not any(replay for _, replay in stage.graphs.values()):
                stage.pool.clear()  # a pool ends with its last graph
            while len(self._stages) > _SHAPES_KEPT:
                self._stages.popitem(last=False)

    def _capture(self, block: nn.Module, arguments: Shape, stage: _Stage) -> Callable[[], None]:
        def run() -> None:
            kwargs, results = unflatten(arguments, iter(stage.inputs)), []  # type: ignore[var-annotated]
            flatten(type(block).forward(block, *kwargs.pop("args"), **kwargs), results)
            for target, source in zip(stage.outputs, results, strict=True):
                target.copy_(source)

        try:
            return capture(run, stage.inputs[0].device, stage.pool)
        except RuntimeError as error:
            self._failed[type(block)] = f"it could not be captured ({str(error).strip().splitlines()[0][:200]})"
            raise Unsupported(self._failed[type(block)]) from error
