"""The nodes. Their IDs and inputs are permanent, as saved workflows hold them: only ever append."""

from __future__ import annotations

from comfy_api.latest import ComfyExtension, io

from .compile import QuenchCompile
from .quantize import QuenchQuantize
from .report import QuenchReport

NODES: list[type[io.ComfyNode]] = [QuenchQuantize, QuenchCompile, QuenchReport]


class Quench(ComfyExtension):
    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return NODES


def extension() -> ComfyExtension:
    return Quench()
