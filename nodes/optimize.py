from __future__ import annotations

from typing import Any

from comfy_api.latest import io, ui

from ..goals import GOALS
from .host.contract import require
from .host.faults import RefusesALostCard
from .schema import choice, schema


class QuenchOptimize(RefusesALostCard, io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schema(
            "QuenchOptimize",
            "Quench Optimize",
            "Makes a MODEL smaller and faster with the settings that suit your goal and card, and says why.",
            ["SDNQ", "int8", "compile", "quantize", "speed up", "low vram"],
            inputs=[
                io.Model.Input("model", tooltip="Any MODEL, quantized or not. It is left unchanged."),
                choice(
                    "goal",
                    GOALS,
                    "balanced takes 8 bits if they fit or stream in time. fastest also rounds attention. smallest "
                    "takes 4 bits. closest rounds only the weights, and never below 8 bits.",
                    advanced=False,
                ),
            ],
            outputs=[
                io.Model.Output(),
                io.String.Output("text", display_name="text", tooltip="What it chose, and why."),
            ],
            has_intermediate_output=True,
        )

    @classmethod
    def execute(cls, model: Any, goal: str = GOALS[0]) -> io.NodeOutput:
        require("optimize")
        from .host.optimize import optimize_model, report_choices

        out = optimize_model(model, goal)
        text = report_choices(out)["summary"]
        return io.NodeOutput(out, text, ui=ui.PreviewText(text))
