from __future__ import annotations

from typing import Any

from comfy_api.latest import io

from ..compile.options import CompileOptions
from ..quant.options import QuantOptions
from .compile import QuenchCompile
from .host.contract import require
from .host.files.paths import VAES
from .host.protocols import HostVae
from .load import check_type, first_fault, loader_inputs, shared_inputs
from .schema import option, schema


class QuenchQuantizeVAE(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schema(
            "QuenchQuantizeVAE",
            "Quench Quantize VAE",
            "Makes a VAE's weights smaller. With matmul int8, its convolutions run in int8 too.",
            ["SDNQ", "VAE", "quantize", "int8"],
            inputs=[
                io.Vae.Input("vae", tooltip="Any VAE. It is left unchanged."),
                *shared_inputs("weights_dtype", "matmul", "group_size", "svd_rank", "hadamard", "skip", "overrides"),
                *shared_inputs("fit"),
            ],
            outputs=[io.Vae.Output()],
        )

    @classmethod
    def validate_inputs(cls, weights_dtype: str | None = None) -> bool | str:
        return check_type(weights_dtype)

    @classmethod
    def execute(cls, vae: HostVae, **options: object) -> io.NodeOutput:
        require("quantize")
        from .host.features.clip_vae import quantize_vae

        return io.NodeOutput(quantize_vae(vae, QuantOptions.parse(**options)))


class QuenchCompileVAE(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        shared = {entry.id: entry for entry in QuenchCompile.define_schema().inputs}
        return schema(
            "QuenchCompileVAE",
            "Quench Compile VAE",
            "Runs a VAE's residual blocks through torch.compile. The first picture is slow.",
            ["VAE", "compile", "torch.compile", "decode"],
            inputs=[
                io.Vae.Input("vae", tooltip="Any VAE, quantized or not. It is left unchanged."),
                option(
                    io.String,
                    "keys",
                    "",
                    "Compile these modules instead: names or globs, separated by commas or lines. Example: decoder",
                    multiline=True,
                ),
                *(shared[name] for name in ("backend", "mode", "fullgraph", "dynamic", "options")),
            ],
            outputs=[io.Vae.Output()],
        )

    @classmethod
    def execute(cls, vae: HostVae, **options: object) -> io.NodeOutput:
        require("compile", "quantize")
        from .host.features.clip_vae import compile_vae

        return io.NodeOutput(compile_vae(vae, CompileOptions.parse(**options)))


class QuenchLoadVAE(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schema(
            "QuenchLoadVAE",
            "Quench Load VAE",
            "Loads the VAE of a diffusers pipeline, such as Wan's, float or SDNQ.",
            ["SDNQ", "VAE", "diffusers", "Wan"],
            inputs=[
                io.Combo.Input(
                    "vae_name",
                    options=VAES.names(),
                    tooltip="A file or folder in vae, or a pipeline in diffusion_models.",
                ),
                *loader_inputs()[:3],
            ],
            outputs=[io.Vae.Output()],
        )

    @classmethod
    def validate_inputs(cls, vae_name: str | None = None, weights_dtype: str | None = None) -> bool | str:
        return first_fault(VAES.check(vae_name), check_type(weights_dtype))

    @classmethod
    def fingerprint_inputs(cls, vae_name: str | None = None, **_: object) -> str:
        return VAES.fingerprint(vae_name)

    @classmethod
    def execute(cls, vae_name: str, **options: Any) -> io.NodeOutput:
        require("files")
        from .host.files.fill import LoadOptions
        from .host.files.vae import load_vae

        return io.NodeOutput(load_vae(VAES.find(vae_name), LoadOptions.parse(**options)))
