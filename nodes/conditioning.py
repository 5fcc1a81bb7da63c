from __future__ import annotations

from pathlib import Path

import folder_paths
from comfy_api.latest import io, ui

from ..errors import QuenchError
from .host.contract import require
from .host.files.paths import parts_inside
from .host.protocols import Conditioning
from .schema import option, schema

FOLDER = "conditioning"
PREFIX = f"{FOLDER}/Quench"


def _roots() -> tuple[Path, Path]:
    return Path(folder_paths.get_input_directory()), Path(folder_paths.get_output_directory())


def _find(name: str) -> Path:
    parts = parts_inside(name, "the input or output folder")
    for root in _roots():
        if (path := root.joinpath(*parts)).is_file():
            return path
    raise QuenchError(f"{name!r} is not in the input or output folder. Put it in input/{FOLDER}, or choose another.")


class QuenchSaveConditioning(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schema(
            "QuenchSaveConditioning",
            "Quench Save Conditioning",
            "Writes an encoded prompt to a file, so that later runs need no text encoder.",
            ["save conditioning", "text embedding", "prompt cache", "low vram"],
            inputs=[
                io.Conditioning.Input("positive", tooltip="The encoded prompt."),
                io.Conditioning.Input("negative", optional=True, tooltip="The encoded negative prompt."),
                option(
                    io.String,
                    "filename_prefix",
                    PREFIX,
                    "Where to write, inside the output folder. A number is added, so no file is ever replaced.",
                    advanced=False,
                ),
            ],
            outputs=[io.String.Output("text", display_name="text", tooltip="Its name for Quench Load Conditioning.")],
            is_output_node=True,
        )

    @classmethod
    def execute(
        cls, positive: Conditioning, negative: Conditioning | None = None, filename_prefix: str = PREFIX
    ) -> io.NodeOutput:
        require("files")
        from .host.files.conditioning import save_conditioning

        name = save_conditioning(positive, negative, filename_prefix).relative_to(_roots()[1])
        saved = ui.SavedResult(name.name, "/".join(name.parts[:-1]), io.FolderType.output)
        return io.NodeOutput(name.as_posix(), ui={"text": [f"Saved {name.as_posix()}"], "conditioning": [saved]})


class QuenchLoadConditioning(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        names = {
            path.relative_to(root).as_posix() for root in _roots() for path in root.glob(f"{FOLDER}/**/*.safetensors")
        }
        return schema(
            "QuenchLoadConditioning",
            "Quench Load Conditioning",
            "Loads a prompt that Quench Save Conditioning wrote, in place of a text encoder.",
            ["load conditioning", "text embedding", "prompt cache", "low vram"],
            inputs=[
                io.Combo.Input(
                    "conditioning_name", options=sorted(names), tooltip=f"A file in input/{FOLDER} or output/{FOLDER}."
                )
            ],
            outputs=[
                io.Conditioning.Output("positive", display_name="positive", tooltip="The prompt."),
                io.Conditioning.Output("negative", display_name="negative", tooltip="All zeros if none was saved."),
            ],
        )

    @classmethod
    def validate_inputs(cls, conditioning_name: str | None = None) -> bool | str:
        try:
            return conditioning_name is None or bool(_find(conditioning_name))
        except QuenchError as error:
            return str(error)

    @classmethod
    def fingerprint_inputs(cls, conditioning_name: str | None = None) -> str:
        if conditioning_name is None or cls.validate_inputs(conditioning_name) is not True:
            return ""
        status = (path := _find(conditioning_name)).stat()
        return repr((str(path), status.st_size, status.st_mtime_ns))

    @classmethod
    def execute(cls, conditioning_name: str) -> io.NodeOutput:
        require("files")
        from .host.files.conditioning import load_conditioning

        return io.NodeOutput(*load_conditioning(_find(conditioning_name)))
