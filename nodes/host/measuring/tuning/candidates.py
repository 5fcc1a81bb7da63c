"""Make the MODEL of a setting. Only one set of weights is held beside the input's."""

from __future__ import annotations

import dataclasses
import gc
import time
from collections.abc import Callable

import comfy.model_management as management

from .....compile.options import CompileOptions
from .....errors import QuenchError
from .....goals import KEPT, OFF, Model
from .....quant.calibration import Calibration
from .....quant.fitting.cache import forget_all
from .....tuning.settings import BLOCKS, BOTH, GRAPHS, INPUT, W4A4, Setting
from ...features.attention import set_attention
from ...features.compile import compile_model
from ...features.offload.choice import OffloadLimits
from ...features.offload.feature import offload_within
from ...features.optimize import describe, layer_options, machine_of, settled_by_others, with_matmul, with_weights
from ...features.quantize import adopt_codes, owner_of_fits
from ...patcher.record import record_of
from ...protocols import Patcher

_FACTS = "quench_facts"  # on the input MODEL, as the node runs again for each prompt
_COMPILING: dict[str, dict[str, object]] = {
    BLOCKS: {},
    BOTH: {"cuda_graphs": True},
    GRAPHS: {"backend": "none", "cuda_graphs": True},
}


class Candidates:
    def __init__(self, source: Patcher, calibration: Callable[[], Calibration]) -> None:
        self.source, self._calibration = source, calibration
        self.machine, self.before = machine_of(source), record_of(source)
        if _FACTS not in vars(source):
            vars(source)[_FACTS] = dataclasses.replace(describe(source), settled=settled_by_others(source))
        self.model: Model = vars(source)[_FACTS]
        self.settled = self.model.settled | ({"matmul"} if "weights" in self.model.settled else set())
        self.quantize_seconds = 0.0  # of the weights that are held
        self._storage: tuple[str, str] | None = None
        self._weights: Patcher | None = None
        self._made: dict[Setting, Patcher] = {}

    def allowed(self, setting: Setting) -> Setting:
        """Without what would change an earlier node's setting."""
        return setting._replace(**{name: getattr(INPUT, name) for name in self.settled})

    def make(self, setting: Setting) -> Patcher:
        if setting not in self._made:
            out = self.source if setting.storage == INPUT.storage else self._stored(*setting.storage)
            if setting.compile != OFF:
                out = compile_model(out, CompileOptions.parse(**_COMPILING[setting.compile]), optional=True)
            if setting.attention != KEPT:
                out = set_attention(out, setting.attention)
            if setting.offload != OFF:
                out = offload_within(out, OffloadLimits(room=self.machine.room or 0))
            self._made[setting] = out
        return self._made[setting]

    def drop(self) -> None:
        """The weights that are held, or were being made, from the card and from RAM."""
        if self._storage is None:
            return
        self._made = {setting: made for setting, made in self._made.items() if setting.storage == INPUT.storage}
        management.unload_all_models()
        self._storage = self._weights = None
        forget_all(owner_of_fits(self.source))
        gc.collect()  # a tree and its patcher refer to each other

    def _stored(self, weights: str, matmul: str) -> Patcher:
        if self._weights is None or self._storage != (weights, matmul):
            self.drop()
            self._storage, start = (weights, matmul), time.perf_counter()
            self._weights = self._quantized(weights, matmul)
            self.quantize_seconds = time.perf_counter() - start
        return self._weights

    def _quantized(self, weights: str, matmul: str) -> Patcher:
        source, kept = self.source, layer_options(self.before)
        if weights == W4A4:
            return with_weights(
                source, self.model, algorithm=W4A4, matmul=matmul, calibration=self._calibration(), **kept
            )
        if weights != KEPT:
            return with_weights(source, self.model, weights_dtype=weights, matmul=matmul, **kept)
        if not self.model.packed:
            raise QuenchError(f"pin: matmul={matmul} needs quantized weights, and these are float. Add weights=int8.")
        source = source if self.before else adopt_codes(source)
        return with_matmul(source, record_of(source), matmul)
