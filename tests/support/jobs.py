"""What the tests of `quench run` share. No test uses the default address: someone's own ComfyUI may be there.

The models are small and random: they prove plumbing, not quality. tests/cli/job/conftest.py offers the fixtures.
"""

import contextlib
import hashlib
import http.server
import json
import os
import socket
import subprocess
import sys
import threading
from urllib.parse import unquote, urlsplit

import pytest
import torch
from safetensors.torch import load_file, save_file

from comfyui_quench import run_job

from . import ROOT

REPO = "Tiny-AI/Wan-Diffusers"
QUICK = {
    "model_path": REPO,
    "torch_dtype": "float32",
    "default_width": 48,
    "default_height": 32,
    "default_num_frames": 5,
    "default_num_inference_steps": 3,
    "disable_torch_compile": True,
    "warmup_steps": 0,
}
LATENT = {"skip_components": ["vae"]}
EULER = {"sampler_name": "euler"}  # takes any number of steps
WIDTH = 8  # of the small text encoders

_COMMAND = """
import signal, sys
import support.checkout
from comfyui_quench.cli.main import main
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell turns it off for what it runs in the background
status = main()
assert not {"torch", "numpy", "comfy"} & sys.modules.keys()
sys.exit(status)
"""


def start(*arguments, cwd=None, **env):
    """`quench run` in a process of its own, which fails if it imports torch."""
    assert "--server" in arguments or "--print-workflow" in arguments
    command = [sys.executable, "-c", _COMMAND, "run", *map(str, arguments)]
    env = os.environ | {"PYTHONPATH": str(ROOT / "tests")} | {name: str(value) for name, value in env.items()}
    return subprocess.Popen(command, cwd=cwd, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def command(*arguments, **options):
    """The exit status, standard output and standard error."""
    out, err = (process := start(*arguments, **options)).communicate(timeout=600)
    return process.returncode, out, err


def inputs(workflow, kind):
    """Those of the one node of this class, or None."""
    found = [entry["inputs"] for entry in workflow.values() if entry["class_type"] == kind]
    assert len(found) <= 1
    return found[0] if found else None


@contextlib.contextmanager
def nobody_listening():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


@contextlib.contextmanager
def serving(answer):
    """An HTTP server on loopback. `answer(path)` gives headers and a body, or None for 404."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            headers, body = (found := answer(unquote(urlsplit(self.path).path))) or ({}, b"")
            self.send_response(200 if found else 404)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def hub(repo, revisions, requests):
    """Stands in for Hugging Face, with a folder for each revision of one repository. Paths are added to `requests`."""
    commits = {name: hashlib.sha1(name.encode()).hexdigest() for name in revisions}

    def answer(path):
        requests.append(path)
        kind, revision, name = (*path.partition(f"/{repo}/")[2].split("/", 2), "", "")[:3]
        revision = next((known for known, commit in commits.items() if revision in (known, commit)), None)
        if revision is None and path != f"/api/models/{repo}":
            return None
        folder, commit = revisions[revision or "main"], commits[revision or "main"]
        files = {file.relative_to(folder).as_posix(): file for file in folder.rglob("*") if file.is_file()}
        digests = {name: hashlib.sha1(file.read_bytes()).hexdigest() for name, file in files.items()}
        if kind == "resolve":
            return name in files and ({"X-Repo-Commit": commit, "ETag": f'"{digests[name]}"'}, files[name].read_bytes())
        tree = [{"type": "file", "path": n, "size": files[n].stat().st_size, "oid": digests[n]} for n in files]
        info = {"id": repo, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        return {"Content-Type": "application/json"}, json.dumps(tree if kind == "tree" else info).encode()

    return serving(answer)


@pytest.fixture(scope="session")
def models(server):
    """A whole Wan pipeline, and a Qwen-Image one without its text encoder, which has no small form."""
    diffusers = pytest.importorskip("diffusers")
    from .diffusers_families import make_pipeline, randomized, tiny
    from .encoders import add_vocabulary, tiny_t5

    folder = server.base / "models" / "diffusion_models"
    wan, qwen = make_pipeline(folder / REPO, "WanPipeline"), make_pipeline(folder / "qwen", "QwenImagePipeline")
    tiny("wan", text_dim=WIDTH).save_pretrained(wan / "transformer")
    tiny_t5("UMT5").save_pretrained(wan / "text_encoder")
    add_vocabulary(wan / "tokenizer")
    randomized(diffusers.AutoencoderKLWan(base_dim=8)).save_pretrained(wan / "vae")
    tiny("qwen", joint_attention_dim=WIDTH).save_pretrained(qwen / "transformer")
    randomized(diffusers.AutoencoderKLQwenImage(base_dim=8)).save_pretrained(qwen / "vae")
    return folder


@pytest.fixture
def job(server, models, tmp_path):
    def run(fields=(), prompt="a fox", **options):
        run.notes = []
        config = QUICK | dict(fields)
        return run_job(config, prompt, server=server.url, output=tmp_path / "out", note=run.notes.append, **options)

    return run


@pytest.fixture(scope="session")
def saved(server, models, tmp_path_factory):
    """Fields for a job that takes the encoded prompt from a file, and so is quick."""
    config, folder = QUICK | {"skip_components": "transformer"}, tmp_path_factory.mktemp("saved")
    result = run_job(config, "a fox", negative_prompt="blur", server=server.url, output=folder)
    return {"skip_components": ["text_encoder", "vae"], "conditioning_path": result.path}


def latent(result):
    return load_file(result.path)["latent_tensor"]


def config_file(folder, fields):
    (folder / "worker.json").write_text(json.dumps(QUICK | fields))
    return folder / "worker.json"


def history(server):
    return set(server.request("/history"))


def conditioning_file(path, text, pooled):
    """Format 1, written by hand."""
    entries = [[{"tensor": "0"}, {"dict": {"pooled_output": {"tensor": "1"}}}]]
    header = {"quench.conditioning": json.dumps({"format_version": 1, "positive": entries})}
    save_file({"0": torch.randn(1, 9, text), "1": torch.randn(1, pooled)}, path, header)
    return {"skip_components": "text_encoder, vae", "conditioning_path": path}
