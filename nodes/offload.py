from __future__ import annotations

from typing import Any

from comfy_api.latest import io

from .host.contract import require
from .host.protocols import Patcher
from .schema import option, schema


class QuenchOffload(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schema(
            "QuenchOffload",
            "Quench Offload",
            "Keeps part of a MODEL on the card and streams the other blocks from RAM, each while the one before runs.",
            ["offload", "block swap", "low VRAM", "prefetch"],
            inputs=[
                io.Model.Input("model", tooltip="Any MODEL. A quantized one is streamed packed."),
                option(
                    io.Int,
                    "resident_blocks",
                    0,
                    "How many blocks stay on the card. 0 leaves it to resident_gb; if both are 0, all are streamed.",
                    advanced=False,
                    min=0,
                    max=1000,
                ),
                option(
                    io.Float,
                    "resident_gb",
                    0.0,
                    "The most weights that stay on the card, in gigabytes. Streaming takes two blocks more. "
                    "0 leaves it to resident_blocks.",
                    advanced=False,
                    min=0.0,
                    max=1000.0,
                    step=0.01,
                ),
            ],
        )

    @classmethod
    def execute(cls, model: Patcher, **options: Any) -> io.NodeOutput:
        require("offload")
        from .host.features.offload.feature import offload_model

        return io.NodeOutput(offload_model(model, **options))
