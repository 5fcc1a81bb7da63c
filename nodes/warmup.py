from __future__ import annotations

from typing import Any

from comfy_api.latest import io

from .host.contract import require
from .host.protocols import Patcher
from .schema import option, schema


class QuenchWarmup(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schema(
            "QuenchWarmup",
            "Quench Warmup",
            "Samples a few steps now, so that loading, compiling and tuning are done before the first real request.",
            ["warmup", "precompile", "compile"],
            inputs=[
                io.Model.Input("model", tooltip="The MODEL as it will go into the sampler. It is passed on unchanged."),
                option(io.Int, "steps", 1, "Steps at each size. 0 does nothing.", advanced=False, min=0, max=100),
                option(
                    io.String,
                    "sizes",
                    "1024x1024",
                    "Width x height in pixels, separated by commas or lines. Example: 1024x1024, 832x480",
                    advanced=False,
                ),
                option(
                    io.String,
                    "frames",
                    "1",
                    "Frame counts for a video model; each runs at each size. Example: 1, 81",
                    advanced=False,
                ),
                option(io.Float, "cfg", 1.0, "Above 1, the unconditional pass runs too.", min=0.0, max=100.0, step=0.1),
                io.Conditioning.Input(
                    "conditioning",
                    optional=True,
                    tooltip="A real prompt. Without it a blank one is made, which does for plain text-to-image or "
                    "text-to-video.",
                ),
                io.Latent.Input(
                    "latent",
                    optional=True,
                    tooltip="The sampler's own latent, with its audio and its mask. It replaces sizes and frames.",
                ),
            ],
            is_output_node=True,
        )

    @classmethod
    def execute(cls, model: Patcher, **options: Any) -> io.NodeOutput:
        require("sampling")
        from .host.measuring.warmup import warm_up

        warm_up(model, **options)
        return io.NodeOutput(model)
