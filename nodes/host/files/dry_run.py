"""Let the host build and load a model without its weights, and learn where each tensor of the file would go.

So the host's own detection and renaming serve every family, and the float model never takes any memory.
"""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ....errors import QuenchError
from .source import Source

MAX_REAL = 1 << 24  # elements of a tensor that a model may fill as it is built
SPARE_TENSORS = 2000  # a model may have four times as many tensors as its files, and this many more

_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn)
_DAMAGED = "It may be damaged, or a variant that ComfyUI does not know."


class Slot(NamedTuple):
    """A parameter or a saved buffer."""

    module: nn.Module
    name: str

    @property
    def tensor(self) -> torch.Tensor:
        return getattr(self.module, self.name)

    @property
    def shape(self) -> tuple[int, ...]:
        """Under dynamic VRAM a linear layer has no tensors until it is loaded, and then takes any shape."""
        if isinstance(self.module, nn.Linear) and self.name in ("weight", "bias"):
            return (self.module.out_features, self.module.in_features)[: 1 + (self.name == "weight")]
        if isinstance(self.module, nn.Embedding) and self.name == "weight":
            return self.module.num_embeddings, self.module.embedding_dim
        return tuple(self.tensor.shape)

    @property
    def dtype(self) -> torch.dtype:
        return getattr(self.module, f"{self.name}_comfy_model_dtype", None) or self.tensor.dtype


class Destination(NamedTuple):
    slot: Slot
    source: Source
    name: str  # in the source
    view: torch.Tensor | None  # the part or the reshaping of it that the host took, unless it took it as it is


def slots_of(root: nn.Module) -> dict[str, Slot]:
    slots = {}
    for path, module in root.named_modules():
        names = [name for name, value in (module._parameters | module._buffers).items() if value is not None]
        if hasattr(module, "comfy_need_lazy_init_bias"):
            names += ["weight", "bias"] if module.comfy_need_lazy_init_bias else ["weight"]
        for name in dict.fromkeys(names):
            if name not in module._non_persistent_buffers_set:
                slots[f"{path}.{name}".lstrip(".")] = Slot(module, name)
    return slots


class DryRun(TorchFunctionMode):
    """While it is active, in this thread only, weights are made without storage and copies into them are noted.

    So only the host's calls go inside it: a tensor that is read there would have no storage either.
    """

    def __init__(self, what: object, tensors: int) -> None:
        super().__init__()
        self._what, self._allowed = what, 4 * tensors + SPARE_TENSORS
        self._offered: dict[int, tuple[Source, str, torch.Tensor]] = {}  # by storage, which views share
        self._copied: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # by the id of the target, which it keeps
        self._taken: set[int] = set()  # also those that a later copy into a tied weight replaced
        self.notes: list[str] = []

    def offer(self, source: Source) -> dict[str, torch.Tensor]:
        """A state dict to hand to the host."""
        tensors = source.stand_ins()
        self._offered |= {_storage(tensor): (source, name, tensor) for name, tensor in tensors.items()}
        return tensors

    @contextlib.contextmanager
    def explaining(self, remedy: str = _DAMAGED) -> Iterator[None]:
        """The host has no error type of its own for a file that does not fit."""
        try:
            yield
        except QuenchError:
            raise
        except Exception as error:
            self._refuse_unreadable()
            cause = re.sub(r"\s+", " ", f"{type(error).__name__}: {error}")[:500]
            raise QuenchError(f"{self._what} does not fit the model that ComfyUI builds ({cause}). {remedy}") from error

    def _refuse_unreadable(self) -> None:
        """Where a file does not fit, a layer in an unknown format is the likely cause."""
        for source in dict.fromkeys(source for source, _, _ in self._offered.values()):
            source.refuse_unreadable()

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> object:
        kwargs = kwargs or {}
        if func in _FACTORIES:
            self._allowed -= 1
            if self._allowed < 0:
                raise QuenchError(f"{self._what} describes a model with far more tensors than it holds. {_DAMAGED}")
            size = kwargs.get("size", args[0] if args and not isinstance(args[0], int) else args)
            if math.prod(size) > MAX_REAL or (func is torch.empty and len(size) > 1):
                kwargs = kwargs | {"device": "meta"}
        elif func is torch.Tensor.copy_ and isinstance(args[1], torch.Tensor) and _storage(args[1]) in self._offered:
            self._copied[id(args[0])] = args[0], args[1]
            self._taken.add(_storage(args[1]))
            return args[0]
        elif func is torch.Tensor.clone and _storage(args[0]) in self._offered:
            return args[0]
        return func(*args, **kwargs)

    def placements(self, root: nn.Module, optional: str, unused: str, remedy: str = "") -> dict[str, Destination]:
        """By the model's keys. Only keys that match `optional` may be missing.

        Leftovers that do not match `unused` go in `notes`. In a source that is `exact`, or that gives nothing,
        they are a fault.
        """
        placed, missing, used = {}, [], set(self._taken)
        for key, slot in slots_of(root).items():
            got = self._copied.get(id(slot.tensor), (None, slot.tensor))[1]
            if got is None or _storage(got) not in self._offered:
                missing += [key] if math.prod(slot.shape) and not re.search(optional, key) else []
                continue
            source, name, offered = self._offered[_storage(got)]
            if got.shape != slot.shape and got.numel() + math.prod(slot.shape) != 2:
                self._refuse_unreadable()
                raise QuenchError(
                    f"{source.path}: {source.label(name)} has the shape {tuple(got.shape)}, but the model needs "
                    f"{slot.shape}. {_DAMAGED}"
                )
            same = (got.shape, got.stride()) == (offered.shape, offered.stride())
            placed[key] = Destination(slot, source, name, None if same else got)
            used.add(_storage(got))
        left = {
            source.label(name): source
            for storage, (source, name, tensor) in self._offered.items()
            if storage not in used and tensor.numel() and not re.search(unused, name)
        }
        giving = {at.source for at in placed.values()}
        if missing or any(source.exact or source not in giving for source in left.values()):
            self._refuse_unreadable()
            faults = [
                f"{says} {_some([*keys])}" for says, keys in (("lacks", missing), ("has the leftover", left)) if keys
            ]
            raise QuenchError(f"{self._what} {', and '.join(faults)}. {_DAMAGED} {remedy}".strip())
        if left:
            self.notes.append(f"{self._what} has the {_some([*left])}, which ComfyUI's model does not use.")
        return placed


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _some(keys: list[str]) -> str:
    more = f" and {len(keys) - 3} more" if len(keys) > 3 else ""
    return f"tensor{'s' * (len(keys) > 1)} {', '.join(keys[:3])}{more}"
