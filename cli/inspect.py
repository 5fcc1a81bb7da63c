"""`quench inspect`: the types, bits per weight and size of a checkpoint, from its headers alone."""

from __future__ import annotations

import argparse
import collections
import math
from collections.abc import Callable, Collection, Sequence

from ..quant.checkpoint import Checkpoint, Entry
from ..quant.checkpoint.gguf.file import is_gguf
from ..quant.storage.tensorfile import dtype_name
from .checkpoints import add_source, open_source, size_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source(parser, "PATH")
    parser.add_argument("--layers", action="store_true", help="list every tensor")


def run(args: argparse.Namespace) -> int:
    source = open_source(args)
    facts = {"path": source.path, "format": _format(source), "model": source.config.get("_class_name")}
    if source.component:
        facts["component"] = f"{source.component} (of {', '.join(source.components)})"
    for name, value in facts.items():
        if value:
            print(f"{name + ':':11}{value}")
    print(f"\n{type_table(source.entries.values())}")
    if args.layers:
        rows = [(key, _type(e), "x".join(map(str, e.shape)), _details(e)) for key, e in source.entries.items()]
        print(f"\n{_table([('tensor', 'type', 'shape', ''), *rows], str.ljust)}")
    return 0


def type_table(entries: Collection[Entry]) -> str:
    """Bits per weight count everything on disk: scales, zero points and low-rank factors too."""
    by_type = collections.defaultdict(list)
    for entry in entries:
        by_type[_type(entry)].append(entry)
    groups = sorted(by_type.items(), key=lambda item: -sum(entry.stored_bytes for entry in item[1]))
    rows = [("type", "tensors", "weights", "bits per weight", "size")]
    for name, group in [*groups, ("total", entries)]:
        weights, size = sum(math.prod(entry.shape) for entry in group), sum(entry.stored_bytes for entry in group)
        rows.append((name, str(len(group)), f"{weights:,}", f"{8 * size / max(weights, 1):.2f}", size_text(size)))
    return _table(rows, str.rjust)


def _format(source: Checkpoint) -> str:
    if source.format == "sdnq":
        return f"SDNQ {source.settings.get('sdnq_version') or '(no version)'}"
    if is_gguf(source.path):
        return f"GGUF ({source.metadata.get('general.architecture') or 'no architecture'})"
    names = {"quench": f"Quench format {source.version}", "comfy": "ComfyUI", "comfy_fp8": "ComfyUI scaled fp8"}
    return names.get(source.format, "float")


def _type(entry: Entry) -> str:
    return entry.stored_type or dtype_name(entry.dtype)


def _details(entry: Entry) -> str:
    details = []
    for spec in entry.specs:
        groups = "per row" if spec.group == spec.matrix_shape[1] else f"groups of {spec.group}"
        details.append(f"blocks of {spec.block}x{spec.group}" if spec.block > 1 else groups)
        details += ["codebook"] * spec.dtype.startswith("codebook") + [f"rank {spec.rank}"] * bool(spec.rank)
        details += [f"Hadamard {abs(spec.hadamard)}"] * bool(spec.hadamard) + ["smoothed"] * spec.smooth
    details += ["float activations"] * (not entry.matmul) + [entry.doubt or ""]
    return ", ".join(filter(None, dict.fromkeys(details)))


def _table(rows: Sequence[Sequence[str]], align: Callable[[str, int], str]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ([row[0].ljust(widths[0]), *map(align, row[1:], widths[1:])] for row in rows)
    return "\n".join("  ".join(line).rstrip() for line in lines)
