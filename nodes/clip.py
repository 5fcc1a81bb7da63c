from __future__ import annotations

from typing import Any

from comfy_api.latest import io

from ..kernels.dispatch import MATMULS
from ..quant.options import QuantOptions, flag
from .host.contract import lookup, require
from .host.files.paths import TEXT_ENCODERS
from .host.protocols import HostClip
from .load import check_type, first_fault, loader_inputs, shared_inputs
from .schema import choice, option, schema

NONE = "none"


def _matmul() -> io.Input:
    return choice(
        "matmul",
        ("off", *(name for name in MATMULS if name != "off")),
        "off keeps activations in float. Text encoders have outliers that suit the others badly, and run only once "
        "per prompt.",
    )


class QuenchQuantizeCLIP(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schema(
            "QuenchQuantizeCLIP",
            "Quench Quantize CLIP",
            "Makes text encoders smaller. LoRAs keep working.",
            ["SDNQ", "text encoder", "T5", "quantize", "low vram"],
            inputs=[
                io.Clip.Input("clip", tooltip="Any CLIP. It is left unchanged."),
                *shared_inputs("weights_dtype"),
                _matmul(),
                option(io.Boolean, "quant_embedding", True, "Store the vocabulary's table in int8."),
                *shared_inputs("group_size", "svd_rank", "hadamard", "skip", "overrides", "lora", "fit"),
            ],
            outputs=[io.Clip.Output()],
        )

    @classmethod
    def validate_inputs(cls, weights_dtype: str | None = None) -> bool | str:
        return check_type(weights_dtype)

    @classmethod
    def execute(
        cls, clip: HostClip, matmul: str = "off", quant_embedding: bool = True, **options: object
    ) -> io.NodeOutput:
        require("quantize")
        from .host.features.clip_vae import quantize_clip

        settings = QuantOptions.parse(matmul=matmul, **options)
        return io.NodeOutput(quantize_clip(clip, settings, flag("quant_embedding", quant_embedding)))


class QuenchLoadCLIP(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        names = TEXT_ENCODERS.names()
        return schema(
            "QuenchLoadCLIP",
            "Quench Load CLIP",
            "Loads text encoders as an ordinary CLIP: float, in ComfyUI's quantized formats, GGUF or SDNQ.",
            ["SDNQ", "text encoder", "T5", "UMT5", "Qwen", "diffusers"],
            inputs=[
                io.Combo.Input(
                    "clip_name",
                    options=names,
                    tooltip="A file or folder in text_encoders, or a pipeline in diffusion_models.",
                ),
                choice(
                    "type",
                    ("auto", *(kind.name.lower() for kind in lookup("comfy.sd.CLIPType", ()))),
                    "The model that the text is for, as in Load CLIP. auto takes it from the pipeline.",
                    advanced=False,
                ),
                choice("clip_name2", (NONE, *names), "A second encoder, for a model that has two.", advanced=False),
                _matmul(),
                *loader_inputs()[1:3],
                *shared_inputs("lora", "group_size", "svd_rank", "hadamard", "skip", "overrides", "fit"),
            ],
            outputs=[io.Clip.Output()],
        )

    @classmethod
    def validate_inputs(
        cls, clip_name: str | None = None, clip_name2: str | None = None, weights_dtype: str | None = None
    ) -> bool | str:
        return first_fault(*map(TEXT_ENCODERS.check, _chosen(clip_name, clip_name2)), check_type(weights_dtype))

    @classmethod
    def fingerprint_inputs(cls, clip_name: str | None = None, clip_name2: str | None = None, **_: object) -> str:
        return "".join(map(TEXT_ENCODERS.fingerprint, _chosen(clip_name, clip_name2)))

    @classmethod
    def execute(
        cls, clip_name: str, type: str = "auto", clip_name2: str = NONE, matmul: str = "off", **options: Any
    ) -> io.NodeOutput:
        require("files")
        from .host.files.clip import load_clip
        from .host.files.fill import LoadOptions

        paths = [TEXT_ENCODERS.find(name) for name in _chosen(clip_name, clip_name2)]
        return io.NodeOutput(load_clip(paths, type, LoadOptions.parse(matmul=matmul, **options)))


def _chosen(first: str | None, second: str | None) -> list[str]:
    return [name for name in (first, None if second == NONE else second) if name is not None]
