"""Every registered part, alone and in combination, and the ways of giving one."""

import copy

import pytest
import torch
import zuko
from helpers import (
    DECODERS,
    ENCODERS,
    NETS,
    PRIORS,
    OwnDecoder,
    OwnEncoder,
    Student,
    fit,
    repeatably,
    rows,
    same_weights,
    shake,
    suits,
    tiny,
)
from torch import nn

from pyro_vae import VAE, nets, priors, register_net, register_prior, registry


def exercise(vae, x, path, y=None):
    data = x if y is None else (x, y)
    before = copy.deepcopy(vae)
    assert torch.tensor(fit(vae, data).train_loss).isfinite().all()
    assert not same_weights(vae, before)
    report = vae.evaluate(data, samples=200)
    x_in, y_in, _ = vae.prepare(x, y)
    with torch.no_grad():  # the ELBO by hand, from the parts
        q = vae.run_encoder(x_in, y_in)
        z = q((200,))
        p = vae.run_decoder(z, y_in)
        cells = p.base_dist.log_prob(x.nan_to_num()) * ~x.isnan() if vae.missing else p.log_prob(x)[..., None]
        draws = cells.flatten(2).sum(2) + vae.run_prior(y_in).log_prob(z) - q.log_prob(z)
    error = (draws.var(0).mean() / len(x) / 100).sqrt()
    assert report.elbo == pytest.approx(draws.mean().item(), abs=6 * error.item())
    first = None if y is None else y[0]
    for result in (vae.generate(3, first), vae.sample(3, first), vae.reconstruct(data)[:3]):
        assert result.shape == (3, *vae.shape) and result.isfinite().all()
    loaded = VAE.load(vae.save(path / "model.safetensors"))
    assert torch.equal(repeatably(vae.log_prob, data, 3), repeatably(loaded.log_prob, data, 3))


@pytest.mark.parametrize("encoder", list(ENCODERS))
@pytest.mark.parametrize("prior", list(PRIORS))
def test_every_prior_with_every_encoder(prior, encoder, tmp_path):
    exercise(tiny(prior, encoder, latent=3), rows(), tmp_path)


@pytest.mark.parametrize("shape", [(3, 9, 5), (4, 7)])
@pytest.mark.parametrize("net", list(NETS))
@pytest.mark.parametrize("decoder", [name for name in DECODERS if suits(name, (3, 9, 5))])
def test_every_decoder_with_every_net(decoder, net, shape, tmp_path):
    exercise(tiny(decoder=decoder, net=net, shape=shape), rows(12, shape, decoder), tmp_path)


@pytest.mark.parametrize("shape", [(6,), (5, 4)])
@pytest.mark.parametrize("kind", ["classes", "context"])
@pytest.mark.parametrize("prior", list(PRIORS))
def test_every_prior_with_conditions_and_missing_cells(prior, kind, shape, tmp_path):
    x = rows(20, shape)
    x[::3, 1] = torch.nan
    y = torch.arange(20) % 3 if kind == "classes" else 1e6 * torch.randn(20, 3)
    exercise(tiny(prior, shape=shape, missing=True, **{kind: 3}), x, tmp_path, y)


@pytest.mark.parametrize("make", [zuko.flows.NSF, zuko.mixtures.GMM, Student])
def test_a_prior_as_a_class_or_an_instance(make, tmp_path):
    for spec, latent in ((make, 3), (make(3), None)):
        vae = tiny(spec, latent=latent)
        fit(vae, rows())
        assert vae.latent == 3 and vae.generate(2).isfinite().all()
        path = vae.save(tmp_path / "model")
        with pytest.raises(ValueError, match=r"VAE.load\(path, prior=\.\.\.\)"):
            VAE.load(path)
        assert same_weights(VAE.load(path, prior=make(3)), vae)


def test_own_flat_pair_trains_on_images(digits):
    vae = VAE(encoder=OwnEncoder((784,), 5), decoder=OwnDecoder(5, (784,)), shape=(784,))
    history = fit(vae, digits.x[:1000].double(), epochs=5)
    assert vae.latent == 5 and history.train_loss[-1] < history.train_loss[0] - 50
    assert -vae.evaluate(digits.x[:1000], 5).elbo < history.train_loss[-2]


def test_a_zuko_flow_as_encoder():
    vae = tiny(encoder=zuko.flows.MAF(2, context=6), latent=None)
    assert torch.tensor(fit(vae, rows()).train_loss).isfinite().all()
    assert vae.embed(rows()).shape == (40, 2)


def test_registered_names_save_with_their_options(tmp_path, monkeypatch):
    for names in (registry.PRIORS, registry.NETS):
        monkeypatch.setitem(names, "own", None)  # so that it is removed afterwards
    register_prior("own")(Student)
    register_net("own")(lambda a, b, pad=(0,): nn.Linear(a[0], (b + pad)[0]))
    path = tiny(("own", {"df": 7.0}), net="own").save(tmp_path / "model")
    assert VAE.load(path).prior.df == 7.0
    del registry.PRIORS["own"]
    with pytest.raises(ValueError, match=r"register_prior\('own'\)"):
        VAE.load(path)
    registry.PRIORS["own"] = Student


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prior": "flow"}, "unknown prior 'flow'.*normal, maf"),
        ({"prior": ("maf", {"layers": 2})}, "unknown option 'layers'.*transforms"),
        ({"prior": zuko.flows.MAF(3), "latent": 2}, "prior gives.*event shape"),
        ({"encoder": OwnEncoder((6,), 3), "prior": zuko.flows.MAF(2), "shape": (6,)}, "encoder gives"),
        ({"encoder": OwnEncoder((5,)), "shape": (6,)}, "encoder does not fit"),
        ({"decoder": OwnDecoder(2, (5,)), "shape": (6,)}, "decoder gives"),
        ({"decoder": nn.Linear(2, 6), "shape": (6,)}, "must return a distribution"),
        ({"net": nn.Linear(2, 2)}, "net must be a name"),
        ({"net": "conv", "shape": (6,)}, "net='conv' needs"),
        ({"shape": (32, 32, 3)}, r"channels-last: use shape=\(3, 32, 32\)"),
        ({"latent": 0}, "latent"),
        ({"shape": (0, 3)}, "shape"),
        ({"prior": "vamp", "classes": 2, "context": 2}, "not both"),
        ({"encoder": "full", "latent": 100_000}, "latent must be .* to 4,096"),
        ({"encoder": "full", "latent": 1000}, "to 512"),
        ({"net": ("mlp", {"hidden": (10**8,)})}, "limit is 1,000,000,000"),
    ],
)
def test_bad_models_are_refused(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        VAE(**arguments)


def test_built_in_names_are_kept():
    with pytest.raises(ValueError, match="built-in"):
        register_prior("maf")


def test_defaults_suit_the_shape():
    table = VAE(decoder="gaussian", shape=(13,))
    assert table.latent <= 13 and sum(p.numel() for p in table.parameters()) < 50_000
    assert isinstance(VAE(shape=(3, 64, 64)).decoder.net, nets.Conv)


def test_maf_with_one_latent_is_more_than_a_gaussian():
    log_prob = shake(priors.MAF(1), 1)().log_prob(torch.linspace(-2, 2, 9)[:, None])
    assert log_prob.diff(n=3).abs().max() > 0.1  # a parabola has no third difference


def test_iaf_runs_each_network_once():
    vae, calls = tiny(encoder="iaf", latent=5), []
    for transform in vae.encoder.transform.transforms:
        transform.hyper.register_forward_hook(lambda network, *_: calls.extend([1] * network.training))
    fit(vae, rows(), epochs=1, callbacks=lambda *_: calls.append("end"))
    assert calls.index("end") == 2


def test_vamp_borrows_the_encoder():
    vae = tiny("vamp")
    assert not set(vae.prior.parameters()) & set(vae.encoder.parameters())
    for twin in (copy.deepcopy(vae), vae.with_prior("vamp")):
        assert twin.prior.encoder.encoder is twin.encoder is not vae.encoder


@pytest.mark.parametrize("prior", ["nsf", "mixture", "vamp"])
def test_only_the_prior_trains(prior):
    vae, x = tiny(encoder="iaf"), rows(200)
    fit(vae, x, epochs=20, lr=0.02, beta=0.2)
    twin = vae.with_prior(prior)
    history = fit(twin, x, only="prior", epochs=40, lr=0.02)
    assert same_weights(twin.encoder, vae.encoder) and same_weights(twin.decoder, vae.decoder)
    assert twin.evaluate(x).elbo > vae.evaluate(x).elbo + 0.05
    assert history.train_loss[-1] == pytest.approx(-twin.evaluate(x).elbo, abs=0.3)


def test_annotations_may_name_what_only_a_type_checker_imports():
    def prior(latent: Count, df: Degrees = 3.0):  # noqa: F821
        return Student(latent, df)

    assert tiny(prior).prior.df == 3
