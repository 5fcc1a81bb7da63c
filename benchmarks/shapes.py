"""A small model of ComfyUI's own Wan class, trained on generated pictures of two shapes. It trains once."""

import hashlib
import json
import math
import time

import torch
from common import import_host
from safetensors.torch import load_file, save_file

from comfyui_quench.kernels.store import cache_dir

SIZE, KINDS, SHIFT = 16, 3, 3.0
COLOURS = torch.tensor([[1, -1, -1], [-1, 1, -1], [-1, -1, 1], [1, 1, -1], [1, -1, 1], [-1, 1, 1]]) * 0.9
WORDS = KINDS * len(COLOURS)  # a prompt has one word for each shape
NETWORK = dict(dim=64, num_heads=2, ffn_dim=256, num_layers=12, in_dim=3, out_dim=3, text_dim=WORDS, freq_dim=64)
TRAINING = dict(steps=2400, batch=12, rate=2e-3, warmup=100, blank_prompts=0.1, seed=0)


def prompts(count, rng):
    return torch.nn.functional.one_hot(torch.randint(WORDS, (count, 2), generator=rng), WORDS).float()


def pictures(prompt, rng):
    """A disc, square or diamond of each word's colour, anywhere on a shaded ground. Values are in [-1, 1]."""

    def uniform(low, high, channels=1):
        return low + (high - low) * torch.rand(len(prompt), channels, 1, 1, generator=rng)

    y, x = torch.meshgrid(*[torch.linspace(-1, 1, SIZE)] * 2, indexing="ij")
    out = uniform(-0.4, 0.4, 3) + uniform(-0.25, 0.25) * x + uniform(-0.25, 0.25) * y
    for word in prompt.argmax(-1).T:
        dx, dy = (x - uniform(-0.6, 0.6)).abs(), (y - uniform(-0.6, 0.6)).abs()
        distances = torch.stack([dx.hypot(dy), dx.maximum(dy) * 1.15, (dx + dy) * 0.8])
        distance = distances[word % KINDS, torch.arange(len(word))]
        cover = ((uniform(0.3, 0.55) - distance) * SIZE / 2 + 0.5).clamp(0, 1)
        out = out.lerp(COLOURS[word // KINDS, :, None, None].expand_as(out), cover)
    return out.unsqueeze(2)


def train():
    import comfy.ldm.wan.model
    import comfy.model_management

    steps, batch = TRAINING["steps"], TRAINING["batch"]
    torch.manual_seed(TRAINING["seed"])
    rng = torch.Generator().manual_seed(TRAINING["seed"])
    network = comfy.ldm.wan.model.WanModel(**NETWORK, operations=torch.nn)
    for name, parameter in network.named_parameters():
        if name.endswith("modulation"):
            torch.nn.init.normal_(parameter, std=NETWORK["dim"] ** -0.5)
    torch.nn.init.zeros_(network.head.head.weight)
    optimizer = torch.optim.AdamW(network.parameters(), TRAINING["rate"], (0.9, 0.99), weight_decay=0.01, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / TRAINING["warmup"], (1 + math.cos(math.pi * step / steps)) / 2)
    )
    comfy.model_management.in_training, losses = True, []  # the host then uses ops that have gradients
    try:
        for step in range(1, steps + 1):
            prompt = prompts(batch, rng)
            clean = pictures(prompt, rng)
            prompt *= torch.rand(batch, 1, 1, generator=rng) > TRAINING["blank_prompts"]
            noise, t = torch.randn(clean.shape, generator=rng), torch.rand(batch, generator=rng)
            t = SHIFT * t / (1 + (SHIFT - 1) * t)
            velocity = network(clean.lerp(noise, t.view(-1, 1, 1, 1, 1)), t * 1000, prompt, transformer_options={})
            loss = (velocity - (noise - clean)).square().mean()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0, foreach=True)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            losses.append(loss.item())
            if step % 100 == 0:
                print(f"step {step} of {steps}: loss {sum(losses[-100:]) / 100:.4f}, {time.process_time():.0f} s")
    finally:
        comfy.model_management.in_training = False
    return network.state_dict()


def trained_model():
    """A MODEL whose latent is the picture."""
    import_host(torch.device("cpu"))
    import comfy.latent_formats
    import comfy.model_patcher
    import comfy.supported_models

    recipe = hashlib.sha256(json.dumps([NETWORK, TRAINING, SIZE, SHIFT]).encode()).hexdigest()[:12]
    path = cache_dir() / "benchmarks" / f"shapes-{recipe}.safetensors"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        save_file(train(), path.with_suffix(".tmp"), {"format_version": "1"})
        path.with_suffix(".tmp").replace(path)
    config = comfy.supported_models.WAN21_T2V(dict(NETWORK, image_model="wan2.1", model_type="t2v"))
    config.latent_format = comfy.latent_formats.LatentFormat()
    config.latent_format.latent_channels = config.latent_format.latent_dimensions = 3
    config.sampling_settings = {"shift": SHIFT}
    config.set_inference_dtype(torch.float32, None)
    model = config.get_model({}, device=torch.device("cpu")).requires_grad_(False)
    model.diffusion_model.load_state_dict(load_file(path))
    return comfy.model_patcher.ModelPatcher(model, torch.device("cpu"), torch.device("cpu"))
