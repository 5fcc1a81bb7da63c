"""Quench Parallel on a Ray cluster of two machines, which are network namespaces joined by one cable."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from support.machines import ADDRESSES

pytest.importorskip("ray")
pytestmark = pytest.mark.slow

ISOLATED = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]  # nothing outlives it


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory(dir="/tmp") as name:  # short, for Ray's sockets
        yield Path(name)


def test_workers_on_two_machines_equal_one_process(folder):
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))) or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("Network namespaces need Linux, iproute2 and root.")
    paths = [str(Path(__file__).parents[3]), *filter(None, [os.environ.get("PYTHONPATH")])]
    done = subprocess.run(
        [*ISOLATED, sys.executable, "-m", "support.machines", str(folder)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    results = json.loads((folder / "results.json").read_text())
    assert len(results) == 4
    for mode, (error, hosts) in results.items():
        assert error < 1e-4 and sorted(hosts) == list(ADDRESSES), mode
