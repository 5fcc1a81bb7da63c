"""A real ComfyUI server on loopback, with this checkout in its custom_nodes."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

from safetensors.torch import load_file

from . import ROOT

_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Refused(Exception):
    """The server rejected a prompt, or a node failed. The text is what a user would see."""


class Server:
    def __init__(self, base, port):
        self.base, self.url = Path(base), f"http://127.0.0.1:{port}"

    @property
    def log(self):
        return (self.base / "server.log").read_text(errors="replace")

    def request(self, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        try:
            with _OPENER.open(self.url + path, data, timeout=120) as response:
                return json.loads(response.read() or "null")
        except urllib.error.HTTPError as error:
            raise Refused(error.read().decode()) from None

    def queue(self, prompt):
        answer = self.request("/prompt", {"prompt": prompt})
        if answer["node_errors"]:
            raise Refused(json.dumps(answer["node_errors"]))
        return answer["prompt_id"]

    def wait(self, job, timeout=900):
        """The job's outputs by node."""
        deadline = time.monotonic() + timeout
        while job not in (history := self.request(f"/history/{job}")):
            assert time.monotonic() < deadline, self.log
            time.sleep(0.05)
        for kind, message in history[job]["status"]["messages"]:
            if kind in ("execution_error", "execution_interrupted"):
                raise Refused(message.get("exception_message", kind))
        return history[job]["outputs"]

    def run(self, prompt):
        return self.wait(self.queue(prompt))

    def sample(self, *chain, **options):
        """Run `workflow(...)`. Returns the latent and the report."""
        return self.results(self.run(workflow(*chain, **options)))

    def results(self, outputs):
        saved = outputs["save"]["latents"][0]
        latent = load_file(self.base / "output" / saved["subfolder"] / saved["filename"])["latent_tensor"]
        return latent, json.loads(outputs["show"]["text"][0])


def node(kind, **inputs):
    return {"class_type": kind, "inputs": inputs}


def workflow(*chain, loader=None, seed=0, steps=2, cfg=1.0, size=128):
    """A loader (default: the small Flux), the `chain` of nodes that each take the MODEL before, a sampler, a report."""
    prompt = {"m0": loader or node("UNETLoader", unet_name="tiny_flux.safetensors", weight_dtype="default")}
    for index, link in enumerate(chain):
        prompt[f"m{index + 1}"] = node(link["class_type"], model=[f"m{index}", 0], **link["inputs"])
    model = [f"m{len(chain)}", 0]
    sampler = dict(seed=seed, steps=steps, cfg=cfg, sampler_name="euler", scheduler="simple", denoise=1.0)
    return prompt | {
        "text": node("LotusConditioning"),
        "latent": node("EmptySD3LatentImage", width=size, height=size, batch_size=1),
        "sampler": node(
            "KSampler", model=model, positive=["text", 0], negative=["text", 0], latent_image=["latent", 0], **sampler
        ),
        **outputs(model, ["sampler", 0]),
    }


def outputs(model, latent):
    return {
        "save": node("SaveLatent", samples=latent, filename_prefix="test"),
        "report": node("QuenchReport", model=model, after=latent),
        "show": node("PreviewAny", source=["report", 0]),
    }


@contextlib.contextmanager
def running(host, base, *flags, env=None, cpu=True):
    """Start the host in `host` with its models, output and user folders under `base`."""
    pack = Path(base) / "custom_nodes" / "any folder-name"
    if not pack.exists():
        shutil.copytree(ROOT, pack, ignore=shutil.ignore_patterns(".*", "tests", "build", "__pycache__", "*.egg-info"))
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        server = Server(base, port := probe.getsockname()[1])
    command = [sys.executable, "main.py", "--listen", "127.0.0.1", "--port", str(port), "--disable-api-nodes"]
    command += ["--base-directory", str(base), "--database-url", "sqlite:///:memory:", *flags]
    command += ["--cpu"] if cpu else []
    with open(server.base / "server.log", "w") as log:
        process = subprocess.Popen(command, cwd=host, stdout=log, stderr=log, env=os.environ | (env or {}))
    try:
        deadline = time.monotonic() + 300
        while True:
            with contextlib.suppress(OSError):
                server.request("/system_stats")
                break
            assert process.poll() is None and time.monotonic() < deadline, server.log
            time.sleep(0.2)
        yield server
    finally:
        process.kill()
        process.wait()
