from __future__ import annotations

import json
import uuid

from comfy_api.latest import io, ui

from .host.contract import require
from .host.protocols import Patcher
from .schema import schema


class QuenchReport(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schema(
            "QuenchReport",
            "Quench Report",
            "Shows a MODEL's size, the kernel that each layer last ran, and the reason for every fallback.",
            ["SDNQ", "report", "kernels", "debug"],
            inputs=[
                io.Model.Input("model", tooltip="The MODEL that goes into the sampler."),
                io.AnyType.Input("after", optional=True, tooltip="Connect the sampler's output, to report on its run."),
            ],
            outputs=[
                io.String.Output("json", display_name="json", tooltip="Everything, layer by layer."),
                io.String.Output("text", display_name="text", tooltip="A summary to read."),
            ],
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls, **_: object) -> str:
        return uuid.uuid4().hex  # what ran changes while the inputs do not

    @classmethod
    def execute(cls, model: Patcher, after: object = None) -> io.NodeOutput:
        require()
        from .host.features.optimize import report_choices
        from .host.measuring.report import build_report, readable

        report = build_report(model)
        text = readable(report)
        if choices := report_choices(model):
            report["optimize"] = choices
            text += f"\n\n{choices['summary']}"
        return io.NodeOutput(json.dumps(report), text, ui=ui.PreviewText(text))
