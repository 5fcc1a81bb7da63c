"""A LATENT as the stock sampler takes it. A nested one has several streams, such as video and audio."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias

import comfy.sample
import torch
from comfy.nested_tensor import NestedTensor

from ..protocols import Latent, Patcher

Samples: TypeAlias = torch.Tensor | NestedTensor


class LatentForm(Protocol):
    """A MODEL's `latent_format`."""

    latent_channels: int
    latent_dimensions: int
    spacial_downscale_ratio: int
    temporal_downscale_ratio: int
    latent_rgb_factors: list[list[float]] | None
    latent_rgb_factors_bias: list[float] | None
    latent_rgb_factors_reshape: Callable[[torch.Tensor], torch.Tensor] | None

    def process_in(self, latent: torch.Tensor) -> torch.Tensor: ...


def latent_form(model: Patcher) -> LatentForm:
    return model.get_model_object("latent_format")


def starting_point(model: Patcher, latent: Latent) -> Samples:
    """An empty latent of another family gets this one's shape."""
    ratios = (latent.get(f"downscale_ratio_{axis}") for axis in ("spacial", "temporal"))
    return comfy.sample.fix_empty_latent_channels(model, latent["samples"], *ratios)


def noise_for(start: Samples, seed: int, batch_index: Sequence[int] | None = None) -> Samples:
    with torch.random.fork_rng():  # the host seeds torch
        return comfy.sample.prepare_noise(start, seed, batch_index)


def streams_of(samples: Samples) -> list[torch.Tensor]:
    return list(samples.unbind()) if samples.is_nested else [samples]


def joined(streams: Sequence[torch.Tensor]) -> Samples:
    return NestedTensor(streams) if len(streams) > 1 else streams[0]
