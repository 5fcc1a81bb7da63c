"""A program that holds a Ray instance on loopback until its input is closed: `python head.py CPUS GPUS`.

The input closes however the server ends, so nothing outlives it, and the instance's files are removed.
"""

from __future__ import annotations

import os
import shutil
import signal
import sys
import tempfile
from typing import Any

READY = "Quench's Ray instance:"
_ALLOCATOR = "PYTORCH_CUDA_ALLOC_CONF"
SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: use loopback, and probe no route to a public address
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_memory_monitor_refresh_ms": "0",  # ComfyUI fills the RAM on purpose, and Ray would kill workers for it
    "RAY_worker_niceness": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_metrics_collection": "0",  # these three feed the dashboard, and take CPU time from the workers
    "RAY_task_events_report_interval_ms": "0",
    "RAY_event_stats": "0",
}


def main(cpus: int, gpus: int) -> None:
    os.environ.update(SETTINGS)
    os.environ.pop("RAY_REDIS_ADDRESS", None)
    # ComfyUI's choice for its own process. NCCL workers are known to run out of memory under it:
    # https://github.com/komikndr/raylight/pull/99
    if asked := os.environ.pop(_ALLOCATOR, None):
        os.environ[_ALLOCATOR] = ",".join(each for each in asked.split(",") if each != "backend:cudaMallocAsync")
    import ray
    from ray._private.node import Node

    # Even with the dashboard and usage statistics off, this process would ask three clouds' metadata services where
    # it runs. No setting stops that, and nothing here needs it. Nor the autoscaler, nor the poller of logs.
    for starter in ("start_api_server", "start_monitor", "start_log_monitor"):
        if not hasattr(Node, starter):
            sys.exit(f"Ray {ray.__version__} starts in a way that Quench cannot keep on loopback.")
        setattr(Node, starter, lambda *args, **kwargs: None)
    folder = tempfile.mkdtemp(prefix="quench-", dir=None if sys.platform == "win32" else "/tmp")  # short, for sockets
    try:
        context: Any = ray.init(
            address="local",
            num_cpus=cpus,
            num_gpus=gpus,
            resources={"TPU": 0},  # a TPU that it found would be looked up in the cloud's metadata
            include_dashboard=False,
            log_to_driver=False,
            _temp_dir=folder,
        )
        print(READY, context.address_info["gcs_address"], flush=True)
        sys.stdin.read()
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        ray.shutdown()
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    sys.path = [path for path in sys.path if path != os.path.dirname(os.path.abspath(__file__))]
    main(int(sys.argv[1]), int(sys.argv[2]))
