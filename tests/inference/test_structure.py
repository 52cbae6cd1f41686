"""Subclasses that state a model of their own, against closed forms, exact sums and stock Pyro."""

import copy
import itertools
import math
import pickle

import pyro
import pyro.distributions as dist
import pytest
import torch
import zuko
from helpers import Student, captured_and_plain, fit, repeatably, rows, same_weights, shake, stop_at, tiny
from pyro import poutine
from pyro.infer import SVI, Trace_ELBO, TraceEnum_ELBO, TraceMeanField_ELBO, config_enumerate
from sample_data import LABELLED, TwoLevelVAE, people
from torch import nn
from torch.distributions import MultivariateNormal, constraints
from torch.testing import assert_close

from pyro_vae import VAE, export, plot
from pyro_vae.distributions import to_pyro
from pyro_vae.inference.tracer import Tracer
from pyro_vae.training.objectives import Objective

SMALL = {"shape": 6, "latent": 2, "net": ("mlp", {"hidden": (16,)})}
W, NOISE = torch.tensor([[1.0, 0.8], [0.5, 0.9], [-1.0, -0.6]]), 0.5
COVARIANCE = torch.eye(2) + 1  # of z = top + noise
MARGINAL = MultivariateNormal(W.sum(1) * 3, W @ COVARIANCE @ W.T + NOISE**2 * torch.eye(3))
POSTERIOR = (COVARIANCE.inverse() + W.T @ W / NOISE**2).inverse()


def true_z(x):
    return 3 + (x - MARGINAL.mean) @ W @ POSTERIOR / NOISE**2


class Chain(VAE):
    """top ~ N(3, 1), z ~ N(top, I), x ~ N(Wz, NOISE²), with the true posterior."""

    def __init__(self, **options):
        super().__init__(decoder="gaussian", shape=3, latent=2, **options)

    def model(self, x=None, y=None, *, n=1):
        with pyro.plate("batch", n if x is None else len(x)):
            top = pyro.sample("top", dist.Normal(3.0, 1.0))
            z = pyro.sample("z", dist.Normal(top[..., None].expand(*top.shape, 2), 1.0).to_event(1))
            mean = pyro.deterministic("mean", z @ W.T)
            return pyro.sample("x", dist.Normal(mean, NOISE).to_event(1), obs=x)

    def guide(self, x, y=None):
        with pyro.plate("batch", len(x)):
            z = pyro.sample("z", dist.MultivariateNormal(true_z(x), POSTERIOR))
            pyro.sample("top", dist.Normal((3 + z.sum(-1)) / 3, 3**-0.5))


class Unbroadcast(Chain):
    """Indexes from the left, which is silently wrong under an axis of draws."""

    def guide(self, x, y=None):
        with pyro.plate("batch", len(x)):
            z = pyro.sample("z", dist.MultivariateNormal(true_z(x), POSTERIOR))
            pyro.sample("top", dist.Normal((3 + (z * z.softmax(1) / z.softmax(-1)).sum(-1)) / 3, 3**-0.5))


class InnerPlates(Chain):
    """Other names, the rows on another axis, and cells in a plate of their own."""

    def model(self, x=None, y=None, *, n=1):
        with pyro.plate("data", n if x is None else len(x), dim=-2):
            top = pyro.sample("top", dist.Normal(3.0, 1.0))
            z = pyro.sample("z", dist.Normal(top[..., None].expand(*top.shape, 2), 1.0).to_event(1))
            with pyro.plate("cells", 3, dim=-1):
                pyro.sample("obs", dist.Normal(z.squeeze(-2) @ W.T, NOISE), obs=x)

    def guide(self, x):
        with pyro.plate("data", len(x), dim=-2):
            z = pyro.sample("z", dist.MultivariateNormal(true_z(x)[:, None], POSTERIOR))
            pyro.sample("top", dist.Normal((3 + z.sum(-1)) / 3, 3**-0.5))


@pytest.mark.parametrize("count", [1, 3, 50])
@pytest.mark.parametrize("kind", [Chain, Unbroadcast, InnerPlates])
def test_every_verb_meets_the_closed_form(kind, count):
    vae, x = kind(), MARGINAL.sample((count,))
    z = true_z(x)
    assert Tracer(vae).structure.broadcasts == (kind is not Unbroadcast)
    for samples in (1, 3):
        assert_close(vae.log_prob(x, samples), MARGINAL.log_prob(x), atol=1e-3, rtol=0)
    assert_close(vae.embed(x), torch.cat([z, (3 + z.sum(1, keepdim=True)) / 3], 1))
    assert_close(vae.reconstruct(x), z @ W.T)
    assert_close(vae.interpolate(x[0], x[-1], 3)[1], (z[0] + z[-1]) @ W.T / 2)
    drawn, means = vae.sample(20_000), vae.generate(20_000)
    assert_close(drawn.mean(0), MARGINAL.mean, atol=0.08, rtol=0)
    assert_close(drawn.T.cov(), MARGINAL.covariance_matrix, atol=0.02, rtol=0.04)
    assert_close(means.T.cov(), W @ COVARIANCE @ W.T, atol=0.02, rtol=0.04)


def test_the_report_splits_the_kl_by_site():
    x = MARGINAL.sample((40,))
    report = Chain().evaluate(x, 4000)
    z = true_z(x)
    top_mean, top_variance = (3 + z.sum(1)) / 3, 1 / 3 + POSTERIOR.sum() / 9
    top = -0.5 - math.log(1 / 3) / 2 + ((top_mean - 3).square().mean() + top_variance) / 2
    joint = torch.distributions.kl_divergence(
        MultivariateNormal(z, POSTERIOR), MultivariateNormal(torch.full((2,), 3.0), COVARIANCE)
    )
    assert report.kl_by_site == pytest.approx({"top": float(top), "z": float(joint.mean() - top)}, abs=0.02)
    assert report.kl == pytest.approx(sum(report.kl_by_site.values())) and report.latent == 3
    assert f"{report.kl_by_site['top']:.2f}" in repr(report)


def test_impute_gives_the_conditional_mean():
    class Blind(Chain):
        def guide(self, x, y=None):
            with pyro.plate("batch", len(x)):  # z is left to its prior
                pyro.sample("top", dist.Normal(3.0, 1.2))

    x = MARGINAL.mean + torch.tensor([[math.nan, 1.0, -1.5], [math.nan, -1, 0.5]])
    covariance, seen = MARGINAL.covariance_matrix, x[:, 1:] - MARGINAL.mean[1:]
    vae = Blind(missing=True)
    expected = MARGINAL.mean[0] + seen @ torch.linalg.solve(covariance[1:, 1:], covariance[0, 1:])
    assert_close(vae.impute(x, 100_000)[:, 0], expected, atol=0.03, rtol=0)
    exact = MultivariateNormal(torch.zeros(2), covariance[1:, 1:]).log_prob(seen)
    assert_close(vae.log_prob(x, 100_000), exact, atol=0.03, rtol=0)


class Everything(VAE):
    """A parameter, a factor, a scale, a mask and a label, as a Pyro tutorial would write them."""

    def __init__(self, penalty=0.1):
        super().__init__(**SMALL, classes=2)
        self.penalty, self.head = penalty, nn.Linear(2, 1)

    def model(self, x=None, y=None, *, n=1):
        pyro.module("everything", self)
        scale = pyro.param("prior.scale", torch.full((2,), 2.0), constraint=constraints.positive)
        x, one_hot, n = self.prepare(x, y, n)
        with pyro.plate("batch", n):
            with poutine.scale(scale=0.5):
                z = pyro.sample("z", dist.Laplace(0, scale).to_event(1))
            pyro.factor("penalty", -self.penalty * z.square().sum(-1))
            with poutine.mask(mask=y > 0):
                pyro.sample("label", dist.Bernoulli(logits=self.head(z).squeeze(-1)), obs=y.float())
            return pyro.sample("x", self.run_decoder(z, one_hot), obs=x)

    def guide(self, x, y):
        x, y, n = self.prepare(x, y)
        with pyro.plate("batch", n), poutine.scale(scale=0.5):
            q = self.encoder(x, y).base_dist
            pyro.sample("z", dist.Laplace(q.loc, q.scale).to_event(1))


def gradient(vae, loss):
    found = torch.autograd.grad(loss, list(vae.parameters()), materialize_grads=True)
    return torch.cat([grad.flatten() for grad in found])


def test_loss_and_gradients_equal_stock():
    vae = shake(Everything())
    vae.log_prob(LABELLED)
    objectives = (Objective(Tracer(vae), torch.ones(())), Trace_ELBO())
    ours, stock = (repeatably(elbo.differentiable_loss, vae.model, vae.guide, *LABELLED) for elbo in objectives)
    assert_close(ours, stock)
    assert_close(gradient(vae, ours), gradient(vae, stock), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("objective", ["elbo", "iwae"])
def test_a_hierarchys_gradient_has_the_plain_mean(objective):
    vae, x = shake(TwoLevelVAE(8, **SMALL)), rows(2).repeat(20_000, 1)
    ours = Objective(Tracer(vae), torch.ones(()), 3, objective == "iwae").differentiable_loss(vae.model, vae.guide, x)
    q = vae.encoder(x)
    z = q.rsample((3,))
    normal = TwoLevelVAE.model.__wrapped__.__globals__["normal"]
    top = normal(vae.up(z)).rsample()
    log_p = vae.decoder(z).log_prob(x) + normal(vae.down(top)).log_prob(z) + vae.prior().log_prob(top)
    log_weights = log_p - q.log_prob(z) - normal(vae.up(z)).log_prob(top)
    expected = gradient(vae, -(log_weights.mean(0) if objective == "elbo" else log_weights.logsumexp(0)).sum())
    assert (gradient(vae, ours) - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("objective", ["elbo", TraceMeanField_ELBO()], ids=["ours", "stock"])
def test_a_parameter_site_is_trained_saved_and_kept_apart(objective, tmp_path):
    vae, other = Everything(penalty=0.3), Everything()
    fit(vae, LABELLED, epochs=30, lr=0.05, objective=objective)
    other.log_prob(LABELLED)
    assert (vae.param("prior.scale") - 2).abs().min() > 0.2 and other.param("prior.scale").tolist() == [2, 2]
    assert not pyro.get_param_store().keys()
    expected = repeatably(vae.log_prob, LABELLED)
    for twin in (Everything.load(vae.save(tmp_path / "model")), copy.deepcopy(vae), pickle.loads(pickle.dumps(vae))):
        assert twin.penalty == 0.3 and torch.equal(repeatably(twin.log_prob, LABELLED), expected)
    with pytest.raises(ValueError, match=r"Everything\.load"):
        VAE.load(tmp_path / "model")


def test_stock_svi_trains_the_parameter_that_the_verbs_use():
    for vae in (Everything(), Everything()):
        svi = SVI(vae.model, vae.guide, pyro.optim.Adam({"lr": 0.05}), Trace_ELBO())
        for _ in range(10):
            svi.step(*LABELLED)
        assert torch.equal(vae.param("prior.scale"), pyro.param("prior.scale"))
        assert (vae.param("prior.scale") - 2).abs().min() > 0.1


def test_a_parameter_starts_from_real_rows():
    class Started(VAE):
        def model(self, x=None, y=None, *, n=1):
            pyro.param("start", lambda: x.max())
            return super().model(x, y, n=n)

    vae = Started(decoder="gaussian", **SMALL)
    fit(vae, torch.full((9, 6), 7.0))
    assert vae.param("start").item() == 7


def test_a_factor_inside_a_part_counts():
    class Penalised(Student):
        def forward(self):
            pyro.factor("penalty", torch.tensor(-2.0))
            return super().forward()

    plain, penalised = (repeatably(tiny, prior) for prior in (Student, Penalised))
    assert_close(repeatably(penalised.log_prob, rows()), repeatably(plain.log_prob, rows()) - 2)


def test_a_penalty_may_apply_in_training_alone_but_a_latent_may_not():
    def in_training(statement):
        class Sometimes(VAE):
            def model(self, x=None, y=None, *, n=1):
                with pyro.plate("batch", len(x)):
                    pyro.sample("x", self.decoder(pyro.sample("z", self.prior())), obs=x)
                    if self.training:
                        statement()

        return repeatably(Sometimes, **SMALL)

    plain, penalised = (in_training(lambda k=k: pyro.factor("penalty", torch.tensor(k))) for k in (0.0, -2.0))
    losses = [repeatably(fit, vae, rows()).train_loss[0] for vae in (plain, penalised)]
    assert losses[1] == pytest.approx(losses[0] + 2)
    with pytest.raises(ValueError, match=r"'temperature'.* come and go"):
        fit(in_training(draw), rows())


class Clusters(VAE):
    """A categorical and a Bernoulli latent, few enough to sum over."""

    capturable = True

    def __init__(self):
        super().__init__(**SMALL)
        self.q, self.cells = nn.Linear(6, 4), nn.Parameter(torch.randn(4, 6))

    def likelihood(self, cluster, flag):
        return dist.Bernoulli(logits=self.cells[cluster] + flag[..., None] * self.cells[3]).to_event(1)

    def model(self, x=None, y=None, *, n=1):
        with pyro.plate("batch", n if x is None else len(x)):
            cluster = pyro.sample("cluster", dist.Categorical(torch.ones(3)))
            flag = pyro.sample("flag", dist.Bernoulli(0.3))
            return pyro.sample("x", self.likelihood(cluster, flag), obs=x)

    def guide(self, x, y=None):
        with pyro.plate("batch", len(x)):
            pyro.sample("cluster", dist.Categorical(logits=self.q(x)[:, :3]))
            pyro.sample("flag", dist.Bernoulli(logits=self.q(x)[:, 3]))

    def tables(self, x):
        """log p(x, z) and log q(z|x) for each of the six values of z."""
        cluster, flag = torch.arange(6)[:, None] % 3, (torch.arange(6)[:, None] > 2).float()
        log_p = self.likelihood(cluster, flag).log_prob(x) + dist.Bernoulli(0.3).log_prob(flag) - math.log(3)
        logits = self.q(x)
        q = dist.Categorical(logits=logits[:, :3]), dist.Bernoulli(logits=logits[:, 3])
        return log_p, q[0].log_prob(cluster) + q[1].log_prob(flag)


@pytest.mark.parametrize("importance", [False, True])
def test_the_score_function_gradient_equals_the_exact_sum(importance):
    vae, x = Clusters(), rows(2)
    log_p, log_q = vae.tables(x)
    exact = 0
    for pair in map(list, itertools.product(range(6), repeat=2)):
        weights = (log_p - log_q)[pair]
        exact -= (
            log_q[pair].sum(0).exp() * (weights.logsumexp(0) - math.log(2) if importance else weights.mean(0))
        ).sum()
    ours = Objective(Tracer(vae), torch.ones(()), 2, importance).differentiable_loss(
        vae.model, vae.guide, x.repeat(400_000, 1)
    )
    assert ours.item() / 400_000 == pytest.approx(exact.item(), abs=0.03)
    assert_close(gradient(vae, ours) / 400_000, gradient(vae, exact), atol=0.015, rtol=0)


def test_discrete_latents_through_the_verbs():
    vae, x = Clusters(), rows(200)
    fit(vae, x, epochs=40, lr=0.05)
    with torch.no_grad():
        log_p, log_q = vae.tables(x)
        cluster, flag = vae.q(x)[:, :3].argmax(1), (vae.q(x)[:, 3] > 0).float()
    assert_close(vae.log_prob(x[:9], 20_000), log_p.logsumexp(0)[:9], atol=0.1, rtol=0)
    elbo = float((log_q.exp() * (log_p - log_q)).sum(0).mean())
    assert vae.evaluate(x, 500).elbo == pytest.approx(elbo, abs=0.02) and elbo > -3.7  # independent cells: −4.16
    assert_close(vae.embed(x), torch.stack([cluster, flag], 1))
    assert_close(vae.reconstruct(x), vae.likelihood(cluster, flag).mean)


@pytest.mark.parametrize("make", [lambda: TwoLevelVAE(8, **SMALL), Clusters], ids=["hierarchy", "discrete"])
def test_a_subclass_opts_in_to_the_replay(make, monkeypatch):
    captured_and_plain(make(), rows(48), monkeypatch)


def test_other_subclasses_run_their_python():
    class Counting(TwoLevelVAE):
        calls = 0

        def model(self, *arguments, **options):
            Counting.calls += self.training
            return super().model(*arguments, **options)

    fit(Counting(8, **SMALL), rows(), epochs=50, batch_size=8)
    assert Counting.calls == 250


def test_a_hierarchy_is_recorded_resumed_plotted_and_given_another_prior(tmp_path):
    x, make = rows(40, (1, 4, 4)), lambda: TwoLevelVAE(8, shape=(1, 4, 4), latent=1, net="mlp")
    whole, resumed = repeatably(make), make()
    repeatably(fit, whole, x, epochs=3)
    with pytest.raises(KeyboardInterrupt):
        repeatably(fit, repeatably(make), x, epochs=3, run_dir=tmp_path, callbacks=stop_at(1))
    fit(resumed, x, epochs=3, run_dir=tmp_path, resume=True)
    assert same_weights(resumed, whole) and (tmp_path / "manifold" / "0003.png").exists()
    assert plot.latent(whole, x).encode()

    other = whole.with_prior("mixture")
    fit(other, x, only="prior", epochs=20, lr=0.05)
    assert all(same_weights(getattr(other, name), getattr(whole, name)) for name in ("encoder", "up", "down"))
    assert other.prior.logits.std() > 0.01
    assert same_weights(TwoLevelVAE.load(other.save(tmp_path / "other")), other)


def test_a_constructors_modules_are_built_or_asked_for_again(tmp_path):
    class Preset(VAE):
        def __init__(self, head, *, df=3.0):
            super().__init__(Student(2, df), **SMALL)
            self.head = head

    path = shake(vae := Preset(nn.Linear(2, 2), df=9.0)).save(tmp_path / "model")
    with pytest.raises(ValueError, match=r"Preset\.load\(path, head=\.\.\.\)"):
        Preset.load(path)
    loaded = Preset.load(path, head=nn.Linear(2, 2))
    assert same_weights(loaded, vae) and loaded.prior.df == 9


def extended(in_model=lambda: None, in_guide=lambda: None):
    class Extended(VAE):
        def model(self, x=None, y=None, *, n=1):
            in_model()
            return super().model(x, y, n=n)

        def guide(self, x=None, y=None, *, n=1):
            in_guide()
            return super().guide(x, y, n=n)

    return Extended(**SMALL)


def draw():
    pyro.sample("temperature", dist.Normal(0.0, 1.0))


@pytest.mark.parametrize(
    ("sites", "message"),
    [
        ((draw, draw), "'temperature' is outside the plate"),
        ((lambda: pyro.factor("decay", torch.tensor(-1.0)),), "'decay' is outside the plate"),
        ((lambda: pyro.module("stranger", nn.Linear(1, 1)),), "stranger.*not the model's own"),
    ],
)
def test_what_cannot_be_right_is_refused_by_name(sites, message):
    vae = extended(*sites)
    for verb in (vae.fit, vae.evaluate, vae.log_prob):
        with pytest.raises(ValueError, match=message):
            verb(rows())


def test_other_refusals(tmp_path):
    class Misspelt(Chain):
        def guide(self, x, y=None):
            with pyro.plate("batch", len(x)):
                pyro.sample("Z", dist.Normal(x, 1).to_event(1))

    class NeedsX(Chain):
        def model(self, x):
            return super().model(x)

    vae = Chain()
    for call, message in [
        (lambda: Misspelt().log_prob(MARGINAL.mean), "'Z', which is no latent site"),
        (lambda: NeedsX().sample(1), "x=None"),
        (lambda: vae.with_prior("maf"), "does not call self.prior"),
        (lambda: fit(vae, MARGINAL.sample((9,)), only="prior"), "does not call self.prior"),
        (lambda: export.onnx(vae, tmp_path / "model"), "model and guide of Chain"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(AttributeError, match="subclass"):
        vae.guide = nn.Identity()


def test_export_takes_just_the_parts_that_a_subclass_leaves_alone(tmp_path):
    class Shifted(VAE):
        def model(self, x=None, y=None, *, n=1):
            with pyro.plate("batch", n if x is None else len(x)):
                z = pyro.sample("z", to_pyro(torch.distributions.Normal(torch.full((2,), 5.0), 1)).to_event(1))
                return pyro.sample("x", self.decoder(z), obs=x)

    vae = Shifted(**SMALL)
    assert all(export.onnx(vae, tmp_path / part, part).exists() for part in ("encoder", "decoder"))
    with pytest.raises(ValueError, match="Shifted"):
        export.onnx(vae, tmp_path / "generator", "generator")


@pytest.mark.parametrize("features", [3, 5, 13])
def test_a_plate_of_features_is_never_taken_for_the_rows(features):
    weights = torch.randn(features)

    class Factor(VAE):
        def model(self, x):
            columns, rows = pyro.plate("columns", features, dim=-1), pyro.plate("rows", len(x), dim=-2)
            with rows:
                z = pyro.sample("z", dist.Normal(0.0, 1.0))
            with rows, columns:
                pyro.sample("x", dist.Normal(z * weights, 1.0), obs=x)

        def guide(self, x):
            variance = 1 / (1 + weights @ weights)
            with pyro.plate("rows", len(x), dim=-2):
                pyro.sample("z", dist.Normal(variance * (x @ weights)[:, None], variance.sqrt()))

    exact = MultivariateNormal(torch.zeros(features), torch.eye(features) + weights.outer(weights))
    for count in (features, 4):
        x = exact.sample((count,))
        assert_close(Factor(decoder="gaussian", shape=features).log_prob(x, 2), exact.log_prob(x), atol=1e-3, rtol=0)


def with_factor(term):
    class Factored(VAE):
        def model(self, x=None, y=None, *, n=1):
            x, y, n = self.prepare(x, y, n)
            with pyro.plate("batch", n):
                z = pyro.sample("z", self.run_prior())
                pyro.factor("term", term(z))
                return pyro.sample("x", self.run_decoder(z), obs=x)

    return Factored(**SMALL, missing=True)


@pytest.mark.parametrize(
    "term",
    [
        lambda z: -(z.mean(-2, keepdim=True) - torch.randn_like(z).mean(-2, keepdim=True)).square().sum(-1),
        lambda z: -torch.cdist(z, z).mean(-1),
        lambda z: torch.tensor(-1 / z.shape[-2]),
    ],
    ids=["a random MMD", "pairs", "the batch's size"],
)
def test_a_score_that_depends_on_the_batch_is_refused(term):
    vae = with_factor(term)
    assert math.isfinite(fit(vae, rows()).train_loss[-1]) and vae.embed(rows()).shape == (40, 2)
    for verb, x in itertools.product((vae.log_prob, vae.evaluate, vae.anomaly, vae.impute), (rows(1), rows())):
        with pytest.raises(ValueError, match=r"'term'.*depends on the other rows"):
            verb(x)


def test_a_random_factor_of_one_row_is_not_taken_for_one_of_the_batch():
    assert with_factor(lambda z: -(z + torch.randn_like(z)).square().sum(-1)).log_prob(rows()).isfinite().all()


def test_enumeration_is_never_ignored_in_silence():
    class Summed(Clusters):
        def guide(self, x, y=None):
            config_enumerate(super().guide)(x)

    vae, x = Summed(), rows(8)
    with pytest.raises(ValueError, match=r"'cluster' asks for enumeration.*TraceEnum_ELBO"):
        fit(vae, x)
    log_p, log_q = vae.tables(x)
    exact = -(log_q.exp() * (log_p - log_q)).sum()
    assert vae.trainer(x, objective=TraceEnum_ELBO(max_plate_nesting=1)).step(x) == pytest.approx(exact.item(), 1e-4)
    with pytest.warns(UserWarning, match="'cluster' asks for enumeration") as caught:
        vae.log_prob(x)
    assert caught[0].filename == __file__


def test_a_constructor_sees_in_load_what_it_saw_at_first(tmp_path):
    calls = []

    class Open(VAE):
        def __init__(self, *parts, size=3, **options):
            calls.append((size, options))
            super().__init__(*parts, **options)
            self.head = nn.Linear(self.latent, size)

    vae = Open(zuko.flows.MAF(3), size=4, shape=6)
    assert same_weights(Open.load(vae.save(tmp_path / "model"), prior=zuko.flows.MAF(3)), vae)
    assert calls[:2] == [(4, {"shape": 6})] * 2 and calls[-1] == (4, {"shape": 6, "latent": 3})
    vae = Open.from_data(people(50), size=2).with_prior("maf")
    loaded = Open.load(vae.save(tmp_path / "table"))
    assert same_weights(loaded, vae) and loaded.config == vae.config and loaded.schema == vae.schema
    assert calls[-1][1]["layout"] == vae.schema.layout


def test_a_torch_optimizer_gets_the_parameter_sites_or_a_word():
    vae = Everything().initialize(LABELLED)
    optimizer = torch.optim.SGD(vae.parameters(), 0.1)
    vae.loss(*LABELLED).backward()
    optimizer.step()
    assert (vae.param("prior.scale") != 2).all()
    with pytest.warns(UserWarning, match="an optimizer that was made earlier lacks them"):
        Everything().loss(*LABELLED)


def test_impute_is_right_where_the_guide_is_far_off():
    class Lost(Chain):
        def guide(self, x, y=None):
            with pyro.plate("batch", len(x)):
                pyro.sample("top", dist.Normal(6.0, 0.1))

    x, covariance = MARGINAL.mean + torch.tensor([[math.nan, math.nan, 1.0]]), MARGINAL.covariance_matrix
    expected, vae = MARGINAL.mean[:2] + covariance[:2, 2] / covariance[2, 2], Lost(missing=True)
    assert_close(vae.impute(x, 20_000)[0, :2], expected, atol=0.05, rtol=0)
    assert_close(torch.cat(vae.impute(x, draws=3000))[:, :2].mean(0), expected, atol=0.1, rtol=0)
