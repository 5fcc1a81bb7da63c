"""`quench demo`: the same pictures from a float model and from its quantized, compiled copy."""

from __future__ import annotations

import argparse
import functools
import io
import time
from pathlib import Path

import torch
from torch import nn

from ..compile.api import compile_blocks
from ..compile.toolchain import missing_toolchain
from ..errors import QuenchError
from ..kernels.dispatch import MATMULS
from ..quant.api import quantize, size_of
from ..writing import write_whole
from .demo_models import MODEL, UntrainedNetwork, ddim, load_ddpm, psnr

MAX_IMAGES = 1024
_BATCH = 64
_ZOOM, _GAP, _CAPTION = 4, 8, 24


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", type=Path, default=Path("quench-demo.png"), help="default: %(default)s")
    parser.add_argument("--weights-dtype", default="int8", help="default: %(default)s")
    parser.add_argument("--matmul", choices=MATMULS, default="auto")
    parser.add_argument("--images", type=int, default=8, help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=20, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-compile", action="store_true", help="only quantize")


@torch.inference_mode()
def run(args: argparse.Namespace) -> int:
    try:
        import PIL  # noqa: F401
        from tqdm import tqdm
    except ImportError as error:
        raise QuenchError(f'{error.name} is missing. In the checkout, run: pip install ".[demo]"') from error
    for flag, lowest, highest in (("images", 1, MAX_IMAGES), ("steps", 1, 1000), ("seed", -(2**63), 2**64 - 1)):
        if not lowest <= getattr(args, flag) <= highest:
            raise QuenchError(f"--{flag}: {getattr(args, flag)} is not allowed. Use from {lowest} to {highest}.")
    if not args.output.parent.is_dir() or args.output.is_dir():
        raise QuenchError(f"--output: cannot write {args.output}. Name a file in a folder that exists.")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    title, original = _model()
    original = original.to(device)
    fast, label = quantize(original, args.weights_dtype, matmul=args.matmul), args.weights_dtype
    noise = torch.randn(args.images, 3, 32, 32, generator=torch.Generator().manual_seed(args.seed)).to(device)
    batches = noise.split(_BATCH)
    if not args.no_compile and (missing := missing_toolchain(device)):
        print(f"Not compiling: {missing}.")
    elif not args.no_compile:
        fast, label = compile_blocks(fast, dynamic="false"), f"{label}, compiled"

    print(f"Model: {title}, on {device}")
    results = {}
    for name, model in (("float32", original), (label, fast)):
        print(
            f"Warming up {name}" + (": compiling takes a minute or two, once" if "compiled" in name else ""), flush=True
        )
        for batch in {len(batch): batch for batch in batches}.values():
            ddim(model, batch, 1)
        start = time.perf_counter()
        images = torch.cat([ddim(model, x, args.steps, functools.partial(tqdm, desc=name)).cpu() for x in batches])
        results[name] = (images, time.perf_counter() - start, size_of(model))
    for name, (_, seconds, size) in results.items():
        print(f"{name:>18}: size {size / 1e6:6.1f} MB, time {seconds:5.1f} s")
    print(f"PSNR: {psnr(results[label][0], results['float32'][0]):.1f} dB against float32")
    save_sheet({name: images for name, (images, _, _) in results.items()}, title, args.output)
    print(f"Wrote {args.output}")
    return 0


def _model() -> tuple[str, nn.Module]:
    try:
        return MODEL, load_ddpm()
    except Exception as error:  # the hub's client and diffusers raise many kinds
        cause = str(error).strip().partition("\n")[0][:200]
        print(f"Could not download or load {MODEL} ({type(error).__name__}: {cause}).")
        print("Using a small built-in network instead. It is untrained: its pictures are noise, its PSNR means little.")
        return "built-in network (untrained)", UntrainedNetwork()


def save_sheet(sets: dict[str, torch.Tensor], title: str, path: Path) -> None:
    from PIL import Image, ImageDraw

    count, side = len(next(iter(sets.values()))), 32 * _ZOOM
    columns = max(2, round((count / 2) ** 0.5))
    width, height = columns * (side + _GAP) + _GAP, -(-count // columns) * (side + _GAP)
    sheet = Image.new("RGB", (width * len(sets), height + 2 * _CAPTION), "white")
    draw = ImageDraw.Draw(sheet)
    draw.text((_GAP, 6), title, fill="black")
    for at, (name, images) in enumerate(sets.items()):
        draw.text((at * width + _GAP, _CAPTION + 6), name, fill="black")
        for index, image in enumerate(images):
            tile = Image.fromarray((image.permute(1, 2, 0) * 255).round().byte().numpy())
            corner = (
                at * width + _GAP + index % columns * (side + _GAP),
                2 * _CAPTION + index // columns * (side + _GAP),
            )
            sheet.paste(tile.resize((side, side), Image.Resampling.NEAREST), corner)
    sheet.save(picture := io.BytesIO(), "PNG")
    try:
        write_whole(path, picture.getvalue())
    except OSError as error:
        raise QuenchError(f"--output: cannot write {path} ({error.strerror}). Choose another place.") from error
