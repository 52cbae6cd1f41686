"""MNIST, which ships inside the package, and Fashion-MNIST.

MNIST is the work of Yann LeCun, Corinna Cortes and Christopher J. C. Burges. Fashion-MNIST is the work of
Han Xiao, Kashif Rasul and Roland Vollgraf.
"""

from importlib import resources
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from ..files import PathLike

__all__ = ["DynamicImages", "Images", "fashion_mnist", "mnist"]

Binarize = Literal["threshold", "dynamic"] | None
CACHE = "~/.cache/pyro_vae"


class Images(TensorDataset):
    """Images `x`, float and of shape `(n, 1, 28, 28)`, with their labels `y`."""

    def __init__(self, x: Tensor, y: Tensor):
        super().__init__(x, y)
        self.x, self.y = x, y


class DynamicImages(Images):
    """Images whose pixels are drawn anew at each reading, as 1 with the probabilities in `x`."""

    def __getitem__(self, index: Any) -> tuple[Tensor, Tensor]:
        return torch.bernoulli(self.x[index]), self.y[index]


def mnist(root: PathLike | None = None, binarize: Binarize = "threshold") -> tuple[Images, Images]:
    """The 60,000 training and 10,000 test digits.

    Args:
        root: torchvision's data folder, into which it downloads what is absent. With the default arguments
            the package's own copy is used. Otherwise `root` defaults to `~/.cache/pyro_vae`.
        binarize: `"threshold"` sets pixels above 0.5 to 1. `"dynamic"` draws the training pixels anew each
            epoch, and the test pixels once, the same in every process. `None` keeps grey levels from 0 to 1.
    """
    if root is not None or binarize != "threshold":
        return _read("MNIST", root, binarize)
    with resources.files(__name__).joinpath("mnist.npz").open("rb") as file, np.load(file) as packed:
        x = torch.from_numpy(np.unpackbits(packed["bits"], axis=1)).reshape(-1, 1, 28, 28)
        y = torch.from_numpy(packed["labels"]).long()
    return Images(x[:60_000].float(), y[:60_000]), Images(x[60_000:].float(), y[60_000:])


def fashion_mnist(root: PathLike | None = None, binarize: Binarize = "threshold") -> tuple[Images, Images]:
    """The 60,000 training and 10,000 test pictures of clothes, through torchvision. Arguments as `mnist`."""
    return _read("FashionMNIST", root, binarize)


def _read(name: str, root: PathLike | None, binarize: Binarize) -> tuple[Images, Images]:
    import torchvision  # it takes a second

    if binarize not in ("threshold", "dynamic", None):
        raise ValueError(f"binarize must be 'threshold', 'dynamic' or None, not {binarize!r}")
    source, root = getattr(torchvision.datasets, name), Path(root or CACHE).expanduser()
    try:
        train, test = (source(root, train=train, download=True) for train in (True, False))
    except (RuntimeError, OSError) as error:
        files = ", ".join(file for file, _ in source.resources)
        raise OSError(f"could not download {name}: put {files} into {root / name / 'raw'}") from error

    x, held = (part.data[:, None].float().div_(255) for part in (train, test))
    if binarize == "threshold":
        x, held = x.gt_(0.5), held.gt_(0.5)
    if binarize == "dynamic":
        # NumPy promises that this generator's stream never changes.
        noise = torch.from_numpy(np.random.RandomState(0).random_sample(held.shape))
        return DynamicImages(x, train.targets), Images((noise < held).float(), test.targets)
    return Images(x, train.targets), Images(held, test.targets)
