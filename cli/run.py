"""`quench run`: one request against a worker config, on a running ComfyUI."""

from __future__ import annotations

import argparse
import contextlib
import json
import sys
from typing import NoReturn

from tqdm import tqdm

from .job.api import job_workflow, run_job
from .job.media import DEFAULT_FOLDER
from .job.request import DEFAULT_SEED
from .job.server import DEFAULT_URL
from .signals import stopping_as_on_ctrl_c

# The options of a request, with their flags. The first spelling is the name in Python.
_REQUEST = {
    ("--negative-prompt",): "what to avoid",
    ("--size",): "width x height, as in 832x480",
    ("--width",): "in pixels (default: default_width)",
    ("--height",): "in pixels (default: default_height)",
    ("--num-frames", "--frames"): "the length of a video; wins over --seconds (default: default_num_frames)",
    ("--seconds",): "the length of a video",
    ("--fps",): "frames per second (default: default_fps)",
    ("--num-inference-steps", "--steps"): "(default: default_num_inference_steps)",
    ("--guidance-scale",): "(default: default_guidance_scale)",
    ("--seed",): f"(default: {DEFAULT_SEED})",
    ("--conditioning",): "saved conditioning, in place of the prompt: a file here, or a name on the server",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("config", metavar="CONFIG", help="a TOML or JSON worker config")
    add("--prompt", metavar="TEXT", help="what to make")
    for flags, meaning in _REQUEST.items():
        add(*flags, metavar="VALUE", help=meaning)
    add("--server", metavar="URL", help=f"the ComfyUI to use (default: server_url, or {DEFAULT_URL})")
    add("--output", metavar="URL", help=f"a folder or fsspec URL (default: media_output_fs_url, or {DEFAULT_FOLDER})")
    add("--download", action="store_true", help="fetch model_path from Hugging Face if it is an ID")
    add("--print-workflow", action="store_true", help="print the API workflow and queue nothing; needs no server")
    add("--quiet", action="store_true", help="show no progress and no report")


def run(args: argparse.Namespace) -> int:
    names = [flags[0][2:].replace("-", "_") for flags in _REQUEST]
    options = {name: getattr(args, name) for name in (*names, "server", "download")}
    with contextlib.closing(_Display()) as display, stopping_as_on_ctrl_c():
        if args.print_workflow:
            print(json.dumps(job_workflow(args.config, args.prompt, note=display.note, **options), indent=2))
            return 0
        progress = None if args.quiet else display.progress
        result = run_job(args.config, args.prompt, output=args.output, progress=progress, note=display.note, **options)
    if result.summary and not args.quiet:
        print(result.summary, file=sys.stderr)
    print(result.url)
    return 0


class _Display:
    """Standard error gets a line for each stage, and a bar for each that counts its steps."""

    def __init__(self) -> None:
        self._stage = ""
        self._bar: tqdm[NoReturn] | None = None

    def note(self, text: str) -> None:
        tqdm.write(f"Note: {text}", file=sys.stderr)

    def progress(self, stage: str, done: int, total: int) -> None:
        if stage != self._stage:
            self.close()
            self._stage = stage
            print(stage, file=sys.stderr, flush=True)
        if total and self._bar is None:
            pause = 0.1 if sys.stderr.isatty() else 10  # a log should not fill up
            self._bar = tqdm(total=total, initial=done, file=sys.stderr, mininterval=pause, unit="step")
        elif total and self._bar is not None:
            self._bar.total = total
            self._bar.update(done - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
