"""A Ray cluster on loopback that is named in the settings, for a module of tests, and checks of runs on it."""

import pytest
import torch

from comfyui_quench.parallel.cluster import start_head
from comfyui_quench.parallel.pool import POOL

from . import error, models
from .parallel import parallel, sample

# isort: split
import comfy.sample


def running_cluster():
    POOL.close()
    head, address = start_head()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QUENCH_RAY_ADDRESS", address)
        try:
            yield
            assert POOL.cluster.address == address
        finally:
            POOL.close()
            head.communicate()


def facts(model):
    return models.report(model)["parallel"]


def same(source, sizes, **options):
    """Returns the parallel MODEL, having checked it against one process."""
    model = parallel(source, **sizes)
    assert error(sample(model, **options), sample(source, **options)) < 1e-4
    assert all(worker["programs"] for worker in facts(model)["workers"])
    return model


def unequal_prompts(model, steps=2, **options):
    """The host cannot put these two passes in one batch."""
    rng = torch.Generator().manual_seed(7)
    prompts = [[[torch.randn(1, tokens, models.TEXT_DIM, generator=rng), {}]] for tokens in (37, 5)]
    noise = torch.randn(1, 16, *[1] * (model.model.latent_format.latent_dimensions - 2), 14, 18, generator=rng)
    return comfy.sample.sample(model, noise, steps, 3.0, "euler", "simple", *prompts, noise * 0, **options)
