"""`quench bench`: check the kernels on this device, then time them against float layers and stock ComfyUI."""

from __future__ import annotations

import argparse
import functools
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from ...errors import QuenchError
from ...kernels.dispatch import backend_for
from ...quant.storage.tensorfile import read_json
from ...writing import write_whole
from ..host import find_host
from . import attention, step
from .device import BOUND, ceilings, check, find_device, half_dtype, hardware
from .timing import Benchmark, TimingLimits, race, race_table, summarize, table
from .work import NAMES, Work, block_work, conv_work, linear_work, lineup

FORMAT_VERSION = 2
MAX_ROUNDS = 100_000
_FIELDS = {"format_version", "quick", "hardware", "checks", "ceilings", "benchmarks"}  # of every version
_DEADLINE = 360  # seconds after which nothing more is started, but for the whole step, which has its own


def positive(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= MAX_ROUNDS:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0, up to {MAX_ROUNDS}")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="such as cpu or cuda:1 (default: the GPU if there is one)")
    parser.add_argument("--json", type=Path, default=Path("quench-bench.json"), help="default: %(default)s")
    parser.add_argument("--rounds", type=positive, default=7, help="timed calls of each entry (default: %(default)s)")
    parser.add_argument("--quick", action="store_true", help="tiny sizes: a check, not a measurement")
    parser.add_argument("--comfyui", type=Path, help="its folder (default: COMFYUI_PATH, or the one around the pack)")
    parser.add_argument("--w4a4", action="store_true", help="time the step in W4A4_SVD too, after minutes of fitting")
    parser.add_argument("--no-step", action="store_true", help="leave out the whole step, which needs ComfyUI")


def _works(device: torch.device, dtype: torch.dtype, quick: bool) -> Iterator[tuple[str, Callable[[], Work]]]:
    gpu, width = device.type != "cpu", 128 if quick else 3072
    rows = 64 if quick else 4096 if gpu else 1024
    yield "linear", functools.partial(linear_work, (rows, width, 4 * width if gpu else width), device, dtype)
    yield "one_row", functools.partial(linear_work, (1, width, 3 * width), device, dtype, layers=6)
    for channels, side in [(32, 8)] if quick else [(320, 128), (640, 64)] if gpu else [(320, 64), (640, 32)]:
        yield "conv", functools.partial(conv_work, channels, side, device, dtype)
    yield "block", functools.partial(block_work, width, rows, 512 if gpu and not quick else rows // 4, device, dtype)


def _measure(kind: str, work: Work, rates: dict[str, float], limits: TimingLimits, quick: bool) -> Benchmark:
    backend = backend_for(work.inputs[0].device)
    matmul = "off" if backend.refusal("int8") else "int8"
    types = [("int8", matmul), ("uint4", matmul)]
    if kind in ("linear", "block") and "fp8" in rates and not backend.refusal("fp8"):
        types.append(("float8_e4m3fn", "fp8"))
    contenders = lineup(work, types, rates, compiled=kind == "block" and not quick)
    rows = summarize(race(contenders, work.inputs, work.expected(), limits), work.layers)
    for row in rows if kind in ("linear", "conv") else []:
        row["share_of_ceiling"] = row["ms"] and 1000 * work.operations / row["ms"] / max(rates.values())
    return {"kind": kind, "title": work.title, "results": rows}


def _write(path: Path, report: dict[str, object]) -> None:
    try:
        write_whole(path, f"{json.dumps(report, indent=1)}\n".encode())
    except OSError as error:
        raise QuenchError(f"--json: {path} cannot be written ({error.strerror}). Name another file.") from error


def _check_target(path: Path) -> None:
    """Before minutes are spent, and so that only an earlier report is ever replaced."""
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise QuenchError(f"--json: {path.parent} is not a folder that can be written to. Name another file.")
    if os.path.lexists(path) and not _is_report(path):
        raise QuenchError(f"--json: {path} exists and is not a report of quench bench. Name another file.")


def _is_report(path: Path) -> bool:
    try:
        found = read_json(path)
    except QuenchError:
        return False
    return found.keys() >= _FIELDS and found["format_version"] in range(1, FORMAT_VERSION + 1)


def run(args: argparse.Namespace) -> int:
    limits = TimingLimits(args.rounds, 1 if args.quick else 40, time.monotonic() + _DEADLINE)
    _check_target(args.json)
    device, host = find_device(args.device), None if args.no_step else find_host(args.comfyui)
    dtype, facts = half_dtype(device), hardware(device)
    print(table(["Hardware", ""], facts.items()), flush=True)
    checks = check(device, dtype)
    report = {"format_version": FORMAT_VERSION, "quick": args.quick, "hardware": facts, "checks": checks}
    if wrong := [f"{found['weights_dtype']} {found['kernel']}" for found in checks if not found["passed"]]:
        _write(args.json, report | {"ceilings": {}, "benchmarks": []})
        raise QuenchError(
            f"these kernels give wrong results on {device}, so nothing was timed: {', '.join(wrong)}. "
            f"Please report this with {args.json}."
        )
    worst = max(found["error"] or 0.0 for found in checks)
    print(f"\nAll {len(checks)} checks against the reference passed: largest error {worst:.1e}, bound {BOUND:.0e}.")

    rates = ceilings(device, NAMES[dtype], 128 if args.quick else 2048 if device.type == "cpu" else 8192)
    speeds = ([kind, f"{rate / 1e9:.1f}"] for kind, rate in rates.items())
    print(f"\nThe ceiling is the fastest of torch's own matmuls.\n\n{table(['Type', 'GOP/s'], speeds)}", flush=True)
    benchmarks: list[Benchmark] = []
    report |= {"ceilings": {kind: rate / 1e9 for kind, rate in rates.items()}, "benchmarks": benchmarks}
    report["attention"] = attentions = list[Benchmark]()
    whole: dict[str, Any] = {"skipped": "--no-step was given" if args.no_step else "the run ended before it"}
    try:
        for shape in attention.shapes(device, args.quick):
            attentions.append(raced := attention.measure(shape, device, dtype, limits._replace(seconds=10)))
            print(f"\n{raced['title']}; auto takes {raced['auto']}\n\n{race_table(raced['results'])}", flush=True)
        for kind, make in _works(device, dtype, args.quick):
            if time.monotonic() > limits.deadline:
                print(f"\nOut of time: {kind} was not run.")
                continue
            benchmarks.append(found := _measure(kind, make(), rates, limits, args.quick))
            print(f"\n{found['title']}\n\n{race_table(found['results'])}", flush=True)
        if not args.no_step:
            whole = step.measure(host, device, args.rounds, args.quick, args.w4a4)
            print(f"\n{step.text(whole)}", flush=True)
    except torch.OutOfMemoryError as error:
        raise QuenchError(f"{device} ran out of memory. Close other programs that use it, or try --quick.") from error
    finally:  # what was measured is kept, also after an interrupt
        _write(args.json, report | {"step": whole})
    print(f"\nWritten to {args.json}.")
    failed = sorted({row["name"] for found in attentions + benchmarks for row in found["results"] if row["failed"]})
    if failed := failed + step.failures(whole):
        print(f"quench bench: these failed, as their notes say: {'; '.join(failed)}.", file=sys.stderr)
    return int(bool(failed))
