"""Call a package: real tensors run the built code, while fake tensors and tracing run the graph that it came from."""

from __future__ import annotations

import io
import threading
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path

import torch
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._python_dispatch import _disable_current_modes

from ...errors import QuenchError
from .guards import Guards
from .store import CallContract

BUILT, GRAPH = "built.pt2", "graph.pt2"


class Delegate(torch.nn.Module):
    """It has no state: weights are among its inputs, so it serves every block, LoRA and fine-tune of one shape."""

    def __init__(self, folder: Path, manifest: CallContract, device: torch.device) -> None:
        super().__init__()
        self.device, self.dtypes, self.outputs = device, manifest["dtypes"], manifest["outputs"]
        self._guards = Guards(manifest["guards"])
        self._verdicts: dict[Hashable, bool] = {}
        self._graph_bytes = (folder / GRAPH).read_bytes()  # the store may drop the folder at any time
        # In a list, so that it does not become a submodule.
        self._graph: list[Callable[..., Sequence[torch.Tensor]]] = []
        # Not torch's aoti_load_package: that asks a C++ compiler what this processor can do.
        index = -1 if device.index is None else device.index
        self._lock = threading.Lock()  # in place of torch's own way to take turns, whose events spoil a CUDA graph
        self._built = torch._C._aoti.AOTIModelPackageLoader(str(folder / BUILT), "model", True, 1, index)  # type: ignore[attr-defined]

    def accepts(self, inputs: Sequence[torch.Tensor]) -> bool:
        """The built code trusts its inputs: with others it would read out of bounds, or give a wrong result."""
        form = tuple((tensor.shape, tensor.stride(), tensor.dtype, tensor.device) for tensor in inputs)
        if form not in self._verdicts:
            if len(self._verdicts) > 4096:
                self._verdicts.clear()
            self._verdicts[form] = (
                [str(tensor.dtype) for tensor in inputs] == self.dtypes
                and all(tensor.device == self.device for tensor in inputs)
                and self._guards.hold(inputs)
            )
        return self._verdicts[form]

    def forward(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        if torch.compiler.is_compiling() or get_proxy_mode() is not None or isinstance(inputs[0], FakeTensor):
            self._load_graph()
            return list(self._graph[0](*inputs))
        if not self.accepts(inputs):
            raise QuenchError(f"This package was not built for inputs of shapes {[tuple(t.shape) for t in inputs]}.")
        return self.run_accepted(inputs)

    def run_accepted(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """For real tensors of a form that it accepts. Built code also takes each to be aligned."""
        with self._lock:
            return self._built.run([tensor.clone() if tensor.data_ptr() % 16 else tensor for tensor in inputs])

    @torch.compiler.assume_constant_result
    def _load_graph(self) -> bool:
        """On first use only, as it takes longer than loading the built code."""
        if not self._graph:
            with unset_fake_temporarily(), _disable_current_modes(), torch._guards.tracing(None):
                self._graph.append(torch.export.load(io.BytesIO(self._graph_bytes)).module(check_guards=False).forward)
        return True
