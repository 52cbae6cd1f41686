"""8-bit images, and latents on a grid."""

import itertools
import math

import numpy as np
import onnxruntime
import pytest
import torch
import zuko
from helpers import ENCODERS, NETS, PRIORS, SMALL, captured_and_plain, fit, repeatably, same_weights, shake, tiny
from PIL import ExifTags, Image
from sample_data import LIGHT, photos
from scipy import stats
from torch import nn
from torch.distributions import Independent, Normal
from torch.testing import assert_close
from torch.utils.data import DataLoader, Subset
from torchvision.datasets import ImageFolder
from torchvision.datasets.folder import default_loader
from torchvision.transforms import ToTensor

from pyro_vae import VAE, export, plot, priors, testing
from pyro_vae.data import Schema, open_rows
from pyro_vae.domains.images import ImageDomain
from pyro_vae.inference.tracer import Tracer


def test_a_grey_pixel_against_scipy():
    pixel = shake(tiny(decoder="pixels", shape=(1,)).decoder, 0.3)(torch.randn(5, 2))
    with torch.no_grad():
        found = pixel.log_prob(torch.arange(256.0)[:, None, None]).exp()
    loc, scale = (value.detach().flatten().double().numpy() for value in (pixel.loc, pixel.log_scale.exp()))
    edges = np.array([-np.inf, *np.arange(255) + 0.5, np.inf])[:, None]
    assert np.allclose(found, np.diff(stats.logistic.cdf(edges, loc, scale), axis=0), atol=1e-6, rtol=1e-3)


def test_a_colour_pixel_sums_to_one_and_its_draws_follow():
    pixel = shake(tiny(decoder="pixels", shape=(3, 1, 1)).decoder, 0.2)(torch.randn(2))
    levels = torch.arange(256.0)
    with torch.no_grad():
        slabs = (torch.cartesian_prod(red, levels, levels)[..., None, None] for red in levels.split(16))
        mass = torch.cat([pixel.log_prob(slab).exp() for slab in slabs]).reshape(256, 256, 256).double()
    assert mass.sum() == pytest.approx(1, abs=1e-4)
    drawn = pixel.sample((50_000,)).flatten(1)
    for first, second in itertools.combinations(range(3), 2):
        a, b = drawn[:, [first, second]].median(0).values.long()
        both = mass.sum(3 - first - second)[: a + 1, : b + 1].sum()
        assert ((drawn[:, first] <= a) & (drawn[:, second] <= b)).double().mean() == pytest.approx(
            float(both), abs=0.01
        )


def test_bits_per_dim():
    x = photos()
    vae = VAE.from_data(x, **LIGHT)
    report = vae.evaluate(x, 2)
    assert report.bits_per_dim == pytest.approx(-report.elbo / (16 * 20 * 3) / math.log(2)) and "bits per dim" in repr(
        report
    )
    assert VAE.from_data(x, decoder="gaussian", **LIGHT).evaluate(x, 2).bits_per_dim is None


def folder_of(x, path, **options):
    (path / "a").mkdir(parents=True, exist_ok=True)
    for k, image in enumerate(x):
        Image.fromarray(image).save(path / "a" / f"{k:02}.png")
    return ImageFolder(path, **options)


#: For each container: how to make it, whether it is channels-last, and its value of white.
HELD = {
    "tensor, first": (lambda x, _: torch.tensor(x).permute(0, 3, 1, 2), False, 255),
    "floats, last": (lambda x, _: x / 255, True, 1),
    "floats, first": (lambda x, _: torch.tensor(x).permute(0, 3, 1, 2) / 255, False, 1),
    "list of arrays": (lambda x, _: list(x), True, 255),
    "list of PIL": (lambda x, _: list(map(Image.fromarray, x)), True, 255),
    "PIL and labels": (lambda x, _: (list(map(Image.fromarray, x)), np.zeros(len(x))), True, 255),
    "ImageFolder": (folder_of, True, 255),
    "ToTensor": (lambda x, path: folder_of(x, path, transform=ToTensor()), False, 1),
    "loader of PIL": (lambda x, path: DataLoader(folder_of(x, path), 4), True, 255),
    "dicts": (lambda x, _: [{"image": Image.fromarray(image), "label": 0, "name": None} for image in x], True, 255),
    "loader of dicts": (lambda x, _: DataLoader([{"photo": image, "id": "a"} for image in x], 4), True, 255),
    "batches that are dicts": (
        lambda x, _: DataLoader(list(x), 4, collate_fn=lambda b: {"pixel_values": np.stack(b)}),
        True,
        255,
    ),
    "one dict": (lambda x, _: {"image": x, "label": np.zeros(len(x))}, True, 255),
}


@pytest.mark.parametrize("held", HELD)
def test_images_as_people_hold_them(held, tmp_path):
    x, (make, last, white) = photos(), HELD[held]
    data = make(x, tmp_path)
    plain, vae = (repeatably(VAE.from_data, rows, **LIGHT) for rows in (x, data))
    for model, rows in ((plain, x), (vae, data)):
        repeatably(fit, model, rows, batch_size=4)
    vae = VAE.load(vae.save(tmp_path / "model"))
    assert vae.config.decoder["name"] == "pixels" and same_weights(plain, vae)
    expected = plain.reconstruct(x) * white / 255
    assert_close(vae.reconstruct(data), expected if last else expected.permute(0, 3, 1, 2))
    assert vae.anomaly(data, cells=True).shape == vae.sample(12).shape == vae.reconstruct(data).shape
    assert vae.log_prob(vae.sample(2), 1).isfinite().all() and vae.embed(vae.generate(2)).isfinite().all()


def test_what_from_data_chooses():
    x = photos()
    cases = [
        (x[..., 0], "pixels"),
        (x[..., :1], "pixels"),
        (x > 99, "bernoulli"),
        (x / 100 - 1, "gaussian"),
        (x[:, :8, :8], "pixels"),
    ]
    for data, decoder in cases:
        vae = VAE.from_data(data)
        assert vae.config.decoder["name"] == decoder and vae.reconstruct(data).shape == data.shape
        assert vae.embed(data[0]).shape == (1, vae.latent)
    assert VAE.from_data(x, latent=5).embed(x).shape == (12, 5)
    assert Tracer(VAE.from_data(x)).open(x).x.dtype == np.uint8 and np.shares_memory(
        Tracer(VAE.from_data(x)).open(x).x, x
    )


def test_other_sizes_and_units_are_named(tmp_path):
    x, mixed = photos(), [*photos(), photos(size=(18, 18))[0]]
    for data in (mixed, list(map(Image.fromarray, mixed)), folder_of(mixed, tmp_path)):
        with pytest.raises(ValueError, match="Resize"):
            VAE.from_data(data)
    with pytest.raises(ValueError, match="multiply them by 255"):
        VAE.from_data(x, **LIGHT).embed(x / 255)
    with pytest.raises(ValueError, match="divide them by 255"):
        VAE.from_data(x / 255, **LIGHT).embed(x)


@pytest.mark.parametrize("size", [(16, 16), (28, 28), (37, 91), (256, 256)])
def test_any_size(size):
    x = photos(3, size)
    vae = VAE.from_data(x, **LIGHT)
    assert math.isfinite(fit(vae, x, epochs=1).train_loss[0]) and vae.sample(1).shape == x[:1].shape


def test_a_small_grid_on_a_large_image():
    x = photos(2, (256, 256))
    vae = VAE.from_data(x, latent=(12, 8, 8), **LIGHT | {"net": ("conv", {"width": 16})}).initialize(x)
    assert np.abs(vae.reconstruct(x).numpy() - x).mean() < np.abs(x - x.mean()).mean() / 3  # untrained, it is a codec


def test_the_default_learns_from_few_images():
    x, test = photos(40, channels=1), photos(9, channels=1)
    vae = VAE.from_data(x)
    fit(vae, x, epochs=100)
    assert (vae.reconstruct(test) - torch.tensor(test)).square().mean().sqrt() < 8 and vae.evaluate(
        test, 2
    ).bits_per_dim < 5.5


@pytest.mark.parametrize("grid", [(2, 4, 4), (1, 2, 6), (3, 3, 1)])
def test_the_pyramid_against_autograd(grid):
    prior = shake(tiny("pyramid", shape=(1, 8, 8), latent=grid).prior, 0.1).double()
    noise = torch.randn(math.prod(grid), dtype=torch.float64)
    transform = prior().transform
    with torch.no_grad():
        z = transform.inv(noise)
    assert_close(transform(z), noise)
    jacobian = torch.autograd.functional.jacobian(transform, z)
    assert_close(prior().log_prob(z), Normal(0.0, 1.0).log_prob(noise).sum() + jacobian.slogdet().logabsdet)


def test_no_draw_of_the_pyramid_runs_away():
    prior = shake(tiny("pyramid", shape=(1, 8, 8), latent=(10, 4, 4)).prior, 0.5)
    assert prior().sample((500,)).isfinite().all()


class OnGrid(nn.Module):
    def __init__(self, latent, grid):
        super().__init__()
        self.log_scale = nn.Parameter(torch.zeros(grid[0], 1, 1))
        self.grid = grid

    def forward(self):
        return Independent(Normal(0.0, self.log_scale.exp().expand(self.grid)), 3)


PARTS = (
    [{"prior": name} for name in PRIORS] + [{"encoder": name} for name in ENCODERS] + [{"net": name} for name in NETS]
)


@pytest.mark.parametrize("parts", [*PARTS, {"prior": OnGrid}, {"prior": zuko.flows.MAF}], ids=str)
def test_every_part_goes_with_a_grid(parts, tmp_path):
    x = torch.tensor(photos(6, (7, 8))).permute(0, 3, 1, 2).float()
    x[0, :, :2] = math.nan
    vae = tiny(**{"net": "conv", **parts}, decoder="pixels", shape=(3, 7, 8), latent=(3, 2, 2), missing=True, classes=2)
    data = x, torch.arange(6) % 2
    fit(vae, data)
    own = {kind: part for kind, part in parts.items() if not isinstance(part, str)}
    vae = VAE.load(vae.save(tmp_path / "model"), **own)
    assert (
        vae.config.grid == (3, 2, 2) and vae.log_prob(data, 2).isfinite().all() and vae.impute(data, 2).isfinite().all()
    )
    assert torch.equal(vae.decode(vae.embed(data).reshape(6, 3, 2, 2), 0), vae.decode(vae.embed(data), 0))
    assert vae.sample(2, 1).shape == vae.impute(data, 2, draws=2)[0][:2].shape == (2, 3, 7, 8)


def test_a_vector_of_latents_gets_channels_that_are_independent():
    x = photos()
    vae = shake(VAE.from_data(x, latent=5).initialize(x), 0.01)
    likelihood, value = vae.decoder(torch.randn(5)), vae.schema.to_tensor(x)[0]
    redder = value.index_fill(0, torch.tensor(0), 255)
    assert torch.equal(likelihood.surprise(value)[1:], likelihood.surprise(redder)[1:])
    assert VAE.from_data(x).config.decoder["options"]["linked"]
    testing.check_decoder(("pixels", {"linked": False}), shape=(3, 1, 1))


def test_grid_priors_pass_the_check():
    for prior in (OnGrid, ("pyramid", SMALL["pyramid"])):
        testing.check_prior(prior, (1, 2, 2))
    testing.check_prior(("flow_matching", {"width": 4, "steps": 1}), (3, 7, 7))


def test_flow_matching_learns_a_grid():
    """All cells of a channel share a level, so a prior that ignored their neighbours would fail."""
    prior = tiny(("flow_matching", {"width": 16}), shape=(1, 8, 8), latent=(3, 7, 7)).prior
    optimizer = torch.optim.Adam(prior.parameters(), 0.005)
    for step in range(300):
        optimizer.param_groups[0]["lr"] = 0.005 * (1 - step / 300)
        optimizer.zero_grad()
        prior.loss((0.9 * torch.randn(32, 3, 1) + 0.436 * torch.randn(32, 3, 49)).flatten(1)).mean().backward()
        optimizer.step()
    drawn = prior().sample((300,)).reshape(300, 3, 49)
    assert_close(drawn.mean(2).std(0), torch.full((3,), 0.9), atol=0.25, rtol=0)  # independent cells would give 0.14
    assert_close(drawn.std(2).mean(0), torch.full((3,), 0.436), atol=0.12, rtol=0)


@pytest.mark.parametrize("prior", ["pyramid", "flow_matching"])
def test_the_replay_equals_the_plain_step(prior, monkeypatch):
    x = photos(32)
    vae = VAE.from_data(x, **LIGHT | {"prior": (prior, SMALL[prior])}, classes=2, conditioned=("prior", "decoder"))
    data = x, np.arange(32) % 2
    captured_and_plain(
        shake(vae.initialize(data), 0.01), data, monkeypatch, rtol=2e-3, epochs=1, precision="float32", lr_scale=1e-3
    )


def test_recording_plots_export_and_another_prior(tmp_path):
    x = photos(24)
    vae = VAE.from_data(x, **LIGHT)
    fit(vae, x, epochs=30, run_dir=tmp_path / "run")
    assert (tmp_path / "run/samples/0030.png").exists()
    pictures = [
        plot.grid(vae.sample(4)),
        plot.interpolation(vae, x[0], x[1]),
        plot.latent(vae, x),
        plot.traversal(vae, x[0], 2),
    ]
    assert all(picture.encode().startswith(b"\x89PNG") for picture in pictures)
    z, rows = vae.embed(x), vae.schema.to_tensor(x)
    for part, given, expected in [("encoder", rows, z), ("decoder", z, vae.schema.to_tensor(vae.decode(z)))]:
        session = onnxruntime.InferenceSession(export.onnx(vae, tmp_path / "part.onnx", part))
        assert np.allclose(session.run(None, {"input": given.numpy()})[0], expected, atol=0.02)
    assert export.explorer(vae, tmp_path / "page.html", x).exists()

    other = vae.with_prior(("flow_matching", {"width": 8, "steps": 1}))
    fit(other, x, only="prior")
    assert other.sample(2).shape == x[:2].shape and other.evaluate(x).bits_per_dim == pytest.approx(
        vae.evaluate(x, 1).bits_per_dim, rel=0.1
    )
    assert same_weights(other.decoder, vae.decoder)
    for model in (vae, other):
        assert export.onnx(model, tmp_path / "part.onnx", "generator").exists()


@pytest.mark.parametrize("mode", ["I;16", "I;16B", "I;16L"])
def test_sixteen_bits_in_any_order_of_bytes(mode, tmp_path):
    values = photos(4, channels=1)[..., 0].astype(np.uint16) * 257
    (tmp_path / "class").mkdir()
    for k, image in enumerate(values):
        raw = image.astype(">u2" if mode == "I;16B" else "<u2").tobytes()
        Image.frombytes(mode, image.shape[::-1], raw).save(tmp_path / "class" / f"{k}.tiff")
    opened = [Image.open(path) for path in sorted(tmp_path.glob("class/*"))]
    vae = VAE.from_data(opened, **LIGHT)
    assert np.array_equal(Tracer(vae).open(opened).head(4).x, values)
    folder = ImageFolder(tmp_path, ToTensor())
    assert np.array_equal(Tracer(VAE.from_data(folder, **LIGHT)).open(folder).head(4).x[:, 0], values // 257)


def test_a_photograph_is_turned_as_its_tag_says(tmp_path):
    (tmp_path / "class").mkdir()
    tags = Image.Exif()
    tags[ExifTags.Base.Orientation] = 6  # the camera lay on its side
    for k, image in enumerate(photos(4)):
        Image.fromarray(np.rot90(image)).save(tmp_path / "class" / f"{k}.png", exif=tags)
    opened, folder = [Image.open(path) for path in sorted(tmp_path.glob("class/*"))], ImageFolder(tmp_path, ToTensor())
    for data in (opened, ImageFolder(tmp_path), folder, Subset(folder, range(4)), DataLoader(folder, 2)):
        found = Tracer(VAE.from_data(data, **LIGHT)).open(data).head(4).x
        assert np.array_equal(found.permute(0, 2, 3, 1), photos(4))
    assert folder.loader is default_loader


def test_a_truncated_file_is_named(tmp_path):
    (tmp_path / "class").mkdir()
    paths = [tmp_path / "class" / f"photo{k}.jpg" for k in range(3)]
    for path, image in zip(paths, photos(3, (64, 64)), strict=True):
        Image.fromarray(image).save(path)
    paths[1].write_bytes(paths[1].read_bytes()[:-200])
    for data in (ImageFolder(tmp_path), list(map(Image.open, paths))):
        with pytest.raises(OSError, match=r"photo1\.jpg.*truncated"):
            VAE.from_data(data)


@pytest.mark.parametrize(
    ("trained", "given"), [(lambda x: x / 127.5 - 1, lambda x: x), (lambda x: x + 0.5, lambda x: x / 255)]
)
def test_real_valued_images_in_other_units_are_refused(trained, given):
    x = photos().astype(np.float32)
    vae = VAE.from_data(trained(x), **LIGHT)
    fit(vae, trained(x), epochs=1)
    assert vae.config.decoder["name"] == "gaussian" and vae.log_prob(trained(x[:1]), 1).isfinite().all()
    for verb in (vae.embed, vae.reconstruct, vae.log_prob, vae.evaluate):
        with pytest.raises(ValueError, match="same units"):
            verb(given(x))


@pytest.mark.parametrize("white", [1, 255])
def test_images_from_minus_one_to_one_get_the_right_cure(white):
    with pytest.raises(ValueError, match=r"negative values.*\(x \+ 1\)"):
        VAE.from_data(photos() / (255 // white), **LIGHT).embed(photos() / 127.5 - 1)


def test_large_images_get_a_grid_within_the_limit():
    for size in [(1024, 1024), (1200, 1600), (300, 4000)]:
        layout = ImageDomain((*size, 3), channels_last=True)
        _, latent = layout.defaults(open_rows(photos(1, size), Schema((3, *size), layout=layout)), {})["latent"]
        assert 2**14 < math.prod(latent) <= 2**16 and priors.Pyramid(math.prod(latent), 2, grid=latent).levels


@pytest.mark.parametrize(
    "other", [np.ones((12, 5)), np.linspace(0, 1, 12), photos(), [[1, 2]] * 12], ids=lambda v: np.shape(v).__repr__()
)
def test_no_values_of_a_dict_are_dropped_in_silence(other):
    items = [{"image": image, "protein": values} for image, values in zip(photos(), other, strict=True)]
    for data in ({"image": photos(), "protein": other}, items):
        with pytest.raises(ValueError, match="'protein' too"):
            VAE.from_data(data)
    assert VAE.from_data({"image": photos(), "id": np.arange(12), "file": ["a"] * 12}, **LIGHT).shape == (3, 16, 20)
