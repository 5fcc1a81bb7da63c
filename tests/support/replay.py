"""CUDA graphs without a GPU: operators are recorded, and replayed on the same memory."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from comfyui_quench.compile import replay, toolchain
from comfyui_quench.kernels.attention.ops import checksum_on


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        # Aliases, as a real graph holds addresses and not the Parameter objects, whose memory `.data` can replace.
        held = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}))
        out = func(*args, **(kwargs or {}))
        self.steps.append((func, held, out))
        return out

    def replay(self):
        for func, (args, kwargs), out in self.steps:
            for target, value in zip(tree_leaves(out), tree_leaves(func(*args, **kwargs)), strict=True):
                target.copy_(value)


def count_captures(monkeypatch, simulated=True):
    """A list that grows with each capture."""
    captures, real = [], replay.capture

    def capture(run, device, pool):
        captures.append(device)
        if device.type == "cuda":
            return real(run, device, pool)
        before = checksum_on(device).clone()
        with Recorder() as recorder:
            run()
        checksum_on(device).copy_(before)  # a real capture runs nothing, and this one has read blank inputs
        return recorder.replay

    monkeypatch.setattr(replay, "capture", capture)
    if simulated:
        monkeypatch.setattr(toolchain, "graph_refusal", lambda device: None)
    return captures
