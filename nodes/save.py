from __future__ import annotations

from typing import Any

from comfy_api.latest import io, ui

from .host.version import require_versions
from .schema import option, schema

PREFIX = "diffusion_models/Quench"  # ComfyUI lists this part of the output folder among its models


class QuenchSaveModel(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schema(
            "QuenchSaveModel",
            "Quench Save Model",
            "Writes a MODEL and its LoRAs to one file that Quench Load Model reads back exactly.",
            ["SDNQ", "save model", "export", "checkpoint"],
            inputs=[
                io.Model.Input("model", tooltip="Any MODEL, quantized or not. It is left unchanged."),
                option(
                    io.String,
                    "filename_prefix",
                    PREFIX,
                    "Where to write, inside the output folder. A number is added, so no file is ever replaced.",
                    advanced=False,
                ),
            ],
            outputs=[
                io.Model.Output(tooltip="The input."),
                io.String.Output("text", display_name="text", tooltip="The file, and what it could not hold."),
            ],
            is_output_node=True,
        )

    @classmethod
    def execute(cls, model: Any, filename_prefix: str = PREFIX) -> io.NodeOutput:
        require_versions()
        from .host.files.save import save_model

        path, left_out = save_model(model, filename_prefix)
        text = "\n".join([f"Saved {path}", *(f"Saved without {name}." for name in left_out)])
        return io.NodeOutput(model, text, ui=ui.PreviewText(text))
