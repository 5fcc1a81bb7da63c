"""Trained models with inputs to calibrate on, and other inputs to judge by."""

import functools
import importlib.metadata
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

# The photographs that scikit-image ships. No held-out crop comes from a picture that calibration saw.
PICTURES = {
    False: (
        *("astronaut.png", "coffee.png", "motorcycle_left.png", "hubble_deep_field.jpg", "ihc.png", "retina.jpg"),
        *("grass.png", "brick.png", "coins.png", "moon.png", "page.png", "clock_motion.png"),
    ),
    True: ("chelsea.png", "rocket.jpg", "camera.png", "gravel.png"),
}


class Trained(NamedTuple):
    network: nn.Module
    run: Callable[[bool], None]  # on the held-out inputs if true, else on those for calibration
    layers: dict[str, nn.Module]  # those inside its blocks


def layers_under(network, prefixes):
    kinds = (nn.Linear, nn.Conv2d)
    return {n: m for n, m in network.named_modules() if isinstance(m, kinds) and n.startswith(prefixes)}


def vit(device):
    """24 crops of 12 photographs, and 8 crops of 4 others."""
    import numpy as np
    from PIL import Image
    from transformers import ViTModel

    network = ViTModel.from_pretrained("google/vit-base-patch16-224", add_pooling_layer=False).eval().to(device)
    package = importlib.metadata.distribution("scikit-image")

    def run(held_out):
        for name in PICTURES[held_out]:
            pixels = np.array(Image.open(package.locate_file(f"skimage/data/{name}")).convert("RGB"))
            whole = torch.from_numpy(pixels).permute(2, 0, 1)[None] / 127.5 - 1
            height, width = whole.shape[2:]
            middle = whole[..., height // 4 : -height // 4, width // 4 : -width // 4].flip(3)
            crops = [F.interpolate(crop, (224, 224), mode="bilinear", antialias=True) for crop in (whole, middle)]
            network(torch.cat(crops).to(device))

    return Trained(network, run, layers_under(network, ("encoder.", "layers.")))


def t5(device, name="google-t5/t5-small"):
    from transformers import T5EncoderModel

    return _on_texts(T5EncoderModel.from_pretrained(name), name, "encoder.block.", device)


def smollm(device, name="HuggingFaceTB/SmolLM2-135M"):
    from transformers import AutoModel

    return _on_texts(AutoModel.from_pretrained(name, use_cache=False), name, "layers.", device)


def _on_texts(network, name, blocks, device):
    """The opening 128 tokens of the topics of Python's `help`. Every fourth topic is held out."""
    from transformers import AutoTokenizer

    network, tokenizer = network.eval().to(device, torch.float32), AutoTokenizer.from_pretrained(name)
    texts = list(dict.fromkeys(" ".join(topics[name].split())[:1000] for name in sorted(topics)))

    def run(held_out):
        for text in (text for index, text in enumerate(texts) if (index % 4 == 0) == held_out):
            network(**tokenizer(text, truncation=True, max_length=128, return_tensors="pt").to(device))

    return Trained(network, run, layers_under(network, blocks))


def ddpm(device):
    """8 images of 8 DDIM steps, and 3 from other noise with 7 steps, which fall at other times."""
    from diffusers import DDIMScheduler, UNet2DModel

    network = UNet2DModel.from_pretrained("google/ddpm-cifar10-32").eval().to(device)
    scheduler = DDIMScheduler.from_pretrained("google/ddpm-cifar10-32")

    def run(held_out):
        images, steps = (3, 7) if held_out else (8, 8)
        x = torch.randn(images, 3, 32, 32, generator=torch.Generator().manual_seed(int(held_out))).to(device)
        scheduler.set_timesteps(steps)
        for time in scheduler.timesteps:
            x = scheduler.step(network(x, time).sample, time, x).prev_sample

    return Trained(network, run, layers_under(network, ("down_blocks.", "mid_block.", "up_blocks.")))


MODELS = {"ViT": vit, "T5": t5, "DDPM": ddpm}
TRANSFORMERS = {"T5": t5, "ViT": vit, "Flan-T5": functools.partial(t5, name="google/flan-t5-base"), "SmolLM2": smollm}
