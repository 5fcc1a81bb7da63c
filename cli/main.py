"""Parse the command line. Each command is a module with `add_arguments(parser)` and `run(args) -> int`."""

from __future__ import annotations

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence

from .. import __version__
from ..errors import QuenchError
from .signals import ending_at_once_on_ctrl_c

COMMANDS = {
    "bench": "check the kernels on this device, then time them against float layers and stock ComfyUI",
    "demo": "sample a small real model in float and with Quench, and compare",
    "doctor": "show what this machine can do, and why not the rest",
    "inspect": "show a checkpoint's types, bits per weight and size",
    "convert": "quantize a checkpoint, one tensor at a time",
    "dequantize": "write a checkpoint's weights in fp32",
    "run": "make a picture or a video from a worker config, on a running ComfyUI",
    "packages": "list or clear the saved packages of compiled blocks",
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # on Windows, a pipe has a code page that lacks most letters
    title = f"quench {argv[0]}" if argv and argv[0] in COMMANDS else "quench"
    try:
        with ending_at_once_on_ctrl_c(f"{title}: interrupted"):
            args = _parser(argv).parse_args(argv)
        status = args.run(args)
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # as after `| head`
        _drop_output()
        return 1
    except (QuenchError, OSError) as error:
        print(f"{title}: {error}", file=sys.stderr)
        try:
            sys.stdout.flush()
        except OSError:  # it leads to a full disk
            _drop_output()
        return 1
    except KeyboardInterrupt:
        print(f"{title}: interrupted", file=sys.stderr)
        return 130


def _parser(argv: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="quench", description="Smaller, faster diffusion models.")
    parser.add_argument("--version", action="version", version=f"quench {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if argv and argv[0] == name:  # only the chosen command pays for its imports
            module = importlib.import_module(f"{__package__}.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser


def _drop_output() -> None:
    """Python flushes once more at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


if __name__ == "__main__":
    sys.exit(main())
