"""Facts about model families: the naming that they share, and a record for those that need one. Most need none."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from . import h3, ltx2, others
from .record import Anatomy, Block

FAMILIES = (
    *(h3.H3, ltx2.LTX2, others.FLUX, others.QWEN_IMAGE, others.WAN),
    *(others.LUMINA, others.KREA2, others.UNET, others.SEEDVR2),
)
BLOCKS = {name: block for family in FAMILIES for name, block in family.blocks.items()}
SENSITIVE = frozenset(name for family in FAMILIES for name in family.sensitive)
AUDIO = {name: shape for family in FAMILIES for name, shape in family.audio.items()}
TRACEABLE_PARTS = {name: parts for family in FAMILIES for name, parts in family.traceable_parts.items()}

# Lists whose members are the repeated blocks: the unit of compiling. Others are found by their structure.
BLOCK_LISTS = frozenset(
    {
        *("double_blocks", "single_blocks", "transformer_blocks", "single_transformer_blocks", "joint_blocks"),
        *("blocks", "vace_blocks", "layers", "noise_refiner", "context_refiner"),
    }
)

# The trunk of a UNet. Its members differ from each other, but it is where the weights are.
TRUNKS = frozenset({"input_blocks", "middle_block", "output_blocks", "down_blocks", "mid_block", "up_blocks"})

# Words in the names of the parts that prepare the conditioning, and have blocks of their own.
ENCODERS = ("encoder", "adapter", "tokenizer", "connector", "pooler")

# Modulation layers are quantized, but every token depends on their few outputs, so their activations stay in float.
MODULATION = (
    *("img_mod", "txt_mod", "*modulation*", "*ada[lL][nN]*", "ada"),
    *("norm.linear", "norm1.linear", "norm1_context.linear", "emb_layers", "time_emb_proj"),
)

# Convolutions that read a UNet's residual stream, with no norm before them.
SHORTCUTS = ("conv_shortcut", "nin_shortcut", "skip_connection")

CROSS_ATTENTION = frozenset({"attn2", "audio_attn2", "cross_attn"})  # in these, only k and v read the same input

# A record holds while a block reaches only these packages' code: other packs replace the host's functions.
BLOCK_PACKAGES = frozenset({"comfy", "comfy_kitchen", "comfyui_quench", "einops", "flash_attn", "triton", "xformers"})


def block_record(block: object) -> Block | None:
    kind: Any = type(block)
    record = BLOCKS.get(f"{kind.__module__}.{kind.__qualname__}")
    return record if record and _takes(kind.forward, record.takes) else None


def anatomy_of(block: object) -> Anatomy | None:
    record = block_record(block)
    return record.anatomy if record else None


@functools.cache
def _takes(forward: Callable[..., object], names: tuple[str, ...]) -> bool:
    return inspect.signature(forward).parameters.keys() >= set(names)


def projections(parent: object) -> tuple[tuple[str, ...], ...]:
    """The groups that a module may have. A class of the same name from elsewhere may call them in another order."""
    if not type(parent).__module__.startswith(("comfy.", "diffusers.")):
        return ()
    return tuple(group for family in FAMILIES for group in family.projections.get(type(parent).__name__, ()))
