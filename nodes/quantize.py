from __future__ import annotations

from comfy_api.latest import io

from ..errors import QuenchError
from ..kernels.dispatch import MATMULS
from ..quant.algorithms import ALGORITHMS
from ..quant.fitting.segment import EFFORTS
from ..quant.formats import TYPE_CHOICES, weight_type
from ..quant.options import LORA_MODES, QuantOptions
from .host.contract import require
from .host.protocols import Patcher
from .schema import choice, option, schema


def quantize_inputs() -> list[io.Input]:
    return [
        choice(
            "weights_dtype",
            TYPE_CHOICES,
            "How weights are stored. int8 halves the memory with almost no change to the picture; w4a8 about "
            "halves it again, and w6a8 lies between. Below 4 bits the picture suffers.",
            advanced=False,
        ),
        choice(
            "matmul",
            MATMULS,
            "int8 and fp8 also quantize the activations, which is faster. auto uses them where this device gains from "
            "it. off keeps activations in float, which is closest to the original. int4 is for W4A4_SVD and int4 "
            "weights, and is emulated on a device that lacks it.",
            advanced=False,
        ),
        option(
            io.Int,
            "group_size",
            0,
            "Weights that share a scale. 0 chooses by type; -1 is one scale per row. Smaller groups are more "
            "accurate and take more memory.",
            min=-1,
            max=65536,
        ),
        option(
            io.Int,
            "svd_rank",
            0,
            "Keep a low-rank term in float beside the codes. Try 32 at 4 bits. With W4A4_SVD, 0 means 32.",
            min=0,
            max=1024,
        ),
        option(
            io.Boolean,
            "hadamard",
            True,
            "Rotate linear layers with integer weights, which tames outliers. w4a8 and w6a8 are always rotated.",
        ),
        option(io.Boolean, "quant_conv", True, "Quantize convolutions as well as linear layers."),
        option(
            io.String,
            "skip",
            "",
            "Layers to leave in float: names or globs, separated by commas or lines. Example: double_blocks.0, *_mlp",
            multiline=True,
        ),
        option(
            io.String,
            "overrides",
            "",
            "Another type for some layers, one `pattern: type` per line; the first match wins. Example: img_attn: int8",
            multiline=True,
        ),
        choice(
            "lora",
            LORA_MODES,
            "merge puts LoRAs into the weights: no cost per step, but noisy below 8 bits. side_branch runs them "
            "beside the weights, exactly. auto merges at 8 bits when the layer is resident, and otherwise does not.",
        ),
        choice(
            "fit",
            EFFORTS,
            "How hard to search for the scales. fast rounds to nearest. auto does so at 6 bits and above, and searches "
            "briefly below. best is a little closer to the original and many times slower. The size is the same.",
        ),
        choice(
            "algorithm",
            ALGORITHMS,
            "A published scheme, in place of weights_dtype. The two AWQ ones, SmoothQuant (SQ) and W4A4_SVD need "
            "calibration. W4A4_SVD has 4-bit activations on RTX 30, 40 and 50 cards.",
        ),
        option(
            io.Float,
            "budget_gb",
            0.0,
            "The most that the MODEL's weights may take, in GB. Each layer gets the type that it needs, in place of "
            "weights_dtype and algorithm. Leave room for sampling. 0 is off.",
            advanced=False,
            min=0.0,
            max=4096.0,
            step=0.01,
            round=False,
        ),
        io.Custom("QUENCH_CALIBRATION").Input(
            "calibration",
            optional=True,
            tooltip="From Quench Calibrate. Less error at the same size, most of all below 6 bits.",
        ),
    ]


class QuenchQuantize(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schema(
            "QuenchQuantize",
            "Quench Quantize",
            "Makes a MODEL smaller and faster. LoRAs, ControlNets and offload keep working.",
            ["SDNQ", "int8", "fp8", "int4", "quantize", "low vram"],
            inputs=[io.Model.Input("model", tooltip="Any MODEL. It is left unchanged."), *quantize_inputs()],
        )

    @classmethod
    def validate_inputs(cls, weights_dtype: str | None = None) -> bool | str:
        """The host's own message for a wrong value leaves out a list of choices this long."""
        try:
            return bool(weight_type("int8" if weights_dtype is None else weights_dtype))
        except QuenchError as error:
            return str(error)

    @classmethod
    def execute(cls, model: Patcher, **options: object) -> io.NodeOutput:
        require("quantize")
        from .host.features.quantize import quantize_model

        return io.NodeOutput(quantize_model(model, QuantOptions.parse(**options)))
