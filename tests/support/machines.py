"""A program for fresh network, mount and process namespaces. It adds a second machine, and samples across the two.

Neither has a route or a name server, so nothing can leave.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from . import checkout  # noqa: F401

ADDRESSES = ("192.0.2.1", "192.0.2.2")
HEAD = f"{ADDRESSES[0]}:6379"

# `ray start`, less the processes that would ask the clouds' metadata services where they run.
START = """
import sys
from ray._private import ray_constants
from ray._private.node import Node
from ray.scripts.scripts import main
ray_constants.ENABLE_RAY_CLUSTER = "--head" not in sys.argv
Node.start_api_server = Node.start_monitor = lambda *args, **kwargs: None
main()
"""


def shell(*commands, on=()):
    for command in commands:
        subprocess.run([*on, *command.split()], check=True)


def cable(folder):
    """Returns the start of a command that runs on each machine."""
    names = "127.0.0.1 localhost\n" + "".join(
        f"{ip} machine{n}\n::ffff:{ip} machine{n}\n" for n, ip in enumerate(ADDRESSES)
    )
    for name, text in {"hosts": names, "nsswitch.conf": "hosts: files\n"}.items():
        (folder / name).write_text(text)
        shell(f"mount --bind {folder / name} /etc/{name}")
    other = subprocess.Popen(["unshare", "--net", "sleep", "inf"])
    while os.readlink(f"/proc/{other.pid}/ns/net") == os.readlink("/proc/self/ns/net"):
        time.sleep(0.01)
    shell(f"ip link add cable type veth peer name cable netns {other.pid}")
    machines = [], ["nsenter", "--net", "--target", str(other.pid)]
    for machine, address in zip(machines, ADDRESSES, strict=True):
        shell(f"ip address add {address}/24 dev cable", "ip link set cable up", "ip link set lo up", on=machine)
    return machines


def main(folder):
    from comfyui_quench.parallel.head import SETTINGS

    os.environ.update(GLOO_SOCKET_IFNAME="cable", QUENCH_RAY_ADDRESS=HEAD, RAY_TMPDIR=str(folder))
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=os.urandom(16).hex())
    roles = ["--head", "--include-dashboard=false"], [f"--address={HEAD}"]
    for machine, address, role in zip(cable(folder), ADDRESSES, roles, strict=True):
        flags = [*role, f"--node-ip-address={address}", '--resources={"TPU": 0}', "--object-store-memory=200000000"]
        subprocess.run([*machine, sys.executable, "-c", START, "start", *flags], check=True, env=os.environ | SETTINGS)

    from . import error, models
    from .parallel import build, parallel, sample

    source, results = build("flux"), {}
    expected = sample(source)
    for mode in ("ulysses_size", "ring_size", "tp_size", "fsdp_size"):
        model = parallel(source, **{mode: 2})
        found = error(sample(model), expected)
        results[mode] = float(found), [worker["host"] for worker in models.report(model)["parallel"]["workers"]]
    (folder / "results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
