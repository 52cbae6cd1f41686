"""The default image model beside a plain grid, and beside that grid's second stage. It needs timm.

    python benchmarks/outline.py FOLDER --epochs 4

FOLDER holds the gzipped IDX files of MNIST or Fashion-MNIST, or a folder `train` for `ImageFolder`. Of its training
images, 48,000 are trained on and the last 2,000 are held out.
"""

import argparse
import gzip
import math
from functools import partial
from pathlib import Path

import numpy as np
import pyro
import torch
from common import header, seconds
from frechet import Frechet
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from torch.nn.functional import normalize
from torchvision.datasets import ImageFolder

from pyro_vae import VAE, plot

COUNT = 1000  #: the images on each side of a distance


def read(folder):
    if (folder / "train").is_dir():
        files = ImageFolder(folder / "train")
        images, labels = zip(*(files[k] for k in np.random.default_rng(0).permutation(len(files))), strict=True)
        return torch.tensor(np.stack(images)).permute(0, 3, 1, 2), np.array(labels)
    images, labels = (
        np.frombuffer(gzip.decompress((folder / f"train-{name}-ubyte.gz").read_bytes()), np.uint8, offset=start)
        for name, start in (("images-idx3", 16), ("labels-idx1", 8))
    )
    return torch.tensor(images).reshape(-1, 1, 28, 28), labels


def fitted(name, build, **settings):
    """A model that an earlier run left in the folder is not trained again."""
    if not (path := options.out / f"{name}.safetensors").exists():
        pyro.set_rng_seed(0)
        vae = build()
        print(f"{name}: {seconds(lambda: vae.fit(train, progress=False, **settings)):.0f} s")
        vae.save(path)
    return VAE.load(path)


def accuracy(z):
    """Of a logistic regression on 200 labels, for three choices of those."""
    return np.mean([LogisticRegression(max_iter=500).fit(z[k::10], labels[k::10]).score(z, labels) for k in range(3)])


@torch.no_grad()
def midpoints(vae, images):
    """Those of `interpolate` between each image and the next, for all at once."""
    to_noise, halves = vae.eval().prior().transform, []
    for noise in to_noise(vae.embed(images)).split(vae.latent - vae.config.outline, 1):
        lengths, other = noise.norm(dim=1, keepdim=True), noise.roll(-1, 0)
        halves.append(normalize(normalize(noise) + normalize(other)) * (lengths + lengths.roll(-1, 0)) / 2)
    found = vae.decode(to_noise.inv(torch.cat(halves, 1)))
    torch.testing.assert_close(found[0], vae.interpolate(images[0], images[1], 3)[1], atol=0.5, rtol=0)
    return found


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("folder", type=Path)
parser.add_argument("--epochs", type=int, default=8, help="of the default model. The others get about the same time")
parser.add_argument("--alone", action="store_true", help="leave the others out")
parser.add_argument("--out", type=Path, default="runs/outline")
options = parser.parse_args()
header()
images, labels = read(options.folder)
train, test, labels = images[:48_000], images[-2000:], labels[-2000:]
default = fitted("default", lambda: VAE.from_data(train), epochs=options.epochs)
models = {"default": default}
if not options.alone:
    plain, half = partial(VAE.from_data, train, latent=default.config.grid), options.epochs // 2
    models["plain grid"] = fitted("plain grid", plain, epochs=round(1.25 * options.epochs))
    first = fitted("first stage", plain, epochs=half)
    models["two stages"] = fitted("two stages", lambda: first.with_prior("flow_matching"), only="prior", epochs=half)

distance, size = Frechet(test[:COUNT] / 255), default.config.outline
print(f"real images: distance {distance(test[COUNT:] / 255):.1f}")
print(f"{size} principal components: accuracy {accuracy(PCA(size).fit_transform(test.flatten(1) / 255)):.1%}")
for name, vae in models.items():
    drawn = vae.generate(COUNT)
    plot.grid(drawn[:48], 16).save(options.out / f"{name}.png")
    print(f"{name}: distance {distance(drawn / 255):.1f}")
    if name != "two stages":
        psnr = 10 * math.log10(255**2 / (vae.reconstruct(test[:500]) - test[:500]).square().mean())
        bits, right = vae.evaluate(test[:500], 1).bits_per_dim, accuracy(vae.embed(test, short=True))
        print(f"  {bits:.3f} bits, {psnr:.1f} dB, accuracy {right:.1%}")
print(f"the default's midpoints: distance {distance(midpoints(default, test[COUNT:]) / 255):.1f}")
