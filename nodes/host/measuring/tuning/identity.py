"""The key under which a measurement is stored. No prompt, seed or LoRA has a part in it."""

from __future__ import annotations

import hashlib
import json
import math

import torch

from ..... import __version__
from .....kernels.attention.library import installed
from .....kernels.cpu import probes
from ...contract import host_version
from ...protocols import Patcher
from .candidates import Candidates

FORMAT_VERSION = 1
_PACKAGES = ("comfy-kitchen", "triton", "triton-windows", "sageattention", "flash-attn")
_SAMPLED = 8  # values of each vector


def key_for(candidates: Candidates, values: int, **asked: object) -> str:
    """`values` are the latent's. Sizes within a factor of 1.4 of a power of two are one class."""
    source, machine, model = candidates.source, candidates.machine, candidates.model
    record = candidates.before
    facts = {
        "model": _digest(source),
        "stored": [round(model.bits, 1), sorted(model.settled), record and record.options.matmul],
        "dtype": str(source.get_model_object("get_dtype_inference")()),
        "machine": [probes.machine() if machine.kind == "cpu" else machine.name, machine.room, machine.no_compiler],
        "size": round(math.log2(values)),
        "versions": [__version__, host_version(), torch.__version__, *map(installed, _PACKAGES)],
    }
    return f"optimize {FORMAT_VERSION} {json.dumps(facts | asked)}"


def _digest(patcher: Patcher) -> str:
    """Of all shapes, and of the vectors, such as norms and biases: quantizing and LoRAs leave those as they are."""
    digest = hashlib.sha256(type(patcher.model).__name__.encode())
    for key, tensor in sorted(patcher.model.diffusion_model.named_parameters(prefix="diffusion_model")):
        tensor = backup.weight if (backup := patcher.backup.get(key)) else tensor
        if key.rpartition(".")[2].startswith(("weight_", "input_scale")):  # of ComfyUI's formats, which a merge changes
            continue
        digest.update(f"{key} {tuple(tensor.shape)}".encode())
        if tensor.ndim == 1 and not tensor.is_meta:
            digest.update(str(tensor.detach()[:_SAMPLED].to("cpu", torch.bfloat16).tolist()).encode())
    return digest.hexdigest()[:32]
