from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import folder_paths
from comfy_api.latest import io, ui

from .host.contract import require
from .host.files.paths import Shelf
from .host.protocols import Patcher
from .schema import option, schema

if TYPE_CHECKING:
    from ..quant.calibration import Calibration

FOLDER = "quench_calibrations"
PREFIX = f"{FOLDER}/Quench"
CALIBRATION = io.Custom("QUENCH_CALIBRATION")


class _Calibrations(Shelf):
    @property
    def roots(self) -> list[tuple[Path, bool]]:
        """Under the models, under the output folder, and wherever extra_model_paths.yaml adds."""
        added = folder_paths.folder_names_and_paths.get(self.folder, ([],))[0]
        own = (Path(root, self.folder) for root in (folder_paths.models_dir, folder_paths.get_output_directory()))
        return [(Path(root), True) for root in (*own, *added)]


CALIBRATIONS = _Calibrations(FOLDER, ())


def _outputs() -> list[io.Output]:
    return [
        CALIBRATION.Output("calibration", display_name="calibration", tooltip="For Quench Quantize."),
        io.String.Output("text", display_name="text", tooltip="What it holds."),
    ]


class QuenchCalibrate(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schema(
            "QuenchCalibrate",
            "Quench Calibrate",
            "Samples your prompts and measures what each layer is given. Quench Quantize then has less error.",
            ["GPTQ", "AWQ", "SmoothQuant", "imatrix", "calibration"],
            inputs=[
                io.Model.Input("model", tooltip="The MODEL before quantizing and before LoRAs that you will change."),
                io.Clip.Input("clip", optional=True, tooltip="Encodes the prompts."),
                option(
                    io.String,
                    "prompts",
                    "",
                    "One prompt per line. Use eight or more, as varied as the pictures that you make.",
                    advanced=False,
                    multiline=True,
                ),
                io.Conditioning.Input(
                    "conditioning",
                    optional=True,
                    tooltip="Prompts that are encoded already, for models that need an image or other extras. Join "
                    "several with Conditioning (Combine): each is sampled by itself.",
                ),
                io.Conditioning.Input("negative", optional=True, tooltip="For cfg above 1. By default it is blank."),
                io.Latent.Input(
                    "latent", optional=True, tooltip="As for the sampler. By default it is one 1024x1024 picture."
                ),
                option(io.Int, "steps", 8, "Steps for each prompt.", advanced=False, min=1, max=1000),
                option(io.Float, "cfg", 1.0, "As in your sampler.", advanced=False, min=0.0, max=100.0, step=0.1),
                io.Sigmas.Input(
                    "sigmas",
                    optional=True,
                    tooltip="Your own schedule in place of steps, as for a model that does only a part of the steps.",
                ),
                option(
                    io.Float,
                    "memory_gb",
                    2.0,
                    "The most RAM that the statistics take, and so the size of their file. More helps large models.",
                    min=0.01,
                    max=256.0,
                    step=0.01,
                ),
            ],
            outputs=_outputs(),
            has_intermediate_output=True,
        )

    @classmethod
    def execute(cls, model: Patcher, **options: Any) -> io.NodeOutput:
        require("sampling")
        from .host.measuring.calibrate import calibrate

        calibration, text = calibrate(model, **options)
        return io.NodeOutput(calibration, text, ui=ui.PreviewText(text))


class QuenchSaveCalibration(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schema(
            "QuenchSaveCalibration",
            "Quench Save Calibration",
            "Writes a calibration to a file that Quench Load Calibration lists.",
            ["calibration", "imatrix"],
            inputs=[
                CALIBRATION.Input("calibration", tooltip="From Quench Calibrate."),
                option(
                    io.String,
                    "filename_prefix",
                    PREFIX,
                    f"Where to write, inside the output folder. The loader lists what is under {FOLDER}. A number is "
                    "added, so no file is ever replaced.",
                    advanced=False,
                ),
            ],
            outputs=_outputs(),
            is_output_node=True,
        )

    @classmethod
    def execute(cls, calibration: Calibration, filename_prefix: str = PREFIX) -> io.NodeOutput:
        require("sampling")
        from .host.measuring.calibrate import save_calibration

        text = f"Saved {save_calibration(calibration, filename_prefix)}"
        return io.NodeOutput(calibration, text, ui=ui.PreviewText(text))


class QuenchLoadCalibration(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schema(
            "QuenchLoadCalibration",
            "Quench Load Calibration",
            "Reads a saved calibration. It serves any type and any LoRA on the model that it was made for.",
            ["calibration", "imatrix"],
            inputs=[
                io.Combo.Input(
                    "calibration_name",
                    options=CALIBRATIONS.names(),
                    tooltip=f"A file in models/{FOLDER} or output/{FOLDER}.",
                )
            ],
            outputs=_outputs(),
        )

    @classmethod
    def validate_inputs(cls, calibration_name: str | None = None) -> bool | str:
        return CALIBRATIONS.check(calibration_name)

    @classmethod
    def fingerprint_inputs(cls, calibration_name: str | None = None) -> str:
        return CALIBRATIONS.fingerprint(calibration_name)

    @classmethod
    def execute(cls, calibration_name: str) -> io.NodeOutput:
        require("sampling")
        from ..quant.calibration import Calibration
        from .host.measuring.calibrate import describe

        calibration = Calibration.load(CALIBRATIONS.find(calibration_name))
        return io.NodeOutput(calibration, describe(calibration))
