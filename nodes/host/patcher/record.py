"""What is known about a quantized MODEL. All clones of it share one record."""

from __future__ import annotations

import weakref
from collections.abc import MutableMapping
from dataclasses import dataclass, field

from ....kernels.trace import CountingTrace
from ....quant.options import QuantOptions
from ....quant.recipe import Recipe
from ....quant.statistics import LayerStats
from ..protocols import Patch, Patcher

KEY = "quench"  # of our wrapper, callback and attachment


class Shared:
    """All clones of a MODEL share it. It keeps no layer that a fork would have to follow."""


@dataclass(eq=False)
class Record(Shared):
    options: QuantOptions
    source_bytes: int
    root: str = "diffusion_model"  # layer names count from this module
    skipped: dict[str, str] = field(default_factory=dict)  # layer name -> reason
    exact: dict[str, str] = field(default_factory=dict)  # layer name -> why it keeps float activations
    remarks: dict[str, str] = field(default_factory=dict)  # layer name -> how and why it is stored unlike the rest
    notes: list[str] = field(default_factory=list)
    protected: set[str] = field(default_factory=set)  # keys of calibrated or adopted codes, which a merge spoils
    baked: dict[str, int] = field(default_factory=dict)  # weight key -> patches that went in before quantizing
    baked_later: dict[str, list[Patch]] = field(default_factory=dict)  # those of them that the float MODEL lacks
    loras: dict[str, str] = field(default_factory=dict)  # weight key -> how later patches were last applied
    trace: CountingTrace = field(default_factory=CountingTrace)
    source: weakref.ref[Patcher] | None = None  # the float MODEL; weak, so that its memory can be freed
    adopted: bool = False  # it has codes from one of ComfyUI's formats, or from GGUF
    explicit: bool = False  # made by Quench Quantize, and not by a loader or Quench Optimize
    # By layer name, for merging a LoRA before a save; weak, as they can take gigabytes.
    stats: MutableMapping[str, LayerStats] = field(default_factory=weakref.WeakValueDictionary)

    def take(self, recipe: Recipe) -> None:
        self.skipped |= recipe.skipped
        self.exact |= recipe.exact
        self.remarks |= recipe.remarks
        self.notes += recipe.notes
        self.stats.update({name: stats for name in recipe.specs if (stats := recipe.stats(name))})


def record_of(patcher: Patcher) -> Record | None:
    """None if the MODEL is not quantized."""
    return patcher.get_attachment(KEY)


def known_record(patcher: Patcher) -> Record:
    """Of a MODEL that is known to be quantized."""
    return patcher.get_attachment(KEY)
