"""The demo's two networks, and a sampler for both."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

import torch
from torch import nn

MODEL = "google/ddpm-cifar10-32"
_TRAINED_STEPS = 1000


def load_ddpm() -> nn.Module:
    from diffusers import UNet2DModel

    return UNet2DModel.from_pretrained(MODEL, use_safetensors=True, low_cpu_mem_usage=False).eval()


def ddim(
    model: nn.Module, noise: torch.Tensor, steps: int, progress: Callable[[list[int]], Iterable[int]] = iter
) -> torch.Tensor:
    """Images in [0, 1], by deterministic DDIM on the schedule that the model was trained with."""
    kept = torch.cumprod(1 - torch.linspace(1e-4, 0.02, _TRAINED_STEPS), 0).tolist()
    stride, x = _TRAINED_STEPS // steps, noise
    for time in progress([step * stride for step in reversed(range(steps))]):
        predicted = model(x, torch.tensor(time, device=x.device))[0]
        now, then = kept[time], kept[time - stride] if time else 1.0
        clean = ((x - math.sqrt(1 - now) * predicted) / math.sqrt(now)).clamp(-1, 1)
        x = math.sqrt(then) * clean + math.sqrt(1 - then) * predicted
    return (x / 2 + 0.5).clamp(0, 1)


def psnr(images: torch.Tensor, reference: torch.Tensor) -> float:
    """Of the mean squared error over all images, in dB."""
    return -10 * (images - reference).square().mean().log10().item()


class UntrainedNetwork(nn.Module):
    """Mixes 4x4 patches. It has the call of the real model, for machines that cannot download that."""

    def __init__(self, width: int = 192) -> None:
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.embed = nn.Conv2d(3, width, 4, 4)
            self.blocks = nn.ModuleList(nn.Sequential(*_mlp(width)) for _ in range(4))
            self.head = nn.ConvTranspose2d(width, 3, 4, 4)

    def forward(self, x: torch.Tensor, time: torch.Tensor) -> tuple[torch.Tensor]:
        tokens = self.embed(x).movedim(1, -1).contiguous() + time / _TRAINED_STEPS
        for block in self.blocks:
            tokens = tokens + block(tokens)
        return (x + 0.01 * self.head(tokens.movedim(-1, 1)),)


def _mlp(width: int) -> list[nn.Module]:
    return [nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)]
