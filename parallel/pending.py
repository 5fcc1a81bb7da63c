"""A block's result that has not been computed yet. So the model's own loop runs, and costs one round trip in all."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from types import NotImplementedType
from typing import Any, Protocol, TypeGuard, TypeVar

import torch
from torch.utils._pytree import tree_map_only

_FACTS = frozenset({"shape", "dtype", "device", "ndim", "requires_grad", "size", "dim", "numel", "is_floating_point"})
_ALL = slice(None)
T = TypeVar("T")


class Tape(Hashable, Protocol):
    """Where what is done to a pending result is recorded."""

    def add(self, whole: Pending, span: range, addend: torch.Tensor) -> None: ...
    def join(self, streams: Sequence[Pending]) -> Pending: ...
    def pointwise(self, function: str, x: Pending, args: tuple[float, ...], kwargs: dict[str, float]) -> Pending: ...
    def flush(self) -> None: ...


class Pending(torch.Tensor):
    """Anything that needs its values runs what has been recorded, and from then on it stands for a real tensor.

    What models do between blocks is recorded too: adding to a range of tokens, joining streams, scaling and clamping.
    """

    recorder: Tape
    number: int
    runs: tuple[int, ...]
    value: torch.Tensor | None = None
    window: tuple[Pending, range] | None = None  # if it is a view of another's tokens
    batched: Pending | None = None  # if it is another's only sample

    @staticmethod
    def __new__(cls: type[Pending], like: torch.Tensor, length: int, batch: bool = True) -> Pending:
        with torch._C.DisableTorchFunctionSubclass():
            shape = (like.shape[0], length, like.shape[2])[not batch :]
            return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)

    def __init__(self, *args: object) -> None:
        pass

    def only_sample(self) -> Pending:
        sample = Pending(self, self.shape[1], False)
        sample.batched = self
        return sample

    def resolved(self) -> torch.Tensor:
        if self.batched is not None:
            return self.batched.resolved()[0]
        if self.window is not None:
            whole, tokens = self.window
            return whole.resolved()[:, tokens.start : tokens.stop]
        if self.value is None:
            self.recorder.flush()
        if self.value is None:
            raise RuntimeError("A block's result was used after the call that should have computed it had failed.")
        return self.value

    @classmethod
    def __torch_function__(
        cls, func: Any, types: object, args: tuple[object, ...] = (), kwargs: dict[str, object] | None = None
    ) -> object:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name in _FACTS:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        if name in _RECORDED and (result := _RECORDED[name](*args, **(kwargs or {}))) is not NotImplemented:
            return result
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: Callable[..., object],
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        args, kwargs = real((args, kwargs or {}))
        return func(*args, **kwargs)


def real(values: T) -> T:
    return tree_map_only(Pending, Pending.resolved, values)


def waits(value: object) -> TypeGuard[Pending]:
    """Whether this is a whole result that is still on the workers."""
    return isinstance(value, Pending) and value.value is None and value.window is None and value.batched is None


def with_batch(sample: torch.Tensor) -> torch.Tensor:
    return sample.batched if isinstance(sample, Pending) and sample.batched is not None else sample[None]


def _tokens(whole: object, index: object) -> range | None:
    """What `whole[:, a:b]` selects."""
    if not waits(whole) or type(index) is not tuple or [type(each) for each in index[:2]] != [slice, slice]:
        return None
    plain = index[0] == _ALL and index[1].step is None and all(each is ... for each in index[2:])
    return range(*index[1].indices(whole.shape[1])) if plain else None


def _window(whole: Any, index: object) -> Pending | NotImplementedType:
    if not (tokens := _tokens(whole, index)):
        return NotImplemented
    view = Pending(whole, len(tokens))
    view.window = whole, tokens
    return view


def _put_back(whole: object, index: object, view: Any) -> NotImplementedType | None:
    """The last step of `whole[:, a:b] += addend`."""
    same = isinstance(view, Pending) and view.window is not None and view.window[0] is whole
    return None if same and view.window[1] == _tokens(whole, index) else NotImplemented


def _add(target: object, addend: Any = None, *args: object, **kwargs: object) -> Pending | NotImplementedType:
    if not isinstance(target, Pending) or args or kwargs:
        return NotImplemented
    whole, tokens = target.window or (target, range(target.shape[1]))
    if type(addend) is torch.Tensor:
        fits = addend.shape[1:] == target.shape[1:] and len(addend) in (1, target.shape[0])
    else:  # both must be divided alike
        fits = waits(target) and waits(addend) and (_form(addend), addend.runs) == (_form(target), target.runs)
    if not waits(whole) or not fits:
        return NotImplemented
    whole.recorder.add(whole, tokens, addend)
    return target


def _form(x: Pending) -> Hashable:
    return x.recorder, x.dtype, x.shape[0], x.shape[2]


def _pointwise(function: str, x: object = None, /, *args: Any, **kwargs: Any) -> Pending | NotImplementedType:
    if not waits(x) or not all(type(each) in (int, float) for each in (*args, *kwargs.values())):
        return NotImplemented
    return x.recorder.pointwise(function, x, args, kwargs)


def _join(tensors: Sequence[Any] = (), dim: int = 0, *args: object, **kwargs: object) -> Pending | NotImplementedType:
    if dim != 1 or args or kwargs or not all(map(waits, tensors)):
        return NotImplemented
    return tensors[0].recorder.join(tensors) if len(set(map(_form, tensors))) == 1 else NotImplemented


_RECORDED: dict[str, Callable[..., Pending | NotImplementedType | None]] = {
    "__getitem__": _window,
    "__setitem__": _put_back,
    "__iadd__": _add,
    "add_": _add,
    "cat": _join,
    "__mul__": functools.partial(_pointwise, "mul"),
    "mul": functools.partial(_pointwise, "mul"),
    "nan_to_num": functools.partial(_pointwise, "nan_to_num"),
}
