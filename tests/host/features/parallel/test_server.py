"""Quench Parallel in a real server, with the Ray instance that it starts by itself."""

import ipaddress
import time
from pathlib import Path

import psutil
import pytest

from support import error
from support.host import require_host
from support.models import write_files
from support.parallel import running, until
from support.server import Refused, node, workflow
from support.server import running as serving

pytest.importorskip("ray")
pytestmark = pytest.mark.slow

PARALLEL = node("QuenchParallel", ring_size=2)
ALLOCATOR = "PYTORCH_CUDA_ALLOC_CONF"


def sampling(server, steps):
    """Queues a long prompt, and returns when it has done a step."""
    job = server.queue(workflow(PARALLEL, steps=steps))
    until(lambda: any(f" {step}/{steps} " in server.log for step in range(1, 50)))
    return job


def on_loopback(address):
    host = ipaddress.ip_address(address.ip)
    return (getattr(host, "ipv4_mapped", None) or host).is_loopback


def test_a_servers_life_with_a_cancel_and_a_killed_worker(tmp_path):
    write_files("flux", tmp_path / "models")
    with serving(require_host(), tmp_path, env={"PYTHONPATH": "", ALLOCATOR: "backend:cudaMallocAsync"}) as server:
        expected, _ = server.sample(size=144, cfg=2.0)
        latent, report = server.sample(PARALLEL, size=144, cfg=2.0)
        assert error(latent, expected) < 1e-4
        workers = [psutil.Process(worker["pid"]) for worker in report["parallel"]["workers"]]
        (main,) = [each for each in psutil.Process().children() if str(tmp_path) in each.cmdline()]
        family = main.children(recursive=True)
        assert set(workers) <= set(family)
        sockets = [each for process in running([main, *family]) for each in process.net_connections("inet")]
        assert sum(each.status == psutil.CONN_LISTEN for each in sockets) > 5
        assert all(on_loopback(end) for each in sockets for end in (each.laddr, each.raddr) if end)
        commands = " ".join(word for process in running(family) for word in process.cmdline())
        assert "dashboard.py" not in commands  # it is what asks the clouds' metadata services
        assert "Async" not in workers[0].parent().environ().get(ALLOCATOR, "")  # a worker's own shows its title
        folder = Path(commands.partition("--temp_dir=")[2].split()[0])

        job = sampling(server, 9000)
        server.request("/interrupt", {})
        with pytest.raises(Refused, match="execution_interrupted"):
            server.wait(job, timeout=30)

        job = sampling(server, 9001)
        workers[1].suspend()
        time.sleep(1)  # so that the other waits for it, inside a step
        workers[1].kill()
        with pytest.raises(Refused, match="worker 1 has died"):
            server.wait(job, timeout=30)
        until(lambda: not running(workers))

        latent, report = server.sample(PARALLEL, size=144, cfg=2.0)
        assert error(latent, expected) < 1e-4
        family = main.children(recursive=True)
        assert {worker["pid"] for worker in report["parallel"]["workers"]} <= {each.pid for each in family}
        assert folder.is_dir()
    until(lambda: not running(family))  # the server was killed, with no chance to clean up
    assert not folder.exists()
