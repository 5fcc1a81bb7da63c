from __future__ import annotations

from typing import Any

from comfy_api.latest import io

from ..errors import QuenchError
from ..kernels.dispatch import MATMULS
from ..quant.formats import TYPE_CHOICES, weight_type
from ..quant.options import LORA_MODES, one_of
from .host.contract import require
from .host.files.paths import MODELS
from .quantize import quantize_inputs
from .schema import choice, option, schema

DTYPES = ("auto", "bfloat16", "float16", "float32")


def loader_inputs() -> list[io.Input]:
    return [
        choice(
            "matmul",
            ("as_saved", *MATMULS),
            "as_saved is the setting in a Quench file, and auto for any other. int8 and fp8 also quantize the "
            "activations, which is faster. off keeps them in float, which is closest to the original. int4 is for "
            "W4A4 weights, and is emulated on a device that lacks it.",
            advanced=False,
        ),
        choice(
            "weights_dtype",
            ("as_saved", *TYPE_CHOICES),
            "as_saved keeps the file's weights exactly. A type quantizes each layer as it is read, so the float model "
            "need not fit in RAM.",
            advanced=False,
        ),
        option(
            io.String,
            "sdnq_version",
            "",
            "The sdnq release that wrote the file, such as 0.1.9. Leave it empty unless a warning asks for it.",
        ),
    ]


def shared_inputs(*names: str) -> list[io.Input]:
    """Inputs of Quench Quantize. By name, so that one added there does not move those of another node."""
    inputs = {entry.id: entry for entry in quantize_inputs()}
    return [inputs[name] for name in names]


def check_type(weights_dtype: str | None) -> bool | str:
    """The host's own message for a wrong value leaves out a list of choices this long."""
    try:
        return weights_dtype in (None, "as_saved") or bool(weight_type(weights_dtype))
    except QuenchError as error:
        return str(error)


def first_fault(*results: bool | str) -> bool | str:
    return next((result for result in results if result is not True), True)


class QuenchLoadModel(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schema(
            "QuenchLoadModel",
            "Quench Load Model",
            "Loads an SDNQ or float diffusers folder, or a Quench, ComfyUI or GGUF file, as an ordinary MODEL.",
            ["SDNQ", "GGUF", "load diffusion model", "diffusers", "unet loader", "low ram"],
            inputs=[
                io.Combo.Input("model_name", options=MODELS.names(), tooltip="A file or folder in diffusion_models."),
                *loader_inputs(),
                choice(
                    "lora",
                    ("as_saved", *LORA_MODES),
                    "How LoRAs are applied, as in Quench Quantize. as_saved is the setting in a Quench file, or auto.",
                ),
                *shared_inputs("group_size", "svd_rank", "hadamard", "quant_conv", "skip", "overrides"),
                *shared_inputs("fit", "algorithm", "budget_gb", "calibration"),
                choice("dtype", DTYPES, "The float type that the model computes in. auto is ComfyUI's choice."),
            ],
        )

    @classmethod
    def validate_inputs(cls, model_name: str | None = None, weights_dtype: str | None = None) -> bool | str:
        return first_fault(MODELS.check(model_name), check_type(weights_dtype))

    @classmethod
    def fingerprint_inputs(cls, model_name: str | None = None, **_: object) -> str:
        return MODELS.fingerprint(model_name)

    @classmethod
    def execute(cls, model_name: str, dtype: str = "auto", **options: Any) -> io.NodeOutput:
        require("files")
        from .host.files.fill import LoadOptions
        from .host.files.load import load_model

        path = MODELS.find(model_name)
        return io.NodeOutput(load_model(path, LoadOptions.parse(**options), one_of("dtype", dtype, DTYPES)))
