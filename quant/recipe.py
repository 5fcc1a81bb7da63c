"""What becomes of each layer. The nodes, the loaders, the Python API and the command line all decide here."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch

from ..errors import QuenchError
from ..kernels.encodings import encoding
from ..kernels.spec import Spec
from .algorithms import for_int8_activations
from .algorithms.smoothing import balanced
from .budget import GB, TYPES, Way, budget_bytes, held_bytes, spend
from .fit import fit
from .fitting.cache import remembered
from .fitting.segment import SEARCH_BYTES, searches
from .formats import GRID_TYPES, HADAMARD_BLOCK, has_integer_values
from .mixed_precision import Risk, sensitive_layers
from .options import QuantOptions
from .packed import PackedWeight
from .safeguards import OUTLIER, Remedy, balance, conv_hazard, remedy_for
from .selection import LayerInfo, activations_for, select, spec_for
from .sensitivity import Probe, column_sizes, influences
from .statistics import LayerStats

_WIDE = 6  # bits from which one scale serves a row
_WIDENED_SHARE = 0.05  # of all weights, at most, get 8 bits unasked
_SAMPLED = 1 << 16  # values of a tensor by which a measurement knows it again
T = TypeVar("T")


@dataclass(frozen=True)
class Weights:
    """A model's layers, wherever they are kept. Only convolutions are read, unless there is a budget or calibration."""

    layers: Mapping[str, LayerInfo]
    read: Callable[[str], torch.Tensor]
    sizes: Callable[[], tuple[int, Mapping[str, int]]]  # the bytes of the whole model now, and of each layer's weight
    stored: Callable[[str, Spec], Spec | str] = lambda name, spec: spec  # what the target makes of a spec, or why not
    owner: object = None  # measurements are remembered for as long as it lives
    held: Callable[[str], Sequence[torch.Tensor]] | None = None  # with an owner: what `read` decodes
    device: torch.device | None = None  # where the model will run; None for a file, which may go anywhere


class Recipe:
    """Everything is by layer name."""

    def __init__(self, weights: Weights, options: QuantOptions) -> None:
        self.options, self._weights = options, weights
        selection = select(weights.layers, options, weights.device)
        self.specs: dict[str, Spec] = {}
        self.skipped, self.notes, self.remarks = selection.skipped, selection.notes, selection.remarks
        self.exact: dict[str, str] = {}  # why a layer keeps float activations
        self._smooth: dict[str, torch.Tensor] = {}
        self._outliers: dict[str, torch.Tensor] = {}  # the column sizes of convolutions that have some
        self._spare = math.inf  # bytes
        for name, spec in selection.specs.items():
            if isinstance(stored := weights.stored(name, spec), str):
                self.skipped[name] = stored
            else:
                self.specs[name] = stored
        self._stats = _matching(self.specs, options.calibration)
        self._examine_convolutions()
        free = [name for name in self.specs if name not in selection.overridden]
        if options.budget_gb:
            self._spend_budget(free)
        elif options.algorithm == "none":
            self._widen(free)
        self._spare_sensitive()
        for name, spec in self.specs.items():
            if name in self._outliers and spec.smooth:
                self._smooth[name] = balance(self._outliers[name], self.stats(name))
                self._remark(name, "smoothed, as its weights have outlier channels")
            elif self._meets_int8(name, spec):
                self._guard(name, spec)
        self._note_growth()

    def stats(self, name: str) -> LayerStats | None:
        return self._stats.get(name)

    def fit(self, name: str, weight: torch.Tensor, label: str) -> PackedWeight:
        """`label` names the weight in errors."""
        spec, smooth = self.specs[name], self._smooth.get(name)
        return fit(weight, [spec], label, effort=self.options.fit, stats=self.stats(name), smooth=smooth)

    @property
    def scratch_bytes(self) -> int:
        """What fitting the largest layer takes: its fp32 copies, a LoRA's product or the statistics, and a search."""
        largest = max((math.prod(spec.shape) for spec in self.specs.values()), default=0)
        search = any(searches(spec.dtype, self.options.fit) for spec in self.specs.values())
        return (32 * largest + 2**29 if self._stats else 16 * largest) + (SEARCH_BYTES if search else 0)

    def uses_gptq(self, name: str) -> bool:
        """Whether quantizing this layer again would undo what the calibration gained."""
        spec = self.specs[name]
        return name in self._stats and (encoding(spec.dtype).integer or spec.plain_factors or not spec.algorithm)

    def searches(self, name: str) -> bool:
        """Whether fitting this layer is more than round-to-nearest, and so worth remembering."""
        return name in self._stats or searches(self.specs[name].dtype, self.options.fit)

    def _remark(self, name: str, text: str) -> None:
        self.remarks[name] = f"{self.remarks[name]}; {text}" if name in self.remarks else text

    def _note_growth(self) -> None:
        """The layers stay as was asked, as state dicts that were made with these settings have their planes."""
        asked = " or ".join(field for field in ("svd_rank", "group_size") if getattr(self.options, field) > 0)
        asked = asked or ("algorithm" if any(spec.plain_factors for spec in self.specs.values()) else "")
        growth = {name: spec.nbytes / (2 * math.prod(spec.shape) or 1) for name, spec in self.specs.items()}
        if asked and (grown := [name for name in growth if growth[name] > 1]):
            worst = max(grown, key=growth.__getitem__)
            self.notes.append(
                f"{asked}: {len(grown)} layers are larger than in 16-bit float, by up to {growth[worst]:.1f} times "
                f"({worst or 'the only one'}). Use a lower rank or larger groups, or skip those layers."
            )

    def _examine_convolutions(self) -> None:
        for name, spec in self.specs.items():
            if spec.kind != "conv" or spec.smooth:  # an algorithm that smooths has its own remedy
                continue
            sizes = column_sizes(self._weights.read(name))
            if hazard := conv_hazard(name, sizes):
                self.exact[name] = hazard
            if sizes.max() > OUTLIER:
                self._outliers[name] = sizes
                self.specs[name] = self._balanced(name, spec)

    def _balanced(self, name: str, spec: Spec) -> Spec:
        """Narrow codes are better off without smoothing: as the extreme of its group, an outlier is held exactly."""
        kind = encoding(spec.dtype)
        if name not in self._outliers or spec.algorithm or not kind.integer or kind.bits < _WIDE:
            return spec
        smoothed = self._weights.stored(name, dataclasses.replace(spec, smooth=True))
        return spec if isinstance(smoothed, str) else smoothed

    def _as_type(self, name: str, dtype: str) -> Spec | None:
        spec = self._weights.stored(name, spec_for(self._weights.layers[name], dtype, self.options))
        return None if isinstance(spec, str) else self._balanced(name, spec)

    def _widen(self, free: Sequence[str]) -> None:
        room = _WIDENED_SHARE * sum(math.prod(spec.shape) for spec in self.specs.values())
        for name in sorted(self._outliers, key=lambda name: -self._outliers[name].max().item()):
            spec, count = self.specs[name], math.prod(self.specs[name].shape)
            wanted = name in free and encoding(spec.dtype).bits < 8 and count <= room
            if wanted and (wide := self._as_type(name, "int8")):
                self.specs[name], room = wide, room - count
                self._remark(name, "kept in 8 bits")

    def _spend_budget(self, free: Sequence[str]) -> None:
        total, now = self._weights.sizes()
        fixed = total - sum(now[name] for name in self.specs)
        fixed += sum(held_bytes([self.specs[name]]) for name in self.specs.keys() - set(free))
        types = (*TYPES, *(GRID_TYPES if self.options.hadamard and not self.options.rotates_all else ()))
        offered = {name: tuple(filter(None, dict.fromkeys(self._as_type(name, t) for t in types))) for name in free}
        least = sum(min([now[name], *(held_bytes([spec]) for spec in specs)]) for name, specs in offered.items())
        budget = budget_bytes(self.options.budget_gb, fixed + least, fixed)
        ways = {
            name: [Way(now[name], 0.0, None), *self._ways(name, offered[name], influence)]
            for name, influence in influences(free, self._stats).items()
        }
        chosen = spend(ways, budget - fixed)
        for name, way in chosen.items():
            if way.spec is None:
                del self.specs[name]
                self.exact.pop(name, None)
                self.skipped[name] = "budget_gb has room to leave it as it is"
            else:
                self.specs[name] = way.spec
        self._spare = budget - fixed - sum(way.nbytes for way in chosen.values())
        if not self.specs:
            self.notes.append(f"budget_gb: the model takes {total / GB:.3g} GB as it is, so no layer was quantized.")
        if narrow := sum(encoding(spec.dtype).bits < 3 for spec in self.specs.values()):
            self.notes.append(f"budget_gb: {narrow} layers got under 3 bits, so the picture will suffer.")

    def _ways(self, name: str, specs: tuple[Spec, ...], influence: float) -> list[Way]:
        sizes = self._outliers.get(name)
        smooth = None if sizes is None else balance(sizes, self.stats(name))
        influence *= 1.0 if sizes is None else sizes.max().item() ** 2  # outlier columns amplify the error
        effort = "fast" if self.options.fit == "fast" else "auto"

        def measure() -> list[float]:
            probe = self._probe(name, self._weights.read(name))
            return [probe.cost(spec, smooth, effort) for spec in specs]

        costs = self._once(name, "types", (specs, effort), measure)
        return [Way(held_bytes([spec]), influence * cost, spec) for spec, cost in zip(specs, costs, strict=True)]

    def _spare_sensitive(self) -> None:
        """Whatever `matmul` is now, as a saved model may be loaded with another."""
        hadamard = self.options.hadamard
        wider = {name: for_int8_activations(self.specs[name], hadamard) for name in self._stats.keys() & self.specs}
        names = [name for name, spec in self.specs.items() if wider.get(name, spec) != spec]
        risks = {name: self._risk(name, influence) for name, influence in influences(names, self._stats).items()}
        for name in sensitive_layers(risks):
            if not isinstance(stored := self._weights.stored(name, wider[name]), str):
                self.specs[name] = stored
                self._remark(name, "kept at 8-bit activations, as the calibration shows that 4 bits harm it most")

    def _risk(self, name: str, influence: float) -> Risk:
        spec, stats = self.specs[name], self._stats[name]

        def measure() -> float:
            probe = self._probe(name, self._weights.read(name))
            return probe.four_bit_error(spec, balanced(probe.weight, stats) if spec.smooth else None)

        return Risk(spec.shape, self._once(name, "risk", spec, measure), influence, stats.count * math.prod(spec.shape))

    def _meets_int8(self, name: str, spec: Spec) -> bool:
        """Whether calibration can judge the int8 activations that this layer may get, on whichever device."""
        matmul = self.options.matmul
        int8 = matmul in ("int8", "int4") or (matmul == "auto" and has_integer_values(spec.dtype))
        if not int8 or name not in self._stats or name in self.exact or spec.algorithm or spec.four_bits:
            return False
        return activations_for(name, (spec,), 1, matmul)[0] != "float"

    def _guard(self, name: str, spec: Spec) -> None:
        smoothed = dataclasses.replace(spec, smooth=True)
        price = held_bytes([smoothed]) - held_bytes([spec])
        allowed = price <= self._spare and not isinstance(self._weights.stored(name, smoothed), str)
        allowed &= not spec.hadamard or self.options.rotates_all  # ComfyUI's rotated formats have no smoothing
        rotated = dataclasses.replace(spec, hadamard=HADAMARD_BLOCK)
        may_rotate = not isinstance(self._weights.stored(name, rotated), str)

        def measure() -> Remedy:
            weight = self._weights.read(name)

            def smoothing() -> torch.Tensor | None:
                return balance(column_sizes(weight), self.stats(name)) if allowed else None

            return remedy_for(self._probe(name, weight), spec, smoothing, may_rotate)

        remedy: Remedy = self._once(name, "remedy", (spec, allowed, may_rotate), measure)
        self.specs[name] = remedy.spec
        if remedy.smooth is not None:
            self._smooth[name] = remedy.smooth
            self._spare -= price
        if remedy.remark:
            self._remark(name, remedy.remark)
        if remedy.exempt:
            self.exact[name] = remedy.exempt

    def _probe(self, name: str, weight: torch.Tensor) -> Probe:
        return Probe(weight, self.specs[name].kind, self.stats(name), f"Layer {name}")

    def _once(self, name: str, what: str, settings: object, measure: Callable[[], T]) -> T:
        owner, held = self._weights.owner, self._weights.held
        if owner is None or held is None:
            return measure()
        samples = [tensor.flatten()[:: tensor.numel() // _SAMPLED | 1] for tensor in held(name)]
        return remembered(owner, f"{name}: {what}", samples, settings, measure, self.stats(name))


def _matching(specs: Mapping[str, Spec], calibration: Mapping[str, LayerStats] | None) -> dict[str, LayerStats]:
    """The statistics that fit their layers. A few may not: a LoRA can add channels, and a file hides a layer's kind."""
    if calibration is None:
        return {}
    found = {}
    for name, spec in specs.items():
        channels = spec.shape[spec.kind != "conv_transpose"]
        if (stats := calibration.get(name)) and (len(stats.peak), stats.rows.shape[1]) == (
            channels,
            spec.matrix_shape[1],
        ):
            found[name] = stats
    if specs and not found:
        raise QuenchError(
            f"calibration: it has no statistics for this model's layers, such as {next(iter(specs))}. It was made for "
            "another model, or under other layer names. Calibrate this model, or leave the calibration out."
        )
    return found
