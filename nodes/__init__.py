"""The nodes. Their IDs and inputs are permanent, as saved workflows hold them: only ever append."""

from __future__ import annotations

from comfy_api.latest import ComfyExtension, io

from .clip import QuenchLoadCLIP, QuenchQuantizeCLIP
from .compile import QuenchCompile
from .load import QuenchLoadModel
from .quantize import QuenchQuantize
from .report import QuenchReport
from .save import QuenchSaveModel
from .vae import QuenchCompileVAE, QuenchLoadVAE, QuenchQuantizeVAE
from .warmup import QuenchWarmup

NODES: list[type[io.ComfyNode]] = [
    QuenchQuantize,
    QuenchCompile,
    QuenchReport,
    QuenchWarmup,
    QuenchLoadModel,
    QuenchSaveModel,
    QuenchLoadCLIP,
    QuenchQuantizeCLIP,
    QuenchLoadVAE,
    QuenchQuantizeVAE,
    QuenchCompileVAE,
]


class Quench(ComfyExtension):
    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return NODES


def extension() -> ComfyExtension:
    return Quench()
