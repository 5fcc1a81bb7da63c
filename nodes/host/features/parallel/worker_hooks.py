"""What a worker needs from ComfyUI. This module is imported on the workers."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import comfy.ldm.modules.attention as host
import torch
from torch import Tensor, nn

from .....families.record import Anatomy
from .....kernels.attention.ops import AttentionWatch, watching
from .....parallel.collectives import JOINED, WHOLE, Attend, shared_attention
from ...protocols import Options
from ..attention import OVERRIDE, Override, host_stock


class _Shared:
    """The host's attention override, inside a block that has some of the tokens or heads."""

    quench_stateless = True

    def __init__(self, keys: int) -> None:
        self.keys, self.__qualname__ = keys, f"quench_shared_attention_{keys}"

    def __call__(
        self,
        _: object,
        /,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        heads: int,
        mask: Tensor | None = None,
        *,
        attn_precision: torch.dtype | None = None,
        skip_reshape: bool = False,
        low_precision_attention: bool = True,
        transformer_options: Options | None = None,
        _inside_attn_wrapper: bool = True,
    ) -> Tensor:
        if not skip_reshape:
            q, k, v = (x.unflatten(2, (heads, -1)).transpose(1, 2) for x in (q, k, v))
        if mask is not None and mask.ndim < 4:
            mask = mask[:, None] if mask.ndim == 3 else mask.reshape(1, 1, -1, mask.shape[-1])
        precise = attn_precision == torch.float32 or not low_precision_attention
        return shared_attention(q, k, v, mask, self.keys, precise).flatten(2)


_shared = functools.cache(_Shared)


class _Keyed:
    quench_override: _Shared

    def forward(self, *args: object, transformer_options: Options, **kwargs: object) -> object:
        options = transformer_options | {OVERRIDE: self.quench_override}
        return super().forward(*args, transformer_options=options, **kwargs)  # type: ignore[misc]


@functools.cache
def _keyed(cls: type, keys: int) -> type:
    return type(cls.__name__, (_Keyed, cls), {"__module__": cls.__module__, "quench_override": _shared(keys)})


class ComfyWorkerHooks:
    def adopt(self, block: nn.Module, anatomy: Anatomy) -> None:
        for name, stream in anatomy.keys.items():
            module: Any = block.get_submodule(name)
            module.__class__ = _keyed(module.__class__, WHOLE if stream is None else anatomy.streams.index(stream))

    def arguments(self, given: dict[str, Any]) -> dict[str, Any]:
        return given | {"transformer_options": given.get("transformer_options", {}) | {OVERRIDE: _shared(JOINED)}}

    @contextlib.contextmanager
    def attention(self, backend: str | None, device: torch.device, status: dict[str, object]) -> Iterator[Attend]:
        def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, precise: bool) -> Tensor:
            default = host.optimized_attention if mask is None else host.optimized_attention_masked
            function = default if backend is None else Override(backend).attend
            shapes: dict[str, Any] = {"skip_reshape": True, "skip_output_reshape": True}
            return function(q, k, v, q.shape[1], mask, low_precision_attention=not precise, **shapes)

        with watching(device, watch := AttentionWatch({}, host_stock())) as checksum:
            yield attend
        status["attention"] = list(watch.ran), float(checksum)
