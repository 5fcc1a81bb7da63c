"""When a weight that is quantized already is quantized again."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from ..kernels.encodings import encoding
from ..kernels.spec import Spec
from .budget import held_bytes
from .options import QuantOptions
from .recipe import Recipe, Weights
from .selection import check_matmul, select


def keeps_codes(stored: Sequence[Spec], wanted: Spec, budget: bool = False) -> bool:
    """A second quantization only adds error, so it must buy fewer bits, or under a `budget` fewer bytes."""
    if not stored:
        return False
    if budget:
        return held_bytes(stored) <= held_bytes([wanted])
    return all(encoding(spec.dtype).bits <= encoding(wanted.dtype).bits for spec in stored)


def recipe_keeping_codes(weights: Weights, options: QuantOptions, stored: Mapping[str, Sequence[Spec]]) -> Recipe:
    """`stored` has the specs of the layers that are quantized. Those that keep their codes are not in its `specs`."""

    def kept_among(specs: Mapping[str, Spec]) -> set[str]:
        budget = bool(options.budget_gb)
        return {name for name, spec in specs.items() if keeps_codes(stored.get(name, ()), spec, budget)}

    def target(name: str, spec: Spec) -> Spec | str:
        return "it keeps its codes" if name in kept else weights.stored(name, spec)

    # Known from the start, they are never decoded. A budget, or a safeguard, chooses a type only later.
    asked = select(weights.layers, options, weights.device).specs if stored else {}
    kept = set() if options.budget_gb else kept_among(asked)
    recipe = Recipe(dataclasses.replace(weights, stored=target), options)
    kept |= kept_among(recipe.specs)
    for name in kept:
        for facts in (recipe.specs, recipe.skipped, recipe.remarks, recipe.exact):
            facts.pop(name, None)
    left = (spec for name, specs in stored.items() if name not in recipe.specs for spec in specs)
    check_matmul(options.matmul, [*recipe.specs.values(), *left])
    tuned = options.calibration is not None or options.svd_rank or options.group_size
    other = sum(any(tuned or spec.dtype != asked[name].dtype for spec in stored[name]) for name in kept & asked.keys())
    if other and not options.budget_gb:
        recipe.notes.append(
            f"{other} layers keep their codes: the type asked for has no fewer bits, and the errors of two "
            "roundings would add up. To change them, start from the float model."
        )
    if again := len(recipe.specs.keys() & stored.keys()):
        recipe.notes.append(
            f"{again} layers were quantized already, so the two errors add up. For the best result, quantize the "
            "float model once."
        )
    return recipe
