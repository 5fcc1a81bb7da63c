"""CUDA graphs without a GPU: operators are recorded, and replayed on the same memory."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from comfyui_quench.compile import replay, toolchain
from comfyui_quench.kernels.attention.ops import checksum_on


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.steps = []

    @classmethod
    def ignore_compile_internals(cls):
        return True  # else torch.compile steps aside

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
    captures = []

    class Counting(replay.GraphCapturer):
        def capture(self, run):
            captures.append(run)
            return super().capture(run)

    class Simulated:
        def __init__(self, device):
            self.device = device

        def warm_up(self, run):
            run()
            return True

        def capture(self, run):
            captures.append(self.device)
            before = checksum_on(self.device).clone()
            with Operators() as operators:
                run()
            checksum_on(self.device).copy_(before)  # a real capture runs nothing
            return operators.replay

        def close(self):
            pass

    monkeypatch.setattr(replay, "GraphCapturer", Simulated if simulated else Counting)
    if simulated:
        monkeypatch.setattr(toolchain, "graph_refusal", lambda device: None)
    return captures
