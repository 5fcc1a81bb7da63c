"""Gather the facts that Quench Optimize decides on, and carry its choices out."""

from __future__ import annotations

import dataclasses
import math
import re
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import comfy.model_management as management
import torch
from comfy.patcher_extension import WrappersMP
from comfy_api.torch_helpers.torch_compile import COMPILE_KEY, TORCH_COMPILE_KWARGS
from torch import nn

from ....compile.blocks import find_blocks
from ....compile.options import CompileOptions
from ....compile.toolchain import missing_toolchain
from ....errors import QuenchError
from ....families import block_record
from ....goals import GOALS, KEPT, OFF, TYPES, Choice, Decision, Machine, Model, decide
from ....kernels.dispatch import backend_for, format_for
from ....kernels.formats import FORMATS
from ....kernels.layer import Layer
from ....kernels.spec import Spec
from ....kernels.trace import CountingTrace
from ....quant.budget import held_bytes
from ....quant.keeping import keeps_codes
from ....quant.options import QuantOptions, one_of
from ....quant.selection import LayerInfo, select
from ..call.plan import change_plan, plan_of, set_feature
from ..patcher.layers import HostStorage, host_layer_kind
from ..patcher.quantized import weight_bytes
from ..patcher.record import KEY, Record, known_record, record_of
from ..patcher.stock_formats import stored_specs
from ..protocols import Patcher
from .attention import OVERRIDE, set_attention
from .compile import compile_model
from .offload.choice import OffloadLimits
from .offload.feature import offload_within
from .offload.overlap import link_of, operations
from .quantize import adopt_codes, is_readable, quantize_model

_ATTACHMENT = "quench_optimize"
# With a prompt connected, the node runs again for each one. The input MODEL keeps its result under this name.
LAST_RESULT = "quench_optimized"
_SIDE = 1024  # pixels of the image that the weights leave room for


@dataclass(frozen=True, eq=False)
class Applied:
    goal: str
    machine: Machine
    model: Model
    decision: Decision
    before: Record | None
    after: dict[str, object]  # what carried each setting; where that has changed, a later node replaced it
    measured: Mapping[str, Any] | None = None  # what the report says of trials or a pin


def _applied(patcher: Patcher) -> Applied | None:
    return patcher.get_attachment(_ATTACHMENT)


def optimize_model(source: Patcher, goal: str) -> Patcher:
    vars(source).pop(LAST_RESULT, None)
    try:
        return _optimize(source, one_of("goal", goal, GOALS))
    except QuenchError as error:
        raise QuenchError(naming_this_node(error)) from error


def naming_this_node(error: QuenchError) -> str:
    """A remedy must name the node that the user has."""
    return re.sub("Quench (Quantize|Offload)", "Quench Optimize", str(error))


def _optimize(source: Patcher, goal: str) -> Patcher:
    machine, (model, before, superseded) = machine_of(source), _start(source)
    decision = decide(goal, machine, model)
    kept = layer_options(before)
    if decision.weights.value != KEPT:
        out = with_weights(source, model, weights_dtype=decision.weights.value, matmul=decision.matmul.value, **kept)
    else:
        starts_over = before is None or ("weights" in superseded and before.source and before.source())
        if model.adopted and starts_over:
            try:
                source = adopt_codes(source, **kept)
                before = record_of(source)
            except QuenchError as error:  # the model still runs, on the host's kernels
                decision = decision._replace(matmul=Choice(KEPT, naming_this_node(error)))
        out = with_matmul(source, before, decision.matmul.value)
    _remove(out, superseded)
    if decision.compile.value not in (KEPT, OFF):
        out = compile_model(out, CompileOptions.parse(scope=decision.compile.value), optional=True)
    if decision.attention.value != KEPT:
        out = set_attention(out, decision.attention.value)
    if decision.offload.value not in (KEPT, OFF):
        out = offload_within(out, OffloadLimits(room=machine.room or 0))
    return noting(out, goal, machine, model, decision, before)


def layer_options(record: Record | None) -> dict[str, Any]:
    """What a loader was told, and holds for new weights too."""
    return {"skip": record.options.skip, "lora": record.options.lora} if record else {}


def with_weights(source: Patcher, model: Model, **options: Any) -> Patcher:
    """Layers that a quantized file has in float stay so."""
    may_quantize = (lambda layer: bool(stored_specs(layer))) if model.adopted else None
    out = quantize_model(source, QuantOptions.parse(**options), may_quantize)
    known_record(out).explicit = False
    return out


def with_matmul(source: Patcher, record: Record | None, matmul: str) -> Patcher:
    out = source.clone()
    if record is not None:
        if matmul != KEPT:
            options = dataclasses.replace(record.options, matmul=matmul)
            record = dataclasses.replace(record, options=options, trace=CountingTrace())
        out.set_attachments(KEY, record)
        change_plan(out)
    return out


def noting(
    out: Any,
    goal: str,
    machine: Machine,
    model: Model,
    decision: Decision,
    before: Record | None,
    measured: Mapping[str, Any] | None = None,
) -> Patcher:
    """`out`, which now knows what was chosen for it."""
    out.set_attachments(_ATTACHMENT, Applied(goal, machine, model, decision, before, carriers_of(out), measured))
    return out


def settled_by_others(source: Patcher) -> frozenset[str]:
    """The settings that any node has made, an earlier Quench Optimize too."""
    record, earlier = record_of(source), _applied(source)
    found = {name for name, carrier in carriers_of(source).items() if carrier and name not in ("weights", "matmul")}
    chosen = earlier and "weights" in _holding(source, earlier) and earlier.decision.weights.value != KEPT
    return frozenset(found | ({"weights"} if record and (record.explicit or chosen) else set()))


def report_choices(patcher: Patcher) -> dict[str, Any]:
    """Empty for a MODEL that has not been through Quench Optimize."""
    if (applied := _applied(patcher)) is None:
        return {}
    holding, choices = _holding(patcher, applied), applied.decision._asdict()
    lines = [f"Goal {applied.goal}, on {applied.machine.name}"]
    measured = dict(applied.measured or {})
    for name, (value, reason) in choices.items():
        if name not in holding or reason:
            lines.append(f"  {name}: " + (f"{value} ({reason})" if name in holding else "a later node set it"))
    lines += [measured.pop("text")] if measured else []
    return {
        "goal": applied.goal,
        "room_bytes": applied.machine.room,
        "choices": {name: choice._asdict() | {"replaced": name not in holding} for name, choice in choices.items()},
        "trials": [],
        **measured,
        "summary": "\n".join(lines),
    }


def drop_chosen_offload(patcher: Patcher) -> None:
    """For Quench Parallel, whose workers hold the blocks. An offload that the user asked for stays."""
    applied = _applied(patcher)
    if applied and applied.decision.offload.value not in (KEPT, OFF):
        _remove(patcher, {"offload"}.intersection(_holding(patcher, applied)))


def machine_of(patcher: Patcher) -> Machine:
    device = patcher.load_device
    backend = backend_for(device)
    no_int8, no_fp8 = (backend.refusal(kind) or backend.why_not_auto(kind) for kind in ("int8", "fp8"))
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    facts = room_for(patcher), no_int8, no_fp8, missing_toolchain(device), link_of(device)
    typical = Spec.of(FORMATS[format_for(device, "W4A4_SVD")], (3072, 3072))
    no_four_bits = backend.why_no_kernel(Layer.stored_as(typical, typical.four_bits, torch.bfloat16, False))
    return Machine(name, device.type, *facts, no_four_bits)


def room_for(patcher: Patcher) -> int | None:
    """Not what is free now: that depends on what ran before, and the type of the weights changes the picture."""
    if patcher.load_device == patcher.offload_device and patcher.load_device.type == "cpu":
        return None
    if patcher.load_device.type == "mps":
        return None
    latent = patcher.get_model_object("latent_format")
    sides = (1, *[_SIDE // latent.spacial_downscale_ratio] * 2)[-latent.latent_dimensions :]
    working = patcher.memory_required((1, latent.latent_channels, *sides)) + management.extra_reserved_memory()
    total = management.get_total_memory(patcher.load_device)
    return max(0, int(total - max(working, management.minimum_inference_memory())))


def _start(source: Patcher) -> tuple[Model, Record | None, set[str]]:
    """The facts and the Record without what an earlier Quench Optimize set, and the names of those settings."""
    earlier, record, carriers = _applied(source), record_of(source), carriers_of(source)
    holding = _holding(source, earlier) if earlier else []
    superseded = {name for name in holding if earlier and getattr(earlier.decision, name).value != KEPT}
    settled = {name for name in ("compile", "attention", "offload") if carriers[name] is not None} - superseded
    if earlier and record and "weights" in superseded and record.source and record.source():
        # Quantizing starts over from what that node was given, and never keeps its type.
        model = earlier.model if earlier.model.adopted else dataclasses.replace(earlier.model, bits=16, packed=False)
    elif record and "weights" in superseded:  # only its codes are left
        options = dataclasses.replace(record.options, matmul="auto")
        model, record = describe(source), dataclasses.replace(record, options=options, trace=CountingTrace())
    else:
        model, record = describe(source), earlier.before if earlier and "matmul" in superseded else record
        if record is not None and record.explicit:
            settled.add("weights")
    return dataclasses.replace(model, settled=frozenset(settled)), record, superseded


def _remove(patcher: Patcher, settings: set[str]) -> None:
    if "compile" in settings and plan_of(patcher).compiler:
        patcher.model_options.pop(TORCH_COMPILE_KWARGS, None)
        change_plan(patcher, compiler=None, eager=None, notes=())
    for name in settings & plan_of(patcher).features.keys():
        set_feature(patcher, name, None)
        if name == "offload":
            patcher.patches_uuid = uuid.uuid4()  # so that the host loads the blocks that were left out


def describe(patcher: Patcher) -> Model:
    network, size = patcher.get_model_object("diffusion_model"), weight_bytes(patcher)
    modules = {name: module for name, module in network.named_modules() if host_layer_kind(module)}
    weights = {name: weight for name, module in modules.items() if (weight := _plain_weight(module)) is not None}
    layers = {name: LayerInfo(str(host_layer_kind(modules[name])), tuple(w.shape)) for name, w in weights.items()}
    blocks, latent = find_blocks(network).values(), patcher.get_model_object("latent_format")
    facts: dict[str, Any] = {
        "blocks": bool(blocks),
        "known_blocks": all(map(block_record, blocks)),
        "foreign": len(weights) < len(modules),
        "operations": operations(network, layers, _SIDE // latent.spacial_downscale_ratio),
        "largest_block": max(map(management.module_size, blocks), default=0) / max(size, 1),
    }
    specs = {dtype: select(layers, QuantOptions(dtype)).specs for dtype in TYPES}
    stored = {name: found for name in weights if (found := stored_specs(modules[name]))}
    if not (chosen := list(stored or specs["int8"])):
        return Model(size, {}, **facts)
    record = record_of(patcher)
    adopted = bool(record and record.adopted) or not all(isinstance(modules[name], HostStorage) for name in stored)
    held = {name: held_bytes(stored.get(name, ())) or weight.nbytes for name, weight in weights.items()}

    def size_in(dtype: str) -> int:
        asked = {name: spec for name, spec in specs[dtype].items() if name in stored or not adopted}
        return size + sum(
            s.nbytes - held[name] for name, s in asked.items() if not keeps_codes(stored.get(name, ()), s)
        )

    return Model(
        size,
        {dtype: size_in(dtype) for dtype in TYPES},
        bits=8 * sum(held[name] for name in chosen) / sum(math.prod(layers[name].shape) for name in chosen),
        packed=bool(stored),
        adopted=adopted,
        **facts,
    )


def _plain_weight(layer: nn.Module) -> torch.Tensor | None:
    weight = layer._parameters.get("weight")
    return weight if is_readable(weight) and getattr(layer, "scale_weight", None) is None else None


def carriers_of(patcher: Patcher) -> dict[str, object]:
    plan, record = plan_of(patcher), record_of(patcher)
    stock = next(iter(patcher.get_wrappers(WrappersMP.APPLY_MODEL, COMPILE_KEY)), None)
    theirs = patcher.model_options.get("transformer_options", {}).get(OVERRIDE)
    return {
        "weights": record,
        "matmul": record,
        "compile": stock or plan.compiler,
        "attention": plan.features.get("attention") or theirs,
        "offload": plan.features.get("offload") or plan.features.get("parallel"),
    }


def _holding(patcher: Patcher, applied: Applied) -> list[str]:
    return [name for name, carrier in carriers_of(patcher).items() if carrier is applied.after[name]]
