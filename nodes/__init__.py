"""The nodes. Their IDs and inputs are permanent, as saved workflows hold them: only ever append."""

from __future__ import annotations

from comfy_api.latest import ComfyExtension, io

from .attention import QuenchAttention
from .calibrate import QuenchCalibrate, QuenchLoadCalibration, QuenchSaveCalibration
from .clip import QuenchLoadCLIP, QuenchQuantizeCLIP
from .compare import QuenchCompare
from .compile import QuenchCompile
from .conditioning import QuenchLoadConditioning, QuenchSaveConditioning
from .load import QuenchLoadModel
from .offload import QuenchOffload
from .optimize import QuenchOptimize
from .parallel import QuenchParallel
from .quantize import QuenchQuantize
from .report import QuenchReport
from .save import QuenchSaveModel
from .stepcache import QuenchStepCache
from .vae import QuenchCompileVAE, QuenchLoadVAE, QuenchQuantizeVAE
from .warmup import QuenchWarmup

NODES: list[type[io.ComfyNode]] = [
    QuenchOptimize,
    QuenchQuantize,
    QuenchCompile,
    QuenchStepCache,
    QuenchAttention,
    QuenchOffload,
    QuenchParallel,
    QuenchReport,
    QuenchCompare,
    QuenchWarmup,
    QuenchCalibrate,
    QuenchSaveCalibration,
    QuenchLoadCalibration,
    QuenchLoadModel,
    QuenchSaveModel,
    QuenchLoadCLIP,
    QuenchQuantizeCLIP,
    QuenchLoadVAE,
    QuenchQuantizeVAE,
    QuenchCompileVAE,
    QuenchSaveConditioning,
    QuenchLoadConditioning,
]


class Quench(ComfyExtension):
    async def on_load(self) -> None:
        from .host.server.routes import add_routes

        add_routes()

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return NODES


def extension() -> ComfyExtension:
    return Quench()
