"""What the commands that read a checkpoint share."""

from __future__ import annotations

import argparse
import io
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from ..quant.checkpoint import Checkpoint, open_checkpoint
from .signals import stopping_as_on_ctrl_c


def add_source(parser: argparse.ArgumentParser, metavar: str) -> None:
    parser.add_argument("source", metavar=metavar, help="a pipeline or model folder, or a .safetensors or .gguf file")
    parser.add_argument("--component", help="which part of a pipeline (default: its transformer or unet)")
    parser.add_argument("--variant", help="such as fp16, where a folder has several")
    parser.add_argument("--sdnq-version", help="the sdnq release that wrote it, if its config is wrong or ambiguous")


def open_source(args: argparse.Namespace) -> Checkpoint:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a Windows pipe cannot encode every path
    source = open_checkpoint(args.source, args.component, args.sdnq_version, variant=args.variant)
    warn(source.warnings)
    return source


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print(f"warning: {warning}", file=sys.stderr)


def size_text(size: int) -> str:
    unit, scale = next((pair for pair in (("GB", 1e9), ("MB", 1e6)) if size >= pair[1]), ("kB", 1e3))
    return f"{size / scale:.2f} {unit}"


@contextmanager
def writing() -> Iterator[Callable[[int, int], None]]:
    """Show progress on a terminal. Being terminated counts as an interrupt, so that the partial output is removed."""
    terminal = sys.stderr.isatty()

    def show(done: int, total: int) -> None:
        if terminal:
            line = f"{done / max(total, 1):4.0%}  {size_text(done)} of {size_text(total)}"
            print(f"\r{line:40}", end="", file=sys.stderr, flush=True)

    try:
        with stopping_as_on_ctrl_c():
            yield show
    finally:
        if terminal:
            print(f"\r{'':40}\r", end="", file=sys.stderr, flush=True)
