"""A LATENT as the stock sampler takes it. A nested one has several streams, such as video and audio."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import comfy.sample
import torch
from comfy.nested_tensor import NestedTensor


def starting_point(model: Any, latent: dict[str, Any]) -> Any:
    """An empty latent of another family gets this one's shape."""
    ratios = (latent.get(f"downscale_ratio_{axis}") for axis in ("spacial", "temporal"))
    return comfy.sample.fix_empty_latent_channels(model, latent["samples"], *ratios)


def noise_for(start: Any, seed: int, batch_index: Any = None) -> Any:
    with torch.random.fork_rng():  # the host seeds torch
        return comfy.sample.prepare_noise(start, seed, batch_index)


def streams_of(samples: Any) -> list[torch.Tensor]:
    return list(samples.unbind()) if samples.is_nested else [samples]


def joined(streams: Sequence[torch.Tensor]) -> Any:
    return NestedTensor(streams) if len(streams) > 1 else streams[0]
