"""The calls behind the stopped runs in `saved/`. They must resume for good, so never change one: add another."""

import anndata
import numpy as np
import pandas as pd
import scipy.sparse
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


def frame():
    """A table through `from_data`, with text, dates, holes and a tie, and every choice of `fit` left open."""
    data = pd.DataFrame(
        {
            "size": np.where(REAL[:, 3] > 1.5, np.nan, REAL[:, 0].round(2)),
            "count": (3 * abs(REAL[:, 1])).astype("int64"),
            "twice": 2 * (3 * abs(REAL[:, 1])).astype("int64"),
            "side": np.where(REAL[:, 2] > 0, "left", "right"),
            "day": np.datetime64("2024-03-01", "us") + (9 * REAL[:, 3]).astype(int) * np.timedelta64(1, "D"),
        }
    ).astype({"side": object})
    decoder = ("table", {"width": 8, "components": 2})
    return VAE.from_data(data, prior=("mixture", {"components": 3}), decoder=decoder, net=NET), data, {"epochs": 12}


def photographs():
    """8-bit colour images, channels last, on a grid under the pyramid."""
    ramp = np.linspace(-1, 1, 16)
    waves = REAL[:20, None, None, :3] * ramp[:, None, None] + REAL[20:40, None, None, 1:] * ramp[:, None]
    data = (128 + 30 * waves).clip(0, 255).astype(np.uint8)
    parts = {"net": ("conv", {"width": 4}), "prior": ("pyramid", {"width": 4})}
    return VAE.from_data(data, latent=(2, 4, 4), **parts), data, {"epochs": 8}


def counts():
    """An AnnData whose batches have names."""
    x = scipy.sparse.csr_matrix(np.exp(np.tile(REAL, 2) / 2 + np.arange(8) / 4).astype(int))
    data = anndata.AnnData(x, var=pd.DataFrame(index=list("abcdefgh")))
    vae = VAE.from_data(data, prior=("mixture", {"components": 3}), net=NET, latent=2, classes=["ctrl", "stim"])
    return vae, (data, ["ctrl", "stim"] * 30), {"epochs": 8}


def plain_array():
    """Flat rows that get the `table` decoder, under a label and a learned prior."""
    parts = {"prior": ("maf", {"hidden_features": (4,)}), "decoder": ("table", {"width": 8, "components": 2})}
    return VAE.from_data(REAL, net=NET, classes=2, **parts), (REAL, np.arange(60) % 2), {"epochs": 8}


RUNS = {call.__name__: call for call in (table, loader, mixture, frame, photographs, counts, plain_array)}
