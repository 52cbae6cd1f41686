"""Rebuild the package's copy of MNIST: python scripts/pack_mnist.py ROOT, for torchvision's folder ROOT."""

import sys
from pathlib import Path

import numpy as np
from torchvision.datasets import MNIST

parts = [MNIST(sys.argv[1], train=train, download=True) for train in (True, False)]
pixels = np.concatenate([part.data.flatten(1).numpy() for part in parts]) / 255
np.savez_compressed(
    Path(__file__).parents[1] / "pyro_vae" / "datasets" / "mnist.npz",
    bits=np.packbits(pixels > 0.5, axis=1),
    labels=np.concatenate([part.targets.numpy() for part in parts]).astype(np.uint8),
    credit="MNIST, by Yann LeCun, Corinna Cortes and Christopher J. C. Burges; thresholded at 0.5",
)
