"""Parts' own losses, and penalties."""

import copy

import pytest
import torch
from helpers import OwnDecoder, OwnEncoder, captured_and_plain, fit, repeatably, rows, same_weights, stop_at, tiny
from pyro.infer import Trace_ELBO
from torch import nn
from torch.distributions import Bernoulli, Distribution, Independent
from torch.testing import assert_close

from pyro_vae import compare, plot, testing


class OnlyDraws(Distribution):
    def __init__(self, loc):
        super().__init__(loc.shape[:-1], loc.shape[-1:], validate_args=False)
        self.loc = loc

    def sample(self, shape=()):
        return self.loc.detach() + 0.1 * torch.randn_like(self.loc.expand(*shape, *self.loc.shape))


class Centre(nn.Module):
    """Learns the latents' mean by least squares, and has no density."""

    capturable = True

    def __init__(self, latent, context=0):
        super().__init__()
        self.loc = nn.Parameter(torch.full((max(1, context), latent), 3.0))

    def forward(self, y=None):
        return OnlyDraws(self.loc[0] if y is None else y @ self.loc)

    def loss(self, z, y=None):
        return (z - self(y).loc).square().sum(1)


def test_the_loss_trains_the_prior_and_leaves_the_rest_as_under_a_normal():
    sgd = {"optimizer": lambda weights: torch.optim.SGD(weights, lr=0.05), "epochs": 30}
    own, normal = (repeatably(tiny, prior) for prior in (Centre, "normal"))
    for vae in (own, normal):
        repeatably(fit, vae, rows(200), **sgd)
    assert_close(own.encoder.state_dict(), normal.encoder.state_dict(), atol=1e-4, rtol=1e-4)
    assert_close(own.prior.loc[0].detach(), own.embed(rows(200)).mean(0), atol=0.1, rtol=0)
    assert "no ELBO" in repr(own.history) and own.history.train_loss[-1] > normal.history.train_loss[-1]


@pytest.mark.parametrize("objective", ["elbo", "iwae"])
def test_a_conditioned_loss_gets_each_rows_y(objective):
    y = torch.arange(200) % 2
    data = (y[:, None].expand(-1, 6), y)
    vae = tiny(Centre, classes=2, conditioned="prior")
    fit(vae, data, epochs=60, lr=0.05, beta=0.1, objective=objective)
    assert vae.generate(50, 0).mean() < 0.1 and vae.generate(50, 1).mean() > 0.9


def test_figures_that_need_a_density_are_withheld(tmp_path):
    testing.check_prior(Centre)
    vae, x = tiny(Centre, missing=True), rows()
    fit(vae, x, val=0.2, run_dir=tmp_path)
    report = vae.evaluate(x)
    assert {report.elbo, report.elbo_se, report.log_likelihood, report.kl, report.kl_by_site, report.kl_by_latent} == {
        None
    }
    assert report.reconstruction < 0 and repr(report).count("no density") == 3
    for verb in (vae.log_prob, vae.impute):
        with pytest.raises(ValueError, match="needs the prior's density"):
            verb(x)
    assert plot.latent(vae, x).encode() and plot.manifold(vae, 3).encode()
    result = compare({"centre": {"prior": Centre}}, x, x, seeds=2, epochs=1, progress=False)
    assert repr(result).splitlines()[1].split()[:3] == ["centre", "-", "-"] and result.plot().encode()


def test_mistakes_are_named():
    class Averaged(Centre):
        def loss(self, z):
            return super().loss(z).mean()

    with pytest.raises(ValueError, match="one number for each"):
        tiny(Averaged)
    with pytest.raises(ValueError, match="loss of its own"):
        fit(tiny(Centre), rows(), objective=Trace_ELBO())


SGD = {"optimizer": lambda weights: torch.optim.SGD(weights, lr=0.1), "epochs": 1, "batch_size": 40, "warmup": 0}


def step_of(vae, x, **options):
    """What one step adds to the weights."""
    twin = copy.deepcopy(vae)
    repeatably(fit, twin, x, **{**SGD, "batch_size": len(x), **options})
    return torch.cat(
        [(a - b).flatten() for a, b in zip(twin.parameters(), vae.parameters(), strict=True)]
    ), twin.history


def gradient(vae, loss):
    found = torch.autograd.grad(loss, list(vae.parameters()), materialize_grads=True)
    return torch.cat([grad.flatten() for grad in found])


class Brighter(OwnDecoder):
    capturable = True

    def loss(self, likelihood, x):
        return 3 * (1 - likelihood.mean).sum(-1) - likelihood.log_prob(x)


class Narrower(OwnEncoder):
    capturable = True

    def loss(self, x):
        return 3 * self(x).variance.sum(-1)


def spread(vae, x, z):
    return 3 * z.var(0).sum()


@pytest.mark.parametrize("objective", ["elbo", "iwae"])
@pytest.mark.parametrize("name", ["decoder", "encoder", "penalty"])
def test_a_named_loss_adds_its_gradient_and_enters_no_figure(name, objective):
    plain, x = repeatably(tiny, encoder=OwnEncoder, decoder=OwnDecoder), rows(4).repeat(5000, 1)
    parts = {
        "encoder": Narrower if name == "encoder" else OwnEncoder,
        "decoder": Brighter if name == "decoder" else OwnDecoder,
    }
    vae = repeatably(tiny, **parts)
    ours, history = step_of(vae, x, objective=objective, penalty=spread if name == "penalty" else None)
    usual, expected = step_of(plain, x, objective=objective)
    assert (history.train_loss, history.kl) == (expected.train_loss, expected.kl) and history.is_elbo
    assert list(history.named_losses()) == [name] and name in repr(history)
    assert repeatably(vae.evaluate, x[:9]) == repeatably(plain.evaluate, x[:9])
    if name == "decoder" and objective == "iwae":  # it then lies inside the importance weights
        return
    z = vae.encoder(x).rsample()
    term = {
        "decoder": 3 * (1 - vae.decoder(z).mean).sum(1).mean(),
        "encoder": 3 * vae.encoder(x).variance.sum(1).mean(),
    }
    term = term.get(name, spread(vae, x, z))
    exact = gradient(vae, term)
    assert (ours - usual + 0.1 * exact).norm() < 0.005 * exact.norm()
    if name != "decoder":
        assert history.named_losses()[name][0] == pytest.approx(term.item(), rel=0.03)


def test_a_penalty_reaches_a_discrete_posterior():
    class Flags(OwnEncoder):
        def forward(self, x):
            return Independent(Bernoulli(logits=super().forward(x).mean), 1)

    class Coins(nn.Module):
        def forward(self):
            return Independent(Bernoulli(torch.full((2,), 0.5)), 1)

    vae = tiny(Coins(), Flags, OwnDecoder)
    fit(vae, rows(), epochs=150, lr=0.03, batch_size=8, penalty=lambda vae, x, z: 5 * z.mean())
    assert vae.encoder(rows()).mean.mean() < 0.25


def test_a_pyro_elbo_follows_the_decoders_loss():
    vae, x = tiny(encoder=OwnEncoder, decoder=Brighter), rows(4).repeat(5000, 1)
    ours, stock = (step_of(vae, x, objective=objective)[0] for objective in ("elbo", Trace_ELBO()))
    assert (ours - stock).norm() < 0.05 * ours.norm()


def test_named_losses_are_replayed_recorded_and_resumed(monkeypatch, tmp_path):
    def conditional(vae, x, z, y):
        return (z * y[:, :2]).mean()

    conditional.capturable = True
    captured_and_plain(tiny(classes=3), (rows(48), torch.arange(48) % 3), monkeypatch, penalty=conditional)
    captured_and_plain(tiny(encoder=Narrower, decoder=Brighter), rows(48), monkeypatch)
    whole, stopped, resumed = (repeatably(tiny, decoder=Brighter) for _ in range(3))
    repeatably(fit, whole, rows(), epochs=3, penalty=spread)
    with pytest.raises(KeyboardInterrupt):
        repeatably(fit, stopped, rows(), epochs=3, penalty=spread, run_dir=tmp_path, callbacks=stop_at(1))
    with pytest.raises(ValueError, match="penalty was spread and is None"):
        fit(resumed, rows(), epochs=3, run_dir=tmp_path, resume=True)
    fit(resumed, rows(), epochs=3, penalty=spread, run_dir=tmp_path, resume=True)
    assert same_weights(resumed, whole) and resumed.history.named_losses() == whole.history.named_losses()
    assert (tmp_path / "metrics.csv").read_text().splitlines()[0].endswith("skipped,decoder,penalty")


def test_mistakes_with_other_losses_are_named():
    class Summed(OwnDecoder):
        def loss(self, likelihood, x):
            return -likelihood.log_prob(x).sum()

    class Unrelated(OwnDecoder):
        def loss(self, x, reconstruction, weight):
            pass

    for call, message in [
        (lambda: fit(tiny(decoder=Summed), rows()), "decoder's loss must give one number for each row"),
        (lambda: tiny(decoder=Unrelated), "its method loss"),
        (lambda: fit(tiny(encoder=Narrower), rows(), objective=Trace_ELBO()), "encoder has a loss of its own"),
        (lambda: fit(tiny(), rows(), penalty=lambda vae, x, z: z.sum(1)), "one number for the whole batch"),
        (lambda: fit(tiny("maf"), rows(), penalty=spread, only="prior"), "penalty goes with"),
        (lambda: fit(tiny(), rows(), penalty=0.1), "must be a function"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()
