"""Less memory, time and disk than a fault would take."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from . import ROOT


@contextlib.contextmanager
def capped(gb=1.0, seconds=10):
    """Memory beyond what the process has now, and CPU time, so that a busy machine changes nothing."""
    if sys.platform != "linux":
        pytest.skip("the caps need Linux")
    import resource

    def late(*_):
        pytest.fail(f"it took over {seconds} s of CPU time")

    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    before, handler = resource.getrlimit(resource.RLIMIT_AS), signal.signal(signal.SIGPROF, late)
    resource.setrlimit(resource.RLIMIT_AS, (used + int(gb * 1e9), before[1]))
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
        resource.setrlimit(resource.RLIMIT_AS, before)


_PREAMBLE = f"""
import contextlib, os, pathlib, sys, torch
sys.path.insert(0, {str(ROOT / "tests")!r})
import support.checkout

disk = pathlib.Path(sys.argv[1])

def fill(but=0):
    (disk / "filler").unlink(missing_ok=True)
    space = os.statvfs(disk)
    (disk / "filler").write_bytes(bytes(space.f_bavail * space.f_frsize - but))

def files():
    return sorted(str(path.relative_to(disk)) for path in disk.rglob("*") if path.is_file() and path.name != "filler")
"""


def run_on_small_disk(code, disk, **environment):
    """Run code in a process for which the folder `disk` is a file system of 64 MB. It has `fill()` and `files()`."""
    disk.mkdir()
    mounted = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=64m tmpfs "$0" && exec "$@"', str(disk)]
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"], capture_output=True).returncode:
        pytest.skip("this account cannot make a file system of its own")
    command = [*mounted, sys.executable, "-c", _PREAMBLE + code, str(disk)]
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    done = subprocess.run(command, env=environment, cwd=disk.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done
