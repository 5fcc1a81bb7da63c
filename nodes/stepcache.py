from __future__ import annotations

from comfy_api.latest import io

from ..stepcache.options import COEFFICIENT_SETS, METHODS, StepCacheOptions
from .host.contract import require
from .host.protocols import Patcher
from .schema import choice, option, schema


class QuenchStepCache(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schema(
            "QuenchStepCache",
            "Quench Step Cache",
            "Skips a MODEL's blocks on steps where their result has barely changed. It pays from about 20 steps.",
            ["teacache", "first block cache", "fbcache", "skip steps", "speed"],
            inputs=[
                io.Model.Input("model", tooltip="Any MODEL with repeated blocks. It is left unchanged."),
                choice(
                    "method",
                    METHODS,
                    "teacache uses the published coefficients for Flux and Wan. first_block works on any model: it "
                    "runs one block and watches its result. auto takes teacache where its coefficients surely fit.",
                    advanced=False,
                ),
                option(
                    io.Float,
                    "threshold",
                    StepCacheOptions.threshold,
                    "How much change is let pass before the blocks run again. Higher is faster and less exact. "
                    "0 is off.",
                    advanced=False,
                    min=0.0,
                    max=10.0,
                    step=0.01,
                ),
                option(
                    io.Boolean,
                    "use_ret_steps",
                    False,
                    "Always run the first five steps. On Wan, teacache then uses the coefficients published for this.",
                ),
                option(
                    io.Int, "max_skips", StepCacheOptions.max_skips, "The most steps skipped in a row.", min=1, max=100
                ),
                option(
                    io.Boolean,
                    "extrapolate",
                    True,
                    "Follow the trend of the last two results. Off reuses the last one, in half the memory.",
                ),
                choice(
                    "coefficients",
                    COEFFICIENT_SETS,
                    "TeaCache's coefficients. auto goes by the model's shape, and for Wan I2V by the video's size.",
                ),
            ],
        )

    @classmethod
    def execute(cls, model: Patcher, **options: object) -> io.NodeOutput:
        require("step cache")
        from .host.features.stepcache.feature import cache_steps

        return io.NodeOutput(cache_steps(model, StepCacheOptions.parse(**options)))
