"""What a MODEL holds, and what really ran."""

from __future__ import annotations

import collections
import math
from typing import Any, TypedDict, cast

from comfy_kitchen.tensor import QuantizedTensor
from torch import nn

from ....compile.history import History, Process
from ....kernels.dispatch import EMULATED
from ....kernels.formats import FOUR_BITS
from ....kernels.trace import AFTER
from ..call.blocks import CPU_ATTENTION
from ..call.feature import ORDER
from ..call.plan import Layout, plan_of
from ..patcher.layers import HostStorage, host_layer_kind
from ..patcher.record import Record
from ..protocols import Patcher

FORMAT_VERSION = 1

_IDLE = "no step has called it; before the steps, as for a text refiner, it decodes its weight"


class _QuantizedLayerRow(TypedDict, total=False):
    algorithm: str
    bytes: int
    fused: str
    remark: str
    lora: str


class LayerRow(_QuantizedLayerRow):
    name: str
    weights_dtype: str
    kernel: str | None
    reason: str | None


def build_report(patcher: Patcher) -> dict[str, Any]:
    plan = plan_of(patcher)
    network = patcher.get_model_object("diffusion_model")
    layout = Layout(plan, network, patcher)
    history = plan.compiler.history if plan.compiler else History()
    blocks = history.blocks
    layers = [
        _layer(name, module, layout, plan.record, patcher)
        for name, module in network.named_modules()
        if host_layer_kind(module)
    ]
    features = {key: feature.report() for key, feature in plan.features.items()}
    notes = [note for note in plan.notes if note != CPU_ATTENTION or "attention" not in features]
    return {
        "format_version": FORMAT_VERSION,
        "device": str(patcher.load_device),
        "source_bytes": plan.record.source_bytes if plan.record else patcher.model_size(),
        "bytes": patcher.model_size(),
        "layers": layers,
        "kernels": dict(collections.Counter(layer["kernel"] for layer in layers if layer["kernel"])),
        "fused_kernels": dict(collections.Counter(layer["fused"] for layer in layers if "fused" in layer)),
        **(_four_bits(layout, plan.record) if plan.record else {}),
        "graphs_compiled": Process.graphs_compiled,
        "blocks_compiled": sum(reason is None for reason in blocks.values()),
        "blocks_eager": [{"name": name, "reason": reason} for name, reason in blocks.items() if reason],
        "recompiles": list(history.recompiles),
        "blocks_by_runner": dict(collections.Counter(history.ways.values())),
        "cuda_graphs": history.graph_report(),
        "packages_built": history.packages_built,
        "packages_loaded": history.packages_loaded,
        "steps_skipped": features.get("step_cache", {}).get("steps_skipped", 0),
        **features,
        "notes": [*(plan.record.notes if plan.record else ()), *notes, *history.notes],
    }


def _layer(name: str, module: nn.Module, layout: Layout, record: Record | None, patcher: Patcher) -> LayerRow:
    if record is None or name not in layout.routes:
        weight = getattr(module, "weight", None)
        dtype = module.quant_format if isinstance(weight, QuantizedTensor) else getattr(weight, "dtype", None)
        why = record.skipped.get(name, "it is not quantized") if record else "no Quench node quantized this MODEL"
        return {"name": name, "weights_dtype": str(dtype).removeprefix("torch."), "kernel": "host", "reason": why}
    key = f"diffusion_model.{name}.weight"
    layer = cast(HostStorage, layout.routes[name].layer)
    kernel: str | None
    kernel, reason = record.trace.get(name) or (None, _IDLE if record.trace else "it has not run yet")
    if key in patcher.weight_wrapper_patches:
        kernel, reason = "host", "another node's weight wrapper needs the float weight"
    entry: LayerRow = {
        "name": name,
        "weights_dtype": "+".join(dict.fromkeys(spec.dtype for spec in layer.quench_specs)),
        "algorithm": layer.quench_specs[0].algorithm or "none",
        "bytes": layer.weight.nbytes,
        "kernel": kernel,
        "reason": layout.routes[name].reason or reason,
    }
    if kernel and AFTER in kernel:
        entry["kernel"], entry["fused"] = kernel.split(AFTER)
    if name in record.remarks:
        entry["remark"] = record.remarks[name]
    later = record.loras.get(key, "not loaded yet") if key in patcher.patches else None
    if applied := [how for how in ("merged before rounding" if key in record.baked else None, later) if how]:
        entry["lora"] = ", then ".join(applied)
    return entry


def _four_bits(layout: Layout, record: Record) -> dict[str, object]:
    """Empty unless some weights are made for 4-bit activations. Rows that no call has shown are the calibration's."""
    specs = {name: route.layer.quench_specs for name, route in layout.routes.items()}
    if not any(spec.four_bits for each in specs.values() for spec in each):
        return {}
    trace, work, narrow = record.trace, 0, 0
    for name, each in specs.items():
        rows = trace.rows.get(name, 0) if trace.rows else stats.count if (stats := record.stats.get(name)) else 1
        work += (count := rows * sum(math.prod(spec.shape) for spec in each))
        planned = each[0].four_bits and layout.routes[name].kernel.activations in ("auto", "int4")
        narrow += count * bool(trace.get(name, ("",))[0].startswith(tuple(FOUR_BITS.values())) if trace else planned)
    share, emulated = narrow / max(work, 1), any(EMULATED in (reason or "") for _, reason in trace.values())
    summary = f"4-bit activations: {share:.0%} of the quantized layers' multiply-adds"
    summary += ", emulated" if emulated else "" if trace else ", if the device has the kernels; nothing has run yet"
    return {"four_bits": {"share": share, "emulated": emulated, "summary": summary}}


def _type_of(layer: LayerRow) -> str:
    return layer["weights_dtype"] if layer.get("algorithm", "none") == "none" else layer["algorithm"]


def readable(report: dict[str, Any]) -> str:
    size, before = report["bytes"], report["source_bytes"]
    lines = [
        f"Size: {size / 1e6:,.1f} MB, {size / before:.0%} of {before / 1e6:,.1f} MB",
        f"Layers on {report['device']}:",
    ]
    kinds = collections.Counter((_type_of(x), x["kernel"], x["reason"]) for x in report["layers"])
    for (dtype, kernel, reason), count in kinds.most_common():
        lines.append(f"  {count} x {dtype}" + (f" on {kernel}" if kernel else "") + (f" ({reason})" if reason else ""))
    lines += [f"  of these, {count} after {kernel}" for kernel, count in report["fused_kernels"].items()]
    for remark, count in collections.Counter(x["remark"] for x in report["layers"] if "remark" in x).items():
        lines.append(f"  of these, {count}: {remark}")
    lines += [report["four_bits"]["summary"]] if "four_bits" in report else []
    for how, count in collections.Counter(x["lora"] for x in report["layers"] if "lora" in x).items():
        lines.append(f"LoRA: {count} layers, {how}")
    lines.append(f"Blocks compiled: {report['blocks_compiled']} ({report['graphs_compiled']} graphs in this process)")
    if packaged := report["blocks_by_runner"].get("package"):
        lines.append(
            f"From packages: {packaged} ({report['packages_loaded']} loaded, {report['packages_built']} built)"
        )
    for reason, count in collections.Counter(block["reason"] for block in report["blocks_eager"]).items():
        lines.append(f"Blocks not compiled: {count} ({reason})")
    lines += report["cuda_graphs"]["summary"].splitlines()
    lines += [report[key]["summary"] for key in ORDER if key in report]
    lines += [f"Recompiled at {entry['block']}: {entry['guard']}" for entry in report["recompiles"][-3:]]
    return "\n".join(lines + [f"Note: {note}" for note in report["notes"]])
