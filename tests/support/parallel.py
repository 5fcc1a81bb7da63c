"""Small models with enough heads to divide, and a look at the processes that Quench Parallel starts."""

import contextlib
import functools
import time

import psutil
import torch

from . import models

# isort: split
import comfy.model_patcher

from comfyui_quench.nodes import QuenchParallel

_FLUX = dict(hidden_size=256, num_heads=4, axes_dim=[16, 24, 24], depth=2, depth_single_blocks=2)
_FLUX2 = dict(global_modulation=True, mlp_silu_act=True, ops_bias=False, guidance_embed=False, vec_in_dim=None)
_WAN = models.WAN | dict(dim=256, num_heads=4, num_layers=2)
_QWEN = dict(num_attention_heads=4, attention_head_dim=64, axes_dims_rope=[16, 24, 24], num_layers=2)
SPECS = {
    "flux": ("Flux", models.FLUX | _FLUX),
    "flux2": ("Flux", models.FLUX | _FLUX | _FLUX2),
    "chroma": ("Chroma", models.CHROMA | _FLUX | dict(out_dim=256, hidden_dim=128, n_layers=2)),
    "wan": ("WAN21_T2V", _WAN),
    "wan_i2v": ("WAN21_I2V", _WAN | dict(model_type="i2v")),
    "wan_5b": ("WAN22_T2V", _WAN | dict(in_dim=48, out_dim=48)),
    "vace": ("WAN21_Vace", _WAN | dict(model_type="vace", vace_layers=2, vace_in_dim=96)),
    "qwen": ("QwenImage", models.DIRECT["qwen"][1] | _QWEN),
}


@functools.cache
def weights(family):
    with torch.inference_mode(False):
        return models.random_weights(
            models.skeleton(SPECS[family], torch.float32, "meta").diffusion_model, torch.float32
        )


def build(family, dtype=torch.float32):
    model = models.skeleton(SPECS[family], dtype, "cpu")
    model.diffusion_model.load_state_dict(weights(family))
    return comfy.model_patcher.ModelPatcher(model.requires_grad_(False), torch.device("cpu"), torch.device("cpu"))


def parallel(model, **sizes):
    return QuenchParallel.execute(model, **sizes).result[0]


def sample(model, **options):
    """63 image tokens and 37 text tokens, which no size divides."""
    return models.sample(model, **{"size": (14, 18), "tokens": 37, "cfg": 3.0} | options)


def running(processes):
    found = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [process] if process.is_running() and process.status() != psutil.STATUS_ZOMBIE else []
    return found


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result
