"""A short run of the input MODEL through the stock sampler, which candidates then repeat from the same points."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable
from typing import Any

import comfy.model_management as management
import comfy.sample
import comfy.samplers
import torch

from .....errors import QuenchError
from .....families import AUDIO
from .....tuning.search import LEVELS, SCHEDULE, STEPS
from .....tuning.trials import Prediction
from ...protocols import Conditioning, Latent, Patcher
from ..latents import Samples, latent_form, noise_for, starting_point, streams_of
from ..observe import uncached

Step = Callable[[float, Prediction], bool]  # given a step's seconds and result, whether to take another


class Trajectory:
    def __init__(self, source: Patcher, conditioning: Conditioning, latent: Latent) -> None:
        self._conditioning, self._mask, self._start = conditioning, latent.get("noise_mask"), _checked(source, latent)
        schedule = comfy.samplers.calculate_sigmas(source.get_model_object("model_sampling"), "simple", SCHEDULE)
        self._sigmas = schedule[[*LEVELS, SCHEDULE]]
        self._points: list[torch.Tensor] = []  # in RAM
        self.values = sum(stream.numel() for stream in streams_of(self._start))

    def run(self, model: Patcher, step: Step) -> None:
        """Step through the noise levels, and around again. The first MODEL to reach a level takes Euler's step to it.

        A prediction is the noise that the model would take away, where no mask holds the latent still.
        """
        latest: list[Prediction] = []

        def sampler(
            denoise: Callable[..., torch.Tensor],
            x: torch.Tensor,
            sigmas: torch.Tensor,
            extra_args: dict[str, Any],
            callback: Callable[[dict[str, object]], None],
            disable: bool,
        ) -> torch.Tensor:
            self._points = self._points or [x.to("cpu", copy=True)]
            for level in itertools.cycle(range(STEPS)):
                management.throw_exception_if_processing_interrupted()
                given, sigma = self._points[level].to(x.device, copy=True), sigmas[level] * x.new_ones(len(x))
                management.synchronize()
                start = time.perf_counter()
                denoised = denoise(given, sigma, **extra_args)
                management.synchronize()
                seconds, point = time.perf_counter() - start, self._points[level].to(x.device)
                noise, mask = point - denoised, extra_args.get("denoise_mask")
                if len(self._points) == level + 1:
                    self._points.append((denoised + noise * (sigmas[level + 1] / sigmas[level])).cpu())
                callback({"i": level, "x": point, "denoised": noise if mask is None else noise * mask})
                if not step(seconds, latest.pop()):
                    break
            return x

        comfy.sample.sample_custom(
            *(uncached(model), noise_for(self._start, 0), 1.0, comfy.samplers.KSAMPLER(sampler), self._sigmas),
            *(self._conditioning, self._conditioning, self._start),
            noise_mask=self._mask,
            callback=lambda _, noise, *rest: latest.append([each.float().cpu() for each in streams_of(noise)]),
            disable_pbar=True,
            seed=0,
        )


def _checked(model: Patcher, latent: Latent) -> Samples:
    form, remedy = latent_form(model), "Connect the latent that the sampler gets."
    if not isinstance(latent, dict) or "samples" not in latent:
        raise QuenchError(f"latent: it holds no samples. {remedy}")
    try:
        streams = streams_of(start := starting_point(model, latent))
    except (RuntimeError, IndexError, ValueError) as error:
        raise QuenchError(f"latent: it is of another family than this MODEL ({error}). {remedy}") from error
    shape, has_audio = tuple(streams[0].shape), type(model.get_model_object("diffusion_model")).__name__ in AUDIO
    channels = len(streams) > 1 or shape[1:2] == (form.latent_channels,)  # a format counts those of its widest stream
    if len(shape) != form.latent_dimensions + 2 or not channels or 0 in shape:
        raise QuenchError(
            f"latent: its shape is {list(shape)}, and this MODEL takes {form.latent_channels} channels in "
            f"{form.latent_dimensions} dimensions. {remedy}"
        )
    if len(streams) > 1 and form.latent_dimensions != 3 and not has_audio:
        raise QuenchError(f"latent: it has {len(streams)} streams, and this MODEL takes one. {remedy}")
    return start
