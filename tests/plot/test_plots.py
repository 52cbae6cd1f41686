"""Pictures."""

import io

import numpy as np
import pytest
import torch
from helpers import Student, fit, rows, shake, tiny
from PIL import Image
from scipy import stats
from torch import nn
from torch.distributions import Normal
from torch.testing import assert_close

from pyro_vae import VAE, plot
from pyro_vae.plot.sheets import plane


class FirstAndThird(nn.Module):
    """Of three latents, the first and the third are two cells of a 2 by 2 image, and the second is unused."""

    def forward(self, value):
        if value.shape[-1] == 3:
            return torch.distributions.Independent(Normal(value[..., [0, 2, 0, 2]].unflatten(-1, (2, 2)), 0.1), 2)
        loc = torch.stack([value[..., 0, 0], 0 * value[..., 0, 0], value[..., 0, 1]], -1)
        return torch.distributions.Independent(Normal(loc, torch.tensor([0.5, 1, 0.1])), 1)


def test_a_traversal_varies_each_active_latent():
    vae = VAE("normal", FirstAndThird(), FirstAndThird(), shape=(2, 2), latent=3)
    image = plot.traversal(vae, torch.zeros(2, 2), 5).image
    tiles = np.asarray(image.resize((20, 8), 0)).reshape(2, 4, 5, 4)[:, 1, :, 1:3].astype(int)
    assert (np.diff(tiles[0, :, 1]) > 0).all() and (np.diff(tiles[1, :, 0]) > 0).all()
    assert np.ptp(tiles[0, :, 0]) == np.ptp(tiles[1, :, 1]) == 0
    table = tiny(decoder="gaussian", classes=2)
    fit(table, (rows(200, decoder="gaussian"), torch.arange(200) % 2), epochs=20, lr=0.02)
    assert plot.traversal(table, (torch.zeros(6), 1)).encode()


@pytest.mark.parametrize("shape", [(5,), (3, 4, 5), (4, 5)])
def test_every_plot_shows_and_saves(shape, tmp_path):
    vae, x = tiny(Student, decoder="gaussian", shape=shape), rows(20, shape, "gaussian")
    history = fit(vae, x, val=0.2)
    pictures = [
        plot.grid(vae.generate(5)),
        plot.reconstructions(vae, x),
        plot.manifold(vae, 4),
        plot.interpolation(vae, x[0], x[1]),
    ]
    if len(shape) == 1:
        pictures += [plot.history(history), plot.latent(vae, x), plot.marginals(vae, x)]
    for picture in pictures:
        assert np.ptp(np.asarray(Image.open(io.BytesIO(picture._repr_png_())).convert("L"))) > 10
    assert pictures[0].save(tmp_path / "picture.pdf").read_bytes().startswith(b"%PDF")


def test_a_grid_holds_the_pixels_in_order():
    images = torch.rand(3, 1, 300, 200)
    sheet = torch.tensor(np.asarray(plot.grid(images, 2).image)) / 255
    for image, (top, left) in zip(images, [(1, 1), (1, 203), (303, 1)], strict=True):
        assert_close(sheet[top : top + 300, left : left + 200], image[0], atol=0.002, rtol=0)


def test_the_plane_is_even_in_the_priors_probability():
    levels = (np.arange(4) + 0.5) / 4
    grid = lambda ticks: torch.tensor([[a, b] for b in ticks[::-1] for a in ticks]).float()  # noqa: E731
    normal = grid(stats.norm.ppf(levels))
    assert_close(plane(tiny(), 4), normal)
    assert_close(plane(tiny(Student), 4), grid(stats.t.ppf(levels, 4)), atol=0.06, rtol=0)
    flow = shake(tiny("maf"))
    assert_close(flow.prior().transform(plane(flow, 4)), normal)


@pytest.mark.parametrize("latent", [1, 2, 5])
def test_latent_shows_each_row_with_its_label_as_text(latent):
    vae, names = tiny("maf", latent=latent), ["$\\broken{$", "_hidden"]
    picture = plot.latent(vae, (rows(), names * 20))
    axes = picture.figure.axes[0]
    assert picture.encode() and len(axes.get_legend().get_texts()) == 2
    points = axes.collections[-1]
    assert len(points.get_offsets()) == 40 and len(np.unique(points.get_facecolors()[::2], axis=0)) == 1
    if latent == 2:
        assert np.allclose(points.get_offsets(), vae.embed(rows()))
