"""Attention that cannot be traced, such as SageAttention, inside a compiled block. Both ways are overrides."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import comfy.ldm.modules.attention as host
import torch

from ....kernels.attention.ops import current_watch
from ..protocols import Options

OVERRIDE = "optimized_attention_override"

# The host's functions that call native code of their own, or ask for free memory.
_UNTRACEABLE = ("attention_sage", "attention3_sage", "attention_split", "attention_sub_quad")
_UNSAFE = re.compile("sage|split|sub_quad", re.IGNORECASE)
UNDERSTOOD = frozenset(
    {"scale", "enable_gqa", "low_precision_attention", "transformer_options", "_inside_attn_wrapper"}
)

_options: ContextVar[Options] = ContextVar("quench_transformer_options")

Tensor = torch.Tensor


def default_override(device: torch.device) -> Callable[..., Tensor] | None:
    """What lets the compiler through the attention that ComfyUI was started with, if it needs any help."""
    if replaces_attention(device):
        return _pytorch_attention
    return _opaque_attention if _is_untraceable() else None


def replaces_attention(device: torch.device) -> bool:
    """The host's default on a CPU asks for free memory on every call, which cuts a block into many graphs."""
    return device.type == "cpu" and host.optimized_attention is host.attention_sub_quad


def launches_on_our_stream(override: object) -> bool:
    """A CUDA graph would leave out a kernel that goes to the default stream, as SageAttention's do."""
    if override is None:
        return not _is_untraceable()
    watch = current_watch.get()  # it has the kernels that Quench Attention has run, as a block runs before its capture
    return override is not _opaque_attention and not (watch and any(_UNSAFE.search(name) for name, _ in watch.ran))


def _is_untraceable() -> bool:
    return getattr(host.optimized_attention, "__name__", None) in _UNTRACEABLE


def _pytorch_attention(_: object, *args: object, **kwargs: object) -> Tensor:
    return host.attention_pytorch(*args, **kwargs)


def _opaque_attention(
    function: Callable[..., Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    heads: int,
    mask: Tensor | None = None,
    attn_precision: torch.dtype | None = None,
    skip_reshape: bool = False,
    skip_output_reshape: bool = False,
    **kwargs: Any,
) -> Tensor:
    given = q, k, v, heads, mask, attn_precision, skip_reshape, skip_output_reshape
    learns = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    if learns or function.__name__ not in _UNTRACEABLE or any(name not in UNDERSTOOD for name in kwargs):
        return function(*given, **kwargs)
    low_precision = kwargs.get("low_precision_attention", True) is not False
    return _host_attention(
        function.__name__, *given, kwargs.get("scale"), bool(kwargs.get("enable_gqa")), low_precision
    )


for _override in (_pytorch_attention, _opaque_attention):
    vars(_override).update(quench_stateless=True)  # so a package may hold it


@torch.library.custom_op("quench::host_attention", mutates_args=())
def _host_attention(
    name: str,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    heads: int,
    mask: torch.Tensor | None,
    attn_precision: torch.dtype | None,
    skip_reshape: bool,
    skip_output_reshape: bool,
    scale: float | None,
    enable_gqa: bool,
    low_precision: bool,
) -> torch.Tensor:
    extra = {
        "scale": scale,
        "enable_gqa": enable_gqa or None,
        "low_precision_attention": None if low_precision else False,
    }
    extra = {key: value for key, value in extra.items() if value is not None}
    out = getattr(host, name)(q, k, v, heads, mask, attn_precision, skip_reshape, skip_output_reshape, **extra)
    return out.to(q.dtype).contiguous()


@_host_attention.register_fake
def _(name: str, q: Tensor, k: Tensor, v: Tensor, heads: int, *rest: object) -> Tensor:
    _, _, skip_reshape, skip_output_reshape, *_ = rest
    tokens, width = q.shape[-2], q.shape[-1] if skip_reshape else q.shape[-1] // heads
    return q.new_empty(
        (q.shape[0], heads, tokens, width) if skip_output_reshape else (q.shape[0], tokens, heads * width)
    )


@contextlib.contextmanager
def outside_the_graph(options: Options) -> Iterator[Callable[..., Tensor]]:
    """Yields a stand-in for the override in `options`. The graph ends at it, and it is handed all of `options`."""
    token = _options.set(options)
    try:
        yield _uncompiled
    finally:
        _options.reset(token)


@torch.compiler.disable
def _uncompiled(*args: object, **kwargs: object) -> Tensor:
    options = _options.get()
    return options[OVERRIDE](*args, **kwargs | {"transformer_options": options})
