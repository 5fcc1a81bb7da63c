from __future__ import annotations

from comfy_api.latest import io

from ..parallel.sizes import MOST, Sizes
from .host.contract import require
from .host.protocols import Patcher
from .schema import option, schema

_TOOLTIPS = {
    "cfg_size": "2 runs the positive and the negative prompt on separate workers. It needs a cfg above 1.",
    "ulysses_size": "Splits the tokens, and attention by heads. It must divide the heads, and wants fast links.",
    "ring_size": "Splits the tokens, and passes keys and values round. Any size works.",
    "tp_size": "Splits every linear layer, so each worker holds a part of the weights. It must divide the heads.",
    "fsdp_size": "Each worker holds a part of the weights, gathered block by block. It splits the tokens too.",
    "dp_size": "Splits the batch of images.",
}


class QuenchParallel(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schema(
            "QuenchParallel",
            "Quench Parallel",
            "Runs an H3, LTX-2, Wan, Qwen-Image or Flux MODEL on several GPUs, under any sampler. The sizes multiply "
            "to the number of GPUs. Needs Ray.",
            ["multi gpu", "ulysses", "ring attention", "tensor parallel", "fsdp", "ray", "distributed"],
            inputs=[
                io.Model.Input("model", tooltip="A MODEL, quantized or not. It is left unchanged."),
                *(
                    option(io.Int, name, 1, tooltip, advanced=False, min=1, max=2 if name == "cfg_size" else MOST)
                    for name, tooltip in _TOOLTIPS.items()
                ),
            ],
        )

    @classmethod
    def execute(cls, model: Patcher, **sizes: object) -> io.NodeOutput:
        require("parallel")
        from .host.features.parallel.feature import set_parallel

        return io.NodeOutput(set_parallel(model, Sizes.parse(**sizes)))
