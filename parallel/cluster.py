"""This process's connection to Ray: to the cluster in the server's environment, or to an instance of its own."""

from __future__ import annotations

import importlib.util
import ipaddress
import os
import re
import secrets
import subprocess
import sys
import tempfile
from types import ModuleType

import torch

from ..errors import QuenchError
from . import head

ADDRESS = "QUENCH_RAY_ADDRESS"


def require_ray() -> None:
    if importlib.util.find_spec("ray") is None:
        raise QuenchError(
            f'Quench Parallel starts its workers with Ray, which is not installed. Run: "{sys.executable}" -m pip '
            "install ray"
        )
    if not torch.distributed.is_available():
        raise QuenchError("This build of torch has no torch.distributed. Install another, or remove Quench Parallel.")


def given_address() -> str | None:
    address = os.environ.get(ADDRESS, "").strip()
    if address and not re.fullmatch(r"[^/\s]+:\d+", address):
        raise QuenchError(f"{ADDRESS} is {address!r}. Set it to the host:port of the cluster's head, or unset it.")
    return address or None


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def start_head() -> tuple[subprocess.Popen[str], str]:
    """A process that holds a Ray instance until its `stdin` is closed, and the instance's address."""
    os.environ.setdefault("RAY_AUTH_MODE", "token")  # or any user of this machine could run code through it
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    gpus = torch.cuda.device_count()
    command = [sys.executable, head.__file__, str(max(os.cpu_count() or 1, gpus)), str(gpus)]
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, errors="replace", start_new_session=True
        )
        assert process.stdout is not None
        for line in process.stdout:
            if line.startswith(head.READY):
                return process, line.split()[-1]
        process.communicate()
        log.seek(0)
        raise QuenchError(
            f"Ray did not start. Install it again, or remove Quench Parallel. It said: {log.read()[-800:]}"
        )


class Cluster:
    def __init__(self) -> None:
        self.address: str | None = None
        self._head: subprocess.Popen[str] | None = None

    def connect(self) -> ModuleType:
        """Returns the `ray` module."""
        require_ray()
        if self._head is not None and self._head.poll() is not None:
            self.close()
        if self.address is not None:
            return sys.modules["ray"]
        if "ray" in sys.modules and sys.modules["ray"].is_initialized():
            raise QuenchError("Another node pack has started Ray in this server. Restart it, and use only one of them.")
        address = given_address()
        if address is None:
            self._head, address = start_head()
        import ray
        from ray._private import ray_constants

        spans = ray_constants.ENABLE_RAY_CLUSTER
        # Ray would swap a loopback address for the one that it finds by probing a route to a public address.
        ray_constants.ENABLE_RAY_CLUSTER = spans and not is_loopback(address.rpartition(":")[0])
        try:
            ray.init(address=address, configure_logging=False, log_to_driver=False)
        except Exception as error:
            self.close()
            raise QuenchError(
                f"Could not join the Ray cluster at {address}: {error}. Run `ray start` on this machine so that it is "
                f"a member, or unset {ADDRESS} and restart ComfyUI."
            ) from error
        finally:
            ray_constants.ENABLE_RAY_CLUSTER = spans
        self.address = address
        return ray

    def close(self) -> None:
        if self.address is not None:
            sys.modules["ray"].shutdown()
        if self._head is not None:
            self._head.communicate()
        self.address = self._head = None
