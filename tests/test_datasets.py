"""The built-in data."""

import struct

import pytest
import torch
import torchvision
from helpers import fit, tiny
from torch.utils import data as td

from pyro_vae import datasets


def test_the_packaged_mnist():
    train, test = datasets.mnist()
    assert train.x.shape == (60_000, 1, 28, 28) and test.x.dtype == torch.float32
    assert train.y[:5].tolist() == [5, 0, 4, 1, 9]
    assert test.y.bincount().tolist() == [980, 1135, 1032, 1010, 982, 892, 958, 1028, 974, 1009]
    assert test.x.unique().tolist() == [0, 1] and train.x.count_nonzero() == 6_221_431
    ones = test.x[test.y == 1].mean((0, 1))
    assert ones[:, 14].sum() > 2 * ones[14].sum()  # upright


def test_dynamic_binarisation(tmp_path):
    raw = tmp_path / "FashionMNIST" / "raw"
    raw.mkdir(parents=True)
    for part in ("train", "t10k"):
        (raw / f"{part}-images-idx3-ubyte").write_bytes(struct.pack(">4i", 2051, 8, 28, 28) + b"\x40" * 8 * 784)
        (raw / f"{part}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 2049, 8) + bytes(8))
    assert datasets.fashion_mnist(tmp_path, None)[0].x.unique().tolist() == pytest.approx([64 / 255])
    train, test = datasets.fashion_mnist(tmp_path, "dynamic")
    assert torch.equal(test.x, datasets.fashion_mnist(tmp_path, "dynamic")[1].x)

    vae, seen = tiny(shape=(1, 28, 28)), []
    vae.encoder.register_forward_pre_hook(lambda module, inputs: seen.extend(inputs[: module.training]))
    fit(vae, td.Subset(train, range(6)), val=0.3)
    assert seen[0].unique().tolist() == [0, 1] and not torch.equal(seen[0].sum(0), seen[1].sum(0))
    assert [float(seen[0].mean()), float(test.x.mean())] == pytest.approx([0.25, 0.25], abs=0.03)


def test_a_failed_download_says_what_to_put_where(tmp_path, monkeypatch):
    def offline(self):
        raise RuntimeError("no network")

    monkeypatch.setattr(torchvision.datasets.MNIST, "download", offline)
    with pytest.raises(OSError, match=r"train-images-idx3-ubyte\.gz.*MNIST.raw"):
        datasets.mnist(tmp_path)
