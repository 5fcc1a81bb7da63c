from __future__ import annotations

from comfy_api.latest import io

from ..compile.options import BACKENDS, DYNAMIC, MODES, SCOPES, CompileOptions
from .host.call.faults import RefusesALostCard
from .host.contract import require
from .host.protocols import Patcher
from .schema import choice, option, schema


class QuenchCompile(RefusesALostCard, io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schema(
            "QuenchCompile",
            "Quench Compile",
            "Speeds a MODEL up with torch.compile. The first step is slow; new seeds and LoRAs then compile nothing.",
            ["compile", "torch.compile", "inductor", "speed"],
            inputs=[
                io.Model.Input("model", tooltip="Any MODEL, quantized or not. It is left unchanged."),
                choice(
                    "scope",
                    SCOPES,
                    "blocks compiles each kind of block once, and keeps dynamic VRAM on. model compiles the whole "
                    "network, which takes much longer.",
                    advanced=False,
                ),
                option(
                    io.String,
                    "keys",
                    "",
                    "Compile only these modules, whatever the scope: names or globs, separated by commas or lines. "
                    "Example: single_blocks.*",
                    multiline=True,
                ),
                choice(
                    "backend",
                    BACKENDS,
                    "inductor generates fused kernels. The eager ones only trace, for testing. none leaves "
                    "torch.compile out, for cuda_graphs, fuse_qkv or nvtx alone.",
                ),
                choice("mode", MODES, "torch.compile's mode. max-autotune compiles for much longer."),
                option(io.Boolean, "fullgraph", False, "Fail, instead of splitting the graph, where tracing stops."),
                choice(
                    "dynamic",
                    DYNAMIC,
                    "auto lets batch and token counts vary without a new graph. false compiles again for each size.",
                ),
                option(
                    io.String,
                    "options",
                    "",
                    'Inductor options as JSON, merged over those of the mode. Example: {"epilogue_fusion": true}',
                    multiline=True,
                ),
                option(
                    io.Boolean,
                    "save_packages",
                    False,
                    "Build each kind of block once and keep it in ComfyUI's user folder, so that a restart compiles "
                    "nothing. The first build takes longer.",
                    advanced=False,
                ),
                option(
                    io.Boolean,
                    "cuda_graphs",
                    False,
                    "Replay blocks as CUDA graphs, compiled or not. It helps where the card waits for Python.",
                ),
                option(io.Boolean, "fuse_qkv", False, "Run a block's quantized q, k and v projections as one matmul."),
                option(io.Boolean, "nvtx", False, "Mark each block and layer for Nsight and torch.profiler."),
                option(
                    io.Boolean,
                    "strict_packages",
                    False,
                    "Fail where a saved package is refused or a block cannot use one, instead of compiling.",
                ),
            ],
        )

    @classmethod
    def execute(cls, model: Patcher, **options: object) -> io.NodeOutput:
        require("compile")
        from .host.features.compile import compile_model

        return io.NodeOutput(compile_model(model, CompileOptions.parse(**options)))
