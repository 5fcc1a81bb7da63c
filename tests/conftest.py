import logging
import os
import tempfile
from pathlib import Path

# Before torch loads: small tensors on shared cores are many times slower with several threads.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("QUENCH_CACHE_DIR", str(Path(tempfile.gettempdir()) / "quench-test-cache"))

import pytest
import torch
from hypothesis import settings

import support.checkout  # noqa: F401

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no GPU")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call():
    """pytest listens to every logger, and with a listener on this one torch records each step of every trace."""
    logging.getLogger("torch.__trace").handlers.clear()
    return (yield)
