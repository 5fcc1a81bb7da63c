"""Compile the C kernels for this CPU with the system's compiler, once, and load them."""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from ...errors import QuenchError
from ...writing import no_room
from ..store import cache_dir

SOURCE = Path(__file__).with_name("kernels.c")
# Without contraction, decoding and rounding give the reference's very bits.
FLAGS = ("-std=gnu11", "-O3", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing")

_NATIVE = (("-march=native",), ("-mcpu=native",), ())  # the first that the compiler takes
_TIMEOUT = 180


def compilers() -> Iterator[list[str]]:
    """The command in CC if it is set, else each usual compiler that is installed."""
    if chosen := os.environ.get("CC", "").strip():
        try:
            yield [chosen] if shutil.which(chosen) else shlex.split(chosen, posix=os.name != "nt")
        except ValueError:  # an open quote: running it says what is wrong
            yield [chosen]
        return
    found = (shutil.which(name) for name in ("cc", "gcc", "clang"))
    yield from ([path] for path in {os.path.realpath(path): path for path in found if path}.values())


def explained(causes: Sequence[str]) -> str:
    """Why no compiler gave the kernels, with the remedy."""
    remedy = "Install gcc or clang, or name one in the CC variable"
    if no_room(causes):
        remedy = (
            f"Make room in {cache_dir()} and for temporary files, or name other folders in QUENCH_CACHE_DIR and TMPDIR"
        )
    return f"{'; '.join(causes) or 'no C compiler was found'}. {remedy}, and restart"


def load(compiler: Sequence[str], extra: Sequence[str] = (), source: Path | None = None) -> ctypes.CDLL:
    """The library for this CPU, built first unless it is in the cache. Raises QuenchError with the cause."""
    source, (target, macros) = source or SOURCE, _target(compiler, extra)
    flags = [*FLAGS, *target, *extra, "-shared"]
    if os.name != "nt":
        flags += ["-fPIC", "-lm"]
    elif "__clang__" not in macros:
        flags.append("-Wa,-muse-unaligned-vector-move")  # MinGW does not align the stack for wide vectors
    # The macros name the compiler's version and each feature of the CPU, so machines can share a cache folder.
    digest = hashlib.sha256(repr((flags, sorted(macros.splitlines()), sys.platform)).encode())
    for path in sorted({source, *SOURCE.parent.glob("*.h")}):
        digest.update(path.read_bytes())
    name = f"{source.stem}-{digest.hexdigest()[:24]}{'.dll' if os.name == 'nt' else '.so'}"
    try:
        return _load_from(cache_dir() / "cpu" / name, [*compiler, str(source), *flags])
    except OSError:  # the cache is read-only, full or mounted without the right to execute
        try:
            with tempfile.TemporaryDirectory(prefix="quench-", ignore_cleanup_errors=True) as folder:
                return _load_from(Path(folder) / name, [*compiler, str(source), *flags])
        except OSError as error:
            raise QuenchError(f"the kernels cannot be stored ({error}); QUENCH_CACHE_DIR names the folder") from error


def _load_from(path: Path, command: Sequence[str]) -> ctypes.CDLL:
    """A checksum ends the file, because loading a library that was cut short kills the process."""
    with contextlib.suppress(OSError):
        content = path.read_bytes()
        if sys.platform == "darwin" or hashlib.sha256(content[:-32]).digest() == content[-32:]:
            return ctypes.CDLL(str(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, ignore_cleanup_errors=True) as folder:
        built = Path(folder) / path.name
        try:
            _run([*command, "-o", str(built)])
        except QuenchError as error:
            raise OSError(words) if (words := no_room(error)) else error from None
        if sys.platform != "darwin":  # there the linker signs the file, and the loader checks that
            content = built.read_bytes()
            built.write_bytes(content + hashlib.sha256(content).digest())
        os.replace(built, path)
    return ctypes.CDLL(str(path))


def _target(compiler: Sequence[str], extra: Sequence[str]) -> tuple[Sequence[str], str]:
    """The flags that select this CPU, and the macros that the compiler defines with them."""
    for target in _NATIVE:
        try:
            return target, _run([*compiler, *target, *extra, "-dM", "-E", "-x", "c", "-"])
        except QuenchError as error:
            failure = error
    raise failure


def _run(command: Sequence[str]) -> str:
    try:
        english = os.environ | {"LC_ALL": "C"}
        done = subprocess.run(
            command, input="", env=english, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise QuenchError(f"{command[0]} did not run ({getattr(error, 'strerror', None) or 'timed out'})") from error
    if done.returncode:
        lines = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
        cause = no_room(done.stderr) or next((line for line in lines if "error" in line), lines[0])
        raise QuenchError(f"{command[0]} failed ({cause})")
    return done.stdout
