"""Sample two MODELs alike, and measure how they differ."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import NamedTuple, Protocol

import comfy.model_management as management
import comfy.sample
import comfy.utils
import torch

from .....errors import QuenchError
from .....quant.options import whole_number
from ...call.plan import letting_nans_through
from ...protocols import Conditioning, Latent, Patcher
from ..latents import LatentForm, Samples, joined, latent_form, noise_for, starting_point, streams_of
from .layers import layer_errors


class LatentDecoder(Protocol):
    """A VAE."""

    def decode(self, samples: torch.Tensor) -> torch.Tensor: ...


class SampledRun(NamedTuple):
    image: torch.Tensor  # [height, width, 3]: the first result, or a video's middle frame
    finite: bool
    seconds_per_step: float
    weight_bytes: int
    resident_bytes: int
    working_bytes: int | None  # on a CUDA device, the peak beside the weights


class Comparison(NamedTuple):
    a: SampledRun
    b: SampledRun
    psnr: float  # of the first stream
    other_streams: dict[str, float]  # by name, the PSNR of their latents
    decoded: bool  # whether the pictures and the PSNR are of pixels, or of latents
    timed_first_step: bool
    errors: dict[str, float]


def compare(
    model_a: Patcher,
    model_b: Patcher,
    positive: Conditioning,
    negative: Conditioning,
    latent_image: Latent,
    seed: int = 0,
    steps: int = 20,
    cfg: float = 1.0,
    sampler_name: str = "euler",
    scheduler: str = "simple",
    vae: LatentDecoder | None = None,
) -> Comparison:
    whole_number("steps", steps, 1, "a number of steps")
    form, other = latent_form(model_a), latent_form(model_b)
    if type(form) is not type(other):
        raise QuenchError(
            f"Quench Compare takes two MODELs of one family, but got {type(form).__name__} and "
            f"{type(other).__name__} latents. Connect a MODEL and a changed copy of it."
        )
    vae = vae if form.latent_dimensions > 1 else None  # sound has no picture
    start = starting_point(model_a, latent_image)
    noise = noise_for(start, seed, latent_image.get("batch_index"))
    progress = comfy.utils.ProgressBar(2 * steps + 2)

    def sample(model: Patcher, latent: Samples, on_step: Callable[[], None] = lambda: None, **options: int) -> Samples:
        def callback(*_: object) -> None:
            on_step()
            progress.update(1)

        return comfy.sample.sample(
            *(letting_nans_through(model), noise, steps, cfg, sampler_name, scheduler, positive, negative, latent),
            noise_mask=latent_image.get("noise_mask"),
            callback=callback,
            disable_pbar=not comfy.utils.PROGRESS_BAR_ENABLED,
            seed=seed,
            **options,
        )

    latents, runs, values = [], [], []
    for model in (model_a, model_b):
        clock = _Clock(model.load_device)
        latents.append(streams := streams_of(sample(model, start, clock.step)))
        figures = clock.seconds_per_step(), model.model_size(), model.loaded_size(), clock.working_bytes()
        values.append(streams[0].float() if vae is None else vae.decode(streams[0]).float())
        image = _preview(form, streams[0]) if vae is None else _middle(values[-1])
        runs.append(
            SampledRun(image.cpu(), all(bool(each.isfinite().all()) for each in (*streams, values[-1])), *figures)
        )
    half = steps // 2
    result = joined([stream.nan_to_num(0, 0, 0) for stream in latents[0]])
    errors = layer_errors(model_a, model_b, lambda model: sample(model, result, start_step=half, last_step=half + 1))
    has_sound = form.latent_dimensions == 3 and len(latents[0]) == 2
    others = {
        "Audio" if has_sound else f"Stream {number}": _psnr(a.float(), b.float())
        for number, (a, b) in enumerate(zip(*latents, strict=True), 1)
        if number > 1 and a.numel()
    }
    psnr = _psnr(values[0], values[1], None if vae is None else 1.0)
    return Comparison(runs[0], runs[1], psnr, others, vae is not None, steps == 1, errors)


def _psnr(a: torch.Tensor, b: torch.Tensor, peak: float | None = None) -> float:
    peak, squared = peak or float(a.max() - a.min()), float((a - b).square().mean())
    return math.inf if squared == 0 else float(10 * torch.tensor(peak**2 / squared).log10())


class _Clock:
    """It leaves out the first step, which loads, compiles and tunes."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.times = device, [time.perf_counter()]

    def step(self) -> None:
        management.synchronize()
        self.times.append(time.perf_counter())
        if self.device.type == "cuda" and len(self.times) == 2:
            torch.cuda.reset_peak_memory_stats(self.device)

    def seconds_per_step(self) -> float:
        times = self.times[1:] if len(self.times) > 2 else self.times
        return (times[-1] - times[0]) / max(len(times) - 1, 1)

    def working_bytes(self) -> int | None:
        if self.device.type != "cuda" or len(self.times) <= 2:
            return None
        return torch.cuda.max_memory_allocated(self.device) - torch.cuda.memory_allocated(self.device)


def _middle(images: torch.Tensor) -> torch.Tensor:
    return (images[0] if images.ndim == 4 else images[0, images.shape[1] // 2])[..., :3]


def _preview(form: LatentForm, latent: torch.Tensor) -> torch.Tensor:
    """The family's linear guess at the colours, as in the sampler's own preview."""
    latent = form.process_in(latent[:1].float().cpu())
    if latent.ndim < 4:  # sound: channels over time
        return (latent[0, ..., None] + 1) / 2
    if form.latent_rgb_factors_reshape is not None:
        latent = form.latent_rgb_factors_reshape(latent)
    channels = _middle(latent.movedim(1, -1)) if form.latent_rgb_factors is None else None
    if channels is None:
        colours = latent.movedim(1, -1) @ torch.tensor(form.latent_rgb_factors)
        channels = _middle(colours + torch.tensor(form.latent_rgb_factors_bias or 0.0))
    return (channels + 1) / 2
