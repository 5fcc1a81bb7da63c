from __future__ import annotations

from comfy_api.latest import io, ui

from ..quant.options import FILE_FORMATS
from .host.contract import require
from .host.protocols import Patcher
from .schema import choice, option, schema

PREFIX = "diffusion_models/Quench"  # ComfyUI lists this part of the output folder among its models


class QuenchSaveModel(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schema(
            "QuenchSaveModel",
            "Quench Save Model",
            "Writes a MODEL and its LoRAs to one file, for ComfyUI's own loader or for Quench Load Model.",
            ["SDNQ", "save model", "export", "checkpoint", "publish"],
            inputs=[
                io.Model.Input("model", tooltip="Any MODEL, quantized or not. It is left unchanged."),
                option(
                    io.String,
                    "filename_prefix",
                    PREFIX,
                    "Where to write, inside the output folder. A number is added, so no file is ever replaced.",
                    advanced=False,
                ),
                choice(
                    "format",
                    FILE_FORMATS,
                    "comfyui: loads without Quench, and LoRAs are merged. quench: holds any model exactly, for Quench "
                    "Load Model alone. auto: comfyui where that changes nothing, else quench.",
                    advanced=False,
                ),
            ],
            outputs=[
                io.Model.Output(tooltip="The input."),
                io.String.Output("text", display_name="text", tooltip="The file, its format, and what it lacks."),
            ],
            is_output_node=True,
        )

    @classmethod
    def execute(cls, model: Patcher, filename_prefix: str = PREFIX, format: str = "auto") -> io.NodeOutput:
        require("files")
        from .host.files.save import save_model

        notes: list[str] = []
        path, left_out = save_model(model, filename_prefix, format, notes.append)
        text = "\n".join([f"Saved {path}", *notes, *(f"Saved without {name}." for name in left_out)])
        return io.NodeOutput(model, text, ui=ui.PreviewText(text))
