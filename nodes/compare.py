from __future__ import annotations

from typing import Any

from comfy_api.latest import io, ui

from .host.contract import lookup, require
from .host.protocols import Patcher
from .schema import option, schema


class QuenchCompare(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        samplers = lookup("comfy.samplers.KSampler.SAMPLERS", ["euler"])
        schedulers = lookup("comfy.samplers.KSampler.SCHEDULERS", ["simple"])
        return schema(
            "QuenchCompare",
            "Quench Compare",
            "Samples two MODELs with one seed, and shows both results, their difference, speed, memory and the error "
            "of each layer.",
            ["SDNQ", "compare", "PSNR", "quality", "A/B"],
            inputs=[
                io.Model.Input("model_a", tooltip="The reference, usually the loader's own MODEL."),
                io.Model.Input("model_b", tooltip="The MODEL to judge."),
                io.Conditioning.Input("positive", tooltip="The prompt."),
                io.Conditioning.Input("negative", tooltip="The negative prompt."),
                io.Latent.Input("latent_image", tooltip="An empty latent of the size to sample."),
                option(
                    io.Int, "seed", 0, "For both MODELs.", False, min=0, max=2**64 - 1, control_after_generate=False
                ),
                option(io.Int, "steps", 20, "The first is not timed, as it loads.", False, min=1, max=10000),
                option(io.Float, "cfg", 1.0, "As in KSampler.", False, min=0.0, max=100.0, step=0.1),
                option(io.Combo, "sampler_name", "euler", "As in KSampler.", options=samplers),
                option(io.Combo, "scheduler", "simple", "As in KSampler.", options=schedulers),
                io.Vae.Input("vae", optional=True, tooltip="Without it, the pictures and the PSNR are of latents."),
            ],
            outputs=[
                io.Image.Output("picture", display_name="picture", tooltip="The comparison, to save."),
                io.String.Output("text", display_name="text", tooltip="Its figures."),
            ],
            is_output_node=True,
        )

    @classmethod
    def execute(cls, model_a: Patcher, model_b: Patcher, *args: Any, **options: Any) -> io.NodeOutput:
        require("sampling")
        from .host.measuring.compare.measure import compare
        from .host.measuring.compare.picture import as_picture, as_text

        found = compare(model_a, model_b, *args, **options)
        picture, text = as_picture(found), as_text(found)
        return io.NodeOutput(picture, text, ui=ui.PreviewImage(picture).as_dict() | {"text": (text,)})
