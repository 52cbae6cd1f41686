"""The calls behind the stopped runs in `saved/`. They must resume for good, so never change one: add another."""

import numpy as np
import pandas as pd
import torch
from torch.utils.data import DataLoader

from pyro_vae import VAE

NET = ("resmlp", {"width": 8, "blocks": 1, "expansion": 1, "dropout": 0.3})
REAL = np.random.RandomState(0).standard_normal((60, 4)).cumsum(1)  # NumPy never changes this stream
BITS = torch.from_numpy(REAL > 0).float()


def table():
    """Rows set aside both for `val` and for the automatic early stop, and every choice left to the defaults."""
    vae = VAE(("maf", {"transforms": 2, "hidden_features": (4,)}), decoder="gaussian", shape=4, latent=2, net=NET)
    return vae, pd.DataFrame(100 + 10 * REAL), {"val": 0.1}


def loader():
    """Labels from a loader, `val` as data, and an optimizer of the caller's."""
    vae = VAE(shape=4, latent=2, net=NET, classes=3)
    pairs = list(zip(BITS, torch.arange(60) % 3, strict=True))
    options = {"val": (BITS[:9], torch.arange(9) % 3), "epochs": 8, "optimizer": torch.optim.Adam, "beta": 0.5}
    return vae, DataLoader(pairs, 16, shuffle=True), options


def mixture():
    """A part whose default has changed since."""
    return VAE(("mixture", {"components": 3}), shape=40, latent=2, net=NET), BITS.repeat(1, 10), {"epochs": 8}


RUNS = {"table": table, "loader": loader, "mixture": mixture}
