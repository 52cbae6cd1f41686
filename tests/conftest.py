import os

import pyro
import pytest
import torch
from helpers import count_replays

from pyro_vae import datasets
from pyro_vae.training import plan

if "PYTEST_XDIST_WORKER" in os.environ:  # each has one core, also in the processes that it starts
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _fresh(request, monkeypatch):
    """Seed each test, and keep all but the CUDA tests on the CPU."""
    if "cuda" not in request.keywords:
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    elif not torch.cuda.is_available():
        pytest.skip("no GPU")
    pyro.set_rng_seed(0)
    pyro.clear_param_store()


@pytest.fixture(scope="session")
def digits():
    return datasets.mnist()[1]


@pytest.fixture
def replays(monkeypatch):
    """Capture even the shortest run, and list each replay on the CPU."""
    monkeypatch.setattr(plan, "CAPTURE_STEPS", 0)
    return count_replays(monkeypatch)
