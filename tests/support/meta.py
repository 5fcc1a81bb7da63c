"""The meta device in place of a GPU. It refuses to compute with a tensor that was left on the CPU."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Answering(torch.overrides.TorchFunctionMode):
    """Stands in for the values that a meta tensor lacks."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.Tensor.__bool__ and args[0].is_meta:
            return args[0].dtype == torch.bool  # weights are finite, and no factorization failed
        if func is torch.Tensor.tolist and args[0].is_meta:
            return [0] * len(args[0])
        if func is torch.Tensor.item and args[0].is_meta:
            return 1.0
        if func is torch.Tensor.to and args[0].is_meta and args[1:2] == ("cpu",):
            return func(torch.ones_like(args[0], device="cpu"), *args[1:], **kwargs or {})
        return func(*args, **kwargs or {})


class Peak(TorchDispatchMode):
    """The most bytes that the meta tensors made inside would hold at one time."""

    def __init__(self):
        super().__init__()
        self.nbytes, self._live = 0, weakref.WeakSet()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **kwargs or {})
        self._live.update(t.untyped_storage() for t in tree_leaves(out) if isinstance(t, torch.Tensor) and t.is_meta)
        self.nbytes = max(self.nbytes, sum(storage.nbytes() for storage in self._live))
        return out
