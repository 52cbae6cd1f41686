import math

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from helpers import fit, shake
from sample_data import STEPS, waves
from torch import nn
from torch.distributions import Independent, MultivariateNormal, Normal
from torch.testing import assert_close

from pyro_vae import VAE, testing
from pyro_vae.domains.series.smoother import Smoother
from pyro_vae.inference.tracer import Tracer

WAVES, SMALL = STEPS["series"]
UNITS = torch.tensor([1000.0, 1, 5])


def drifting(rows, steps, channels=3, seed=0):
    """An autoregression with the weight 0.9 and a spread of one."""
    x = torch.randn(rows, steps, channels, generator=torch.Generator().manual_seed(seed))
    for t in range(1, steps):
        x[:, t] = 0.9 * x[:, t - 1] + math.sqrt(1 - 0.81) * x[:, t]
    return x


def exact(x, covariance):
    """The mean and the spread of the holes of flat normal rows, which are the same in all."""
    holes = x[0].isnan()
    gain = torch.linalg.solve(covariance[~holes][:, ~holes], covariance[~holes][:, holes])
    return x[:, ~holes] @ gain, (covariance[holes][:, holes] - covariance[holes][:, ~holes] @ gain).diag().sqrt()


COVARIANCE = 0.9 ** (torch.arange(24) - torch.arange(24)[:, None]).abs()


@pytest.fixture(scope="module")
def trained():
    torch.manual_seed(0)
    vae = VAE.from_data(x := drifting(600, 24) * UNITS, **SMALL)
    fit(vae, x, epochs=8)
    return vae


def readings(steps=200):
    times = pd.date_range("2024-03-01", periods=steps, freq="h")
    x = drifting(1, steps, 2)[0].double().numpy()
    return pd.DataFrame(
        {"load": 1e9 + x[:, 0], "pressure": (1013 + 3 * x[:, 1]).round().astype(int), "on": x[:, 0] > 0}, times
    )


def test_each_channel_keeps_its_units_and_the_likelihood_is_near_the_true_one(trained):
    drawn, held_out = trained.sample(500), drifting(200, 24, seed=1)
    assert_close(drawn.std((0, 1)), UNITS, rtol=0.12, atol=0)
    true = MultivariateNormal(torch.zeros(24), COVARIANCE).log_prob(held_out.mT).sum(1).mean() - 24 * UNITS.log().sum()
    assert true - 6 < trained.evaluate(held_out * UNITS, 10).elbo < true + 0.5


@pytest.mark.parametrize("gap", [slice(0, 4), slice(8, 16), slice(18, 24)], ids=["start", "middle", "end"])
def test_a_gap_gets_the_true_conditional(trained, gap):
    x = drifting(30, 24, seed=2)
    x[:, gap] = math.nan
    mean, spread = exact(x[..., 0], COVARIANCE)
    filled, draws = trained.impute(x * UNITS, 200), torch.stack(trained.impute(x * UNITS, draws=40))
    assert (filled[:, gap, 0] / 1000 - mean).square().mean().sqrt() < 0.15
    assert_close(draws[:, :, gap, 0].var(0).mean(0).sqrt() / 1000, spread, rtol=0.2, atol=0)
    assert torch.equal(filled[~x.isnan()], (x * UNITS)[~x.isnan()])


def test_a_forecast_agrees_with_filtering_the_model_s_samples(trained):
    drawn = trained.sample(3000)
    near = drawn[drawn[:, 19, 1] > 0.8][:200]
    filled = trained.impute(near.index_fill(1, torch.arange(20, 24), math.nan), 30)
    assert_close(filled[:, 20:, 1].mean(0), near[:, 20:, 1].mean(0), atol=0.15, rtol=0)


def test_the_smoother_solves_what_a_dense_system_does():
    smoother = Smoother(drifting(4000, 24, 1) + 3, torch.ones(4000, 1), 5, aligned=False)
    x = (
        drifting(4, 24, 1, seed=3)
        .double()
        .index_fill(1, torch.tensor([0, 1, 4, 5, 6, 9, 10, 11, 12, 21, 23]), math.nan)
    )
    mean, spread = exact(x[..., 0], COVARIANCE.double())
    drawn = smoother.fill(x + 3, torch.ones(4, 1), 4000, mirrored=True)[:, :, x[0, :, 0].isnan(), 0]
    assert_close(drawn.mean(1) - 3, mean, atol=0.04, rtol=0)
    assert_close(drawn[0].std(0), spread, atol=0.04, rtol=0)


def test_anomaly_points_at_the_step_and_channel(trained):
    x = drifting(12, 24, seed=4)
    places = torch.arange(12) * 2 + 1, torch.arange(12) % 3
    spiked = x.index_put((torch.arange(12), *places), torch.tensor(4.0), accumulate=True)
    assert (
        trained.anomaly(spiked * UNITS, cells=True).flatten(1).argmax(1).tolist()
        == (3 * places[0] + places[1]).tolist()
    )
    assert trained.anomaly(spiked * UNITS).min() > trained.anomaly(x * UNITS).max()
    assert trained.anomaly(trained.sample(200)).mean().abs() < 0.5


def test_flags_and_counts_are_found_drawn_and_filled():
    vae = VAE.from_data(rows := waves(200), prior=("recurrent", {"width": 24}))
    fit(vae, rows, epochs=25)
    assert vae.schema.layout.kinds == ("real", "binary", "count")
    drawn = torch.cat(vae.sample(100))
    assert set(drawn[:, 1].tolist()) == {0, 1} and not (drawn[:, 2] % 1).any()
    assert drawn[:, 2].mean() == pytest.approx(np.concatenate(rows)[:, 2].mean(), rel=0.3)
    rows = waves(30, seed=1)
    holed = [np.where(np.arange(len(row))[:, None] == 4, np.nan, row) for row in rows]
    assert np.mean([(a[4, 1] > 0.5) == b[4, 1] for a, b in zip(vae.impute(holed), rows, strict=True)]) > 0.8
    assert all(not (row[:, 1:] % 1).any() for row in vae.impute(holed, draws=1)[0])


@pytest.mark.parametrize("prior", [SMALL["prior"], "normal"], ids=["for each step", "for each row"])
def test_a_long_frame_comes_back_as_one(prior):
    frame = readings()
    vae = VAE.from_data(frame, window=24, **SMALL | {"prior": prior})
    fit(vae, frame, epochs=1)
    assert vae.schema.layout.kinds == ("real", "integer", "binary") and len(vae.embed(frame)) == 9
    holed = frame.assign(load=frame.load.mask(np.arange(200) // 10 == 7), note="kept")[
        ["on", "note", "pressure", "load"]
    ]
    filled = vae.impute(holed)
    pd.testing.assert_frame_equal(filled.drop(filled.index[70:80]), holed.dropna())
    assert (filled.load - 1e9).abs().max() < 5
    for found in (vae.reconstruct(frame), vae.anomaly(frame, cells=True)):
        assert found.index.equals(frame.index) and found.columns.equals(frame.columns) and found.notna().all(axis=None)
    ahead = vae.impute(frame.reindex(pd.date_range(frame.index[0], periods=230, freq="h")), draws=2)[0]
    assert len(ahead) == 230 and not ahead.isna().any(axis=None) and not (ahead.pressure % 1).any()
    assert vae.sample(2)[0].columns.equals(frame.columns)


def test_other_ways_to_hold_it_give_the_same():
    frame = readings()
    vae = shake(VAE.from_data(frame, window=24, **SMALL))
    with_text = frame.reset_index(names="when").astype({"when": str})
    for other in (with_text, pl.from_pandas(with_text), frame.convert_dtypes(), frame.to_numpy(float), [frame]):
        assert_close(vae.embed(other), vae.embed(frame))
    assert vae.reconstruct(pl.from_pandas(with_text))["when"].to_list() == with_text.when.tolist()
    single = VAE.from_data(frame.load, window=24, **SMALL)
    assert single.reconstruct(frame.load).index.equals(frame.index) and single.reconstruct(frame.load.values).shape == (
        200,
    )
    padded = np.stack([np.pad(row, ((0, 25 - len(row)), (0, 0)), constant_values=np.nan) for row in WAVES])
    ragged = shake(VAE.from_data(WAVES, **SMALL))
    assert_close(ragged.anomaly(padded), ragged.anomaly(WAVES))


def test_overlapping_windows_keep_out_of_those_set_aside():
    steps = np.arange(100) + 0.5
    vae = VAE.from_data(steps, window=10, **SMALL)
    rows = vae.schema.layout.for_training(Tracer(vae).open(steps).subset(torch.tensor([0, 1, 3, 8, 9])))
    assert sorted(rows.head(99).x[:, 0, 0].long().tolist()) == [*range(11), 30, *range(80, 91)]


class Walk(nn.Module):
    def __init__(self, latent):
        super().__init__()
        self.weight = nn.Parameter(torch.full((latent,), 0.9))

    def forward(self, past):
        return Independent(Normal(self.weight * past, 0.3), 1)


class Foresight(Walk):
    def forward(self, past):
        return super().forward(past.mean(-2, keepdim=True).expand_as(past))


def test_dynamics_of_one_s_own_are_scored_drawn_and_followed(trained):
    testing.check_prior(Walk)
    testing.check_prior(SMALL["prior"])
    vae = trained.with_prior(Walk)
    z = vae.run_prior().sample([2000])
    noise = (z - 0.9 * nn.functional.pad(z, (0, 0, 1, -1))) / 0.3
    assert noise.std() == pytest.approx(1, abs=0.02)
    assert_close(vae.run_prior().log_prob(z), (Normal(0, 1).log_prob(noise) - math.log(0.3)).sum((1, 2)))
    vae.prior.weight.data.fill_(-0.9)
    x = torch.cat([2 * UNITS.expand(1, 5, 3), torch.full((1, 2, 3), math.nan)], 1)
    assert vae.impute(x)[0, 5:, 1].sign().tolist() == [-1, 1]
    with pytest.raises(ValueError, match="looks ahead"):
        trained.with_prior(Foresight)


def test_three_axes_are_series_images_or_an_error():
    def domain(x, **arguments):
        layout = VAE.from_data(x, **arguments).schema.layout
        return layout and layout.name

    wide = drifting(30, 40, 20) * torch.tensor([1000.0, *[1] * 19])
    counts = torch.poisson(torch.full((30, 40, 20), 3.0))
    assert domain(drifting(30, 40) * UNITS) == domain(counts[..., :3]) == domain(wide, domain="series") == "series"
    assert domain(torch.randint(256, (30, 20, 20))) == domain(counts, domain="images") == "images"
    assert domain(torch.randn(30, 20, 24)) is None
    for x in (wide, counts, (drifting(30, 40) * UNITS).mT, [np.arange(3), np.arange(4)]):
        with pytest.raises(ValueError, match="domain='series'"):
            VAE.from_data(x)


def test_errors_name_their_cause(trained):
    frame = readings()
    for call, words in [
        (lambda: VAE.from_data(frame, domain="series"), "pass window"),
        (lambda: VAE.from_data(frame, window=300), "no series has more than 200"),
        (lambda: VAE.from_data(frame[::-1], window=24), "sort the frame by time"),
        (lambda: VAE.from_data(frame.drop(frame.index[50:53]), window=24), "absent before row 50"),
        (lambda: VAE.from_data(frame.assign(site="north"), window=24), "'site' holds neither"),
        (lambda: VAE.from_data(frame.assign(lost=np.nan), window=24), "lost has no value"),
        (lambda: VAE.from_data(WAVES).embed([WAVES[0] + 1]), "channel 1 holds 2"),
        (lambda: trained.embed(torch.zeros(2, 3, 24)), "24 channels"),
        (lambda: trained.embed(torch.full((1, 24, 3), math.inf)), "infinite"),
        (lambda: trained.sample(1, given={0: 1}), "impute with draws"),
        (lambda: VAE("recurrent"), "domain='series'"),
    ]:
        with pytest.raises(ValueError, match=words):
            call()
