"""Have the host leave room on the card for the residuals."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import cast

import torch
from comfy.context_windows import IndexListContextHandler

from .....compile.blocks import denoiser_lists
from ...protocols import HostModel, Options


def with_room(model: HostModel, shape: Sequence[int], options: Options, extrapolate: bool) -> Sequence[float]:
    """The host fills the card with weights up to its estimate for a latent, so it is told of a larger one."""
    network = model.diffusion_model
    width = next(filter(None, (getattr(network, name, None) for name in ("dim", "hidden_size", "inner_dim"))), None)
    if not isinstance(width, int) or (len(shape) <= 3 and shape[1] != 1):
        return shape
    # A patch of 2 x 2 is a token. A packed latent has one channel, and the first layer takes a token's values.
    each = (
        4 if len(shape) > 3 else next(cast(int, m.in_features) for m in network.modules() if hasattr(m, "in_features"))
    )
    one, kept, axis, depth = list(shape), list(shape), 0, 1 + extrapolate
    handler = options.get("context_handler")
    if isinstance(handler, IndexListContextHandler) and math.prod(shape[handler.dim :][:1]) > handler.context_length:
        # The host estimates for one window, and cuts that axis down to it. Residuals are kept for all.
        windows = handler.get_context_windows(model, torch.empty(tuple(shape), device="meta"), options)
        one[handler.dim] = handler.context_length
        kept[handler.dim] = sum(len(window.index_list) + handler.causal_window_fix for window in windows)
        axis = -1 if handler.dim == 0 else 0
        if "uniform" in handler.context_schedule.name:  # these move, and those of the step before are still held
            depth = 2
    copies = len(denoiser_lists(network)) * (2 * depth * _area(kept) + _area(one)) / each  # two passes, and an anchor
    larger: list[float] = list(shape)
    if needed := model.memory_required(one):
        larger[axis] *= 1 + copies * width * model.get_dtype_inference().itemsize / needed
    return larger


def _area(shape: Sequence[int]) -> int:
    return shape[0] * math.prod(shape[2:])
