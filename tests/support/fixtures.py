"""Fixtures of the tests that run ComfyUI."""

import pytest
import torch

from .host import require_host
from .server import running


@pytest.fixture(autouse=True)
def as_the_host_runs_nodes():
    require_host()
    import comfy.model_management

    with torch.inference_mode():
        yield
        comfy.model_management.interrupt_current_processing(False)
        comfy.model_management.unload_all_models()


@pytest.fixture(scope="module")
def cluster():
    from .workers import running_cluster

    yield from running_cluster()


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """One server with the host's default settings, and the small Flux and its LoRA as tiny_flux.safetensors."""
    from .models import write_files

    base = tmp_path_factory.mktemp("server")
    write_files("flux", base / "models")
    with running(require_host(), base) as started:
        yield started
