from __future__ import annotations

from comfy_api.latest import io, ui

from ..goals import GOALS
from .host.call.faults import RefusesALostCard
from .host.contract import require
from .host.protocols import Conditioning, Latent, Patcher
from .schema import choice, option, schema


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
                    "balanced takes 8 bits if they fit or stream in time. fastest also quantizes attention. smallest "
                    "takes 4 bits. closest quantizes only the weights, and never below 8 bits.",
                    advanced=False,
                ),
                io.Conditioning.Input(
                    "conditioning",
                    optional=True,
                    tooltip="The sampler's positive. With latent, settings are measured on your card, once.",
                ),
                io.Latent.Input("latent", optional=True, tooltip="The sampler's latent, for its size."),
                option(
                    io.Float,
                    "max_error",
                    0.0,
                    "When measuring: the most that a step's prediction may differ from the input MODEL's. 0.01 is hard "
                    "to see, 0.03 changes details, and 0.1 may give another picture. 0 takes the goal's.",
                    advanced=False,
                    min=0.0,
                    max=1.0,
                    step=0.005,
                    round=False,
                ),
                option(
                    io.Int, "remeasure", 0, "Raise it to measure again, as after a change of driver.", min=0, max=10**6
                ),
                option(
                    io.String,
                    "pin",
                    "",
                    "Paste the Pin line of a result, to get those settings on any machine with no measuring. A "
                    "W4A4_SVD pin still needs conditioning and latent.",
                ),
            ],
            outputs=[
                io.Model.Output(),
                io.String.Output("text", display_name="text", tooltip="What it chose, and why."),
            ],
            has_intermediate_output=True,
        )

    @classmethod
    def execute(
        cls,
        model: Patcher,
        goal: str = GOALS[0],
        conditioning: Conditioning | None = None,
        latent: Latent | None = None,
        max_error: float = 0.0,
        remeasure: int = 0,
        pin: str = "",
    ) -> io.NodeOutput:
        require("optimize")
        from .host.features.optimize import optimize_model, report_choices

        if conditioning is None and latent is None and not pin.strip():
            out = optimize_model(model, goal)
        else:
            require("measuring")
            from .host.measuring.tuning.choose import choose

            out = choose(model, goal, conditioning, latent, max_error, remeasure, pin)
        report = report_choices(out)
        text, shown = report["summary"], ui.PreviewText(report["summary"])
        if report["trials"]:
            chart = {"max_error": report["max_error"], "trials": report["trials"]}
            return io.NodeOutput(out, text, ui=shown.as_dict() | {"quench_chart": [chart]})
        if max_error and not pin.strip():
            text += "\nmax_error is not used: connect conditioning and latent to measure."
        return io.NodeOutput(out, text, ui=ui.PreviewText(text))
