"""`quench convert`: quantize a checkpoint a tensor at a time."""

from __future__ import annotations

import argparse
import collections
import dataclasses
import functools
import textwrap

from ..quant.algorithms import ALGORITHMS
from ..quant.checkpoint import open_checkpoint
from ..quant.checkpoint.convert import convert_to_file, convert_to_folder
from ..quant.checkpoint.locate import absolute
from ..quant.options import FILE_FORMATS, QuantOptions, one_of
from .checkpoints import add_source, open_source, size_text, warn, writing
from .inspect import type_table

_OPTIONS = [field.name for field in dataclasses.fields(QuantOptions) if field.name != "lora"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source(parser, "SRC")
    add = parser.add_argument
    add("target", metavar="DST", help="a new .safetensors file, or from a folder a new folder (SDNQ)")
    add("--format", help="of a file: comfyui, quench, or auto (default) for ComfyUI's where that changes nothing")
    add("--weights-dtype", help="int8 (default) to int2, uint8 to uint1, w4a8, w6a8, float8_e4m3fn or float8_e5m2")
    add("--group-size", type=int, help="weights for each scale: 0 automatic (default), -1 per row")
    add("--svd-rank", type=int, help="rank of the low-rank term (default: 0, off)")
    add("--hadamard", action=argparse.BooleanOptionalAction, help="rotate where that lowers the error (default: on)")
    add("--quant-conv", action=argparse.BooleanOptionalAction, help="quantize convolutions (default: on)")
    add("--skip", action="append", metavar="PATTERNS", help="layers to leave in float: names or globs, with commas")
    add("--overrides", action="append", metavar="'PATTERN: TYPE'", help="other types for some layers, with commas")
    add("--matmul", help="auto (default), int8, fp8, int4 or off")
    add("--fit", help="how hard to search for scales: auto (default), fast or best")
    add("--algorithm", help=f"in place of --weights-dtype: {', '.join(ALGORITHMS[1:])}")
    add("--budget-gb", type=float, metavar="GB", help="choose each layer's type so that the network fits in this size")
    add("--calibration", metavar="FILE", help="statistics that Quench Calibrate or `gather` saved")


def run(args: argparse.Namespace) -> int:
    given = {name: value for name in _OPTIONS if (value := getattr(args, name)) is not None}
    given = {name: "\n".join(value) if isinstance(value, list) else value for name, value in given.items()}
    options = QuantOptions.parse(**given) if given else None
    format = one_of("format", args.format or "auto", FILE_FORMATS)
    source, start, target = open_source(args), absolute(args.source), absolute(args.target)
    named_as_file = target.suffix.lower() == ".safetensors"
    to_folder = (start.is_dir() or start.suffix == ".json") and not named_as_file and format == "auto"
    with writing() as progress:
        convert = convert_to_folder if to_folder else functools.partial(convert_to_file, format=format)
        plan = convert(source, target, options, progress)
    warn(plan.notes)
    if not (to_folder or named_as_file):
        warn([f"ComfyUI will list {target.name} only if its name ends in .safetensors."])
    _list("Not quantized", plan.skipped)
    if plan.recipe:
        _list("Stored differently", plan.recipe.remarks)
        _list("Float activations", plan.recipe.exact)
    written = open_checkpoint(target / (source.component or "") if to_folder else target).entries.values()
    before, after = (sum(entry.stored_bytes for entry in entries) for entries in (source.entries.values(), written))
    print(f"\n{type_table(written)}\n")
    if plan.why:
        print(f"ComfyUI's own loader will not read it, as {plan.why}.")
    name = "the SDNQ" if to_folder else "ComfyUI's" if plan.format == "comfyui" else "Quench"
    print(f"Wrote {target} in {name} format: {size_text(before)} to {size_text(after)}.")
    return 0


def _list(title: str, reasons: dict[str, str]) -> None:
    by_reason = collections.defaultdict(list)
    for name, reason in reasons.items():
        by_reason[reason].append(name)
    for reason, names in by_reason.items():
        print(f"{title} ({reason}):")
        print(textwrap.fill(", ".join(names), 120, initial_indent="  ", subsequent_indent="  ", break_long_words=False))
