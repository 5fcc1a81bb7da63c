from __future__ import annotations

from comfy_api.latest import io

from ..kernels.attention import BACKENDS
from .host.contract import require
from .host.protocols import Patcher
from .schema import choice, schema


class QuenchAttention(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schema(
            "QuenchAttention",
            "Quench Attention",
            "Runs this MODEL's attention on a faster kernel, and stops a NaN before it becomes a black image.",
            ["attention", "SageAttention", "FlashAttention", "int8 attention", "SDPA"],
            inputs=[
                io.Model.Input("model", tooltip="Any MODEL, before or after the other Quench nodes."),
                choice(
                    "backend",
                    BACKENDS,
                    "auto: the fastest that works on this device, timed once against ComfyUI's own. sdpa: PyTorch's. "
                    "quench: int8 on a GPU and int16 on a CPU, with nothing to build. sage, flash: SageAttention or "
                    "FlashAttention, if installed. kitchen: comfy-kitchen's int8, which comes with ComfyUI.",
                    advanced=False,
                ),
            ],
        )

    @classmethod
    def execute(cls, model: Patcher, backend: str = "auto") -> io.NodeOutput:
        require("attention")
        from .host.features.attention import set_attention

        return io.NodeOutput(set_attention(model, backend))
