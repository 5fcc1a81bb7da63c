"""Load a VAE."""

from __future__ import annotations

from pathlib import Path

import comfy.sd

from ....errors import QuenchError
from ....quant.checkpoint import open_checkpoint
from ....quant.options import QuantOptions
from ..features.clip_vae import route_for_good
from ..protocols import HostVae
from . import keymaps
from .dry_run import DryRun
from .fill import LoadOptions, fill
from .source import Source

_STOCK = "ComfyUI's Load VAE may read it; follow that with Quench Quantize VAE."
_UNUSED = r"^(loss|model_ema)\."  # left from training

# A key that only this layout has -> its rules. The host itself renames the keys of diffusers' AutoencoderKL.
_LAYOUTS = {
    "encoder.down_blocks.0.norm1.gamma": keymaps.WAN21_VAE,
    "encoder.down_blocks.0.resnets.0.norm1.gamma": keymaps.WAN22_VAE,
}


def load_vae(path: Path, options: LoadOptions) -> HostVae:
    file = open_checkpoint(path, "vae", options.sdnq_version, strict=False)
    rules = next((rules for key, rules in _LAYOUTS.items() if key in file.entries), ())
    dry_run = DryRun(file.path, len(file.entries))
    tensors = dry_run.offer(Source(file, lambda key: keymaps.renamed(key, rules)))
    with dry_run.explaining(_STOCK), dry_run:
        vae = comfy.sd.VAE(tensors, metadata=file.metadata)
    if vae.first_stage_model is None:
        raise QuenchError(f"{file.path} is not a VAE that ComfyUI recognises. Choose another file.")
    placed = dry_run.placements(vae.first_stage_model, r"\.num_batches_tracked$", _UNUSED, _STOCK)
    fill(
        vae.patcher,
        "",
        placed,
        QuantOptions.parse(**options.given),
        options.quantize,
        vae.vae_dtype,
        notes=dry_run.notes,
    )
    route_for_good(vae.patcher)
    vae.size = None
    return vae
