"""`quench dequantize`: write a checkpoint's weights in fp32, under its own keys."""

from __future__ import annotations

import argparse

from ..errors import QuenchError
from ..quant.checkpoint.convert import dequantize
from ..quant.checkpoint.locate import absolute
from .checkpoints import add_source, open_source, size_text, writing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source(parser, "SRC")
    parser.add_argument("target", metavar="DST.safetensors", help="the file to write; it must not exist")


def run(args: argparse.Namespace) -> int:
    target = absolute(args.target)
    if target.suffix.lower() != ".safetensors":
        raise QuenchError(f"{target} must end in .safetensors.")
    source = open_source(args)
    with writing() as progress:
        dequantize(source, target, progress)
    print(f"Wrote {target}: {len(source.entries)} tensors, {size_text(target.stat().st_size)}.")
    return 0
