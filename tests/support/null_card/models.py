"""Full-size models whose weights are untouched RAM, and the stock sampler with a log of each step."""

import contextlib
import functools
import itertools
import json
import math
import os
import time
from typing import NamedTuple
from unittest import mock

import torch

from ..host import require_host
from . import device

require_host()

import comfy.memory_management  # noqa: E402
import comfy.model_management  # noqa: E402
import comfy.model_prefetch  # noqa: E402
import comfy.sample  # noqa: E402
import comfy.sd  # noqa: E402
import comfy.supported_models  # noqa: E402
import comfy_aimdo.model_vbar  # noqa: E402

from comfyui_quench.nodes import QuenchOptimize, QuenchQuantize, QuenchReport  # noqa: E402
from comfyui_quench.nodes.host.measuring.latents import joined  # noqa: E402
from comfyui_quench.quant.calibration import Calibration, Collector  # noqa: E402
from comfyui_quench.quant.statistics import LayerStats  # noqa: E402


class Family(NamedTuple):
    host_class: str
    dtype: torch.dtype
    latent: tuple  # for 1024 x 1024, or a video of the size in its template
    context: tuple
    pooled: int = 768
    cfg: float = 1.0
    audio: tuple = ()


FAMILIES = {
    "sdxl": Family("SDXL", torch.float16, (4, 128, 128), (77, 2048), pooled=1280, cfg=7.0),
    "flux": Family("Flux", torch.bfloat16, (16, 128, 128), (512, 4096)),
    "zimage": Family("ZImage", torch.bfloat16, (16, 128, 128), (100, 2560)),
    "wan": Family("WAN21_T2V", torch.float16, (16, 21, 60, 104), (512, 4096)),
    "h3": Family("MiniMaxH3", torch.bfloat16, (24, 37, 30, 54), (100, 5120), audio=(32, 2, 207)),
    "ltx2": Family("LTXAV", torch.bfloat16, (128, 13, 16, 24), (1024, 7680), audio=(8, 101, 16)),
}


def _config(name, depth):
    deep = depth or 10  # ComfyUI knows SDXL by its depth
    return {
        "sdxl": dict(
            use_checkpoint=False, image_size=32, use_spatial_transformer=True, legacy=False, in_channels=4,
            out_channels=4, model_channels=320, use_temporal_attention=False, use_temporal_resblock=False,
            context_dim=2048, use_linear_in_transformer=True, adm_in_channels=2816, num_classes="sequential",
            channel_mult=[1, 2, 4], num_res_blocks=[2, 2, 2], transformer_depth=[0, 0, 2, 2, 10, 10],
            transformer_depth_output=[0, 0, 0, 2, 2, 2, deep, deep, deep], transformer_depth_middle=deep,
        ),
        "flux": dict(
            image_model="flux", in_channels=16, out_channels=16, patch_size=2, hidden_size=3072, num_heads=24,
            context_in_dim=4096, vec_in_dim=768, mlp_ratio=4.0, depth=depth or 19, depth_single_blocks=depth or 38,
            axes_dim=[16, 56, 56], theta=10000, qkv_bias=True, guidance_embed=True, txt_ids_dims=[],
        ),
        "zimage": dict(
            image_model="lumina2", patch_size=2, in_channels=16, cap_feat_dim=2560, n_layers=depth or 30, qk_norm=True,
            axes_dims=[32, 48, 48], axes_lens=[1536, 512, 512], rope_theta=256.0, ffn_dim_multiplier=8 / 3,
            z_image_modulation=True, time_scale=1000.0, pad_tokens_multiple=32, dim=3840, n_heads=30, n_kv_heads=30,
        ),
        "wan": dict(
            image_model="wan2.1", model_type="t2v", dim=5120, num_heads=40, ffn_dim=13824, num_layers=depth or 40,
            in_dim=16, out_dim=16,
        ),
        "h3": dict(image_model="minimax_h3", num_layers=depth or 50, adaln_curve_grid=1025, time_embed_dim=8),
        "ltx2": dict(
            image_model="ltxav", num_layers=depth or 48, attention_head_dim=128, cross_attention_dim=4096,
            caption_channels=3840, rope_type="split", use_middle_indices_grid=True, causal_temporal_positioning=True,
        ),
    }[name]  # fmt: skip


@functools.cache
def shapes(name, depth=None):
    """Of the tensors in a checkpoint."""
    config = getattr(comfy.supported_models, FAMILIES[name].host_class)(_config(name, depth))
    config.set_inference_dtype(FAMILIES[name].dtype, None)
    with mock.patch.object(comfy.memory_management, "aimdo_enabled", False):  # which leaves the weights out
        network = config.get_model({}, device=torch.device("meta")).diffusion_model
    return {key: tensor.shape for key, tensor in network.state_dict().items()}


def _block_layers(name, depth):
    return {
        key.removesuffix(".weight"): shape
        for key, shape in shapes(name, depth).items()
        if len(shape) == 2 and key.endswith(".weight") and ("blocks." in key or key.startswith("layers."))
    }


def load(name, depth=None, host_int8=False):
    """A MODEL from the stock loader. `depth` shortens each list of blocks; `host_int8` is ComfyUI's own int8 format."""
    tensors = {key: torch.empty(shape, dtype=FAMILIES[name].dtype) for key, shape in shapes(name, depth).items()}
    for layer, (rows, columns) in _block_layers(name, depth).items() if host_int8 else ():
        if columns < 64:  # H3's modulation
            continue
        settings = json.dumps({"format": "int8_tensorwise", "convrot": columns % 256 == 0})
        tensors[f"{layer}.weight"] = torch.empty(rows, columns, dtype=torch.int8)
        tensors[f"{layer}.weight_scale"] = torch.ones(rows, 1)
        tensors[f"{layer}.comfy_quant"] = torch.tensor(list(settings.encode()), dtype=torch.uint8)
    header = {"config": json.dumps({"transformer": _config(name, depth)})} if name == "ltx2" else None
    model = comfy.sd.load_diffusion_model_state_dict(tensors, metadata=header)
    model.set_attachments(__name__, (name, depth))
    return model


def optimized(model, goal="balanced"):
    return QuenchOptimize.execute(model, goal=goal).result[0]


def calibration(model):
    """Made up, as nothing on this card has values. Every layer that sees many rows counts as having seen as many."""
    shapes = Collector(model.get_model_object("diffusion_model")).shapes
    inputs = {name: torch.ones(shape[1]) for name, shape in shapes.items() if len(shape) == 2}
    return Calibration({name: LayerStats(1, x, x, x, x, None, x[None]) for name, x in inputs.items()}, shapes)


def in_four_bits(model, **options):
    options = {"algorithm": "W4A4_SVD", "calibration": calibration(model)} | options
    return QuenchQuantize.execute(model, **options).result[0]


def lora_shapes(name, depth=None, rank=32):
    return {
        f"diffusion_model.{layer}.lora_{factor}.weight": shape
        for layer, (rows, columns) in _block_layers(name, depth).items()
        for factor, shape in (("down", (rank, columns)), ("up", (rows, rank)))
    }


def lora_tensors(name, depth=None, rank=32):
    return {key: torch.zeros(shape, dtype=torch.bfloat16) for key, shape in lora_shapes(name, depth, rank).items()}


def with_lora(model, rank=32, strength=1.0):
    """A LoRA on every linear layer of the blocks, through the stock loader."""
    tensors = lora_tensors(*model.get_attachment(__name__), rank)
    return comfy.sd.load_lora_for_models(model, None, tensors, strength, 0)[0]


def write_sparse(path, tensors):
    """A safetensors file of bf16 zeros that takes no room on disk. `tensors` has their shapes."""
    header, end = {}, 0
    for key, shape in tensors.items():
        start, end = end, end + math.prod(shape) * torch.bfloat16.itemsize
        header[key] = {"dtype": "BF16", "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(len(text).to_bytes(8, "little") + text)
    os.truncate(path, 8 + len(text) + end)


def sample(model, steps=4, **options):
    """A Log for each step. The first includes loading and compiling."""
    logs = []
    with contextlib.ExitStack() as current:

        def next_step():
            current.close()
            logs.append(current.enter_context(device.recording()))

        next_step()
        run_sampler(model, steps, next_step, **options)
    return logs[:-1]


def step_seconds(model, steps=4, **options):
    """The processor time of each step but the first."""
    marks = []
    run_sampler(model, steps, lambda: marks.append(time.thread_time()), **options)
    return [end - start for start, end in itertools.pairwise(marks)]


def run_sampler(model, steps, after_step, latent=None, tokens=None):
    """`latent` is a shape without the batch, and `tokens` the prompt's length."""
    family = FAMILIES[model.get_attachment(__name__)[0]]
    x, (length, width) = torch.zeros(1, *(latent or family.latent)), family.context
    x = joined([x, torch.zeros(1, *family.audio)]) if family.audio else x
    texts = [
        [[torch.zeros(1, tokens or length, width), {"pooled_output": torch.zeros(1, family.pooled)}]] for _ in "+-"
    ]
    try:
        comfy.sample.sample(
            model,
            x,
            steps,
            family.cfg,
            "euler",
            "simple",
            *texts,
            x,
            callback=lambda *_: after_step(),
            disable_pbar=True,
            seed=0,
        )
    finally:
        if comfy.memory_management.aimdo_enabled:  # as the server does after each node
            comfy.model_management.reset_cast_buffers()
            comfy.model_prefetch.cleanup_prefetch_queues()
            comfy_aimdo.model_vbar.vbars_reset_watermark_limits()


class Run(NamedTuple):
    steps: list  # of Logs
    report: dict
    paged_bytes: int

    @property
    def steady(self):
        return self.steps[-1]


def observe(model, steps=5, **options):
    """Sample, and then unload the model."""
    run = Run(sample(model, steps, **options), report(model), device.paged_bytes())
    comfy.model_management.unload_all_models()
    return run


def report(model):
    """Quench Report's JSON."""
    return json.loads(QuenchReport.execute(model).result[0])
