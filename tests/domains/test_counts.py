"""The `counts` decoder, and AnnData."""

import itertools

import anndata
import numpy as np
import pytest
import scipy.sparse
import torch
from helpers import fit, repeatably, same_weights, tiny
from sample_data import BATCHES, cells
from scipy import stats
from sklearn.linear_model import LinearRegression
from sklearn.neighbors import KNeighborsClassifier
from torch.testing import assert_close

from pyro_vae import VAE
from pyro_vae.domains.counts.distribution import CountRows, Totals


def pair(adata):
    return adata, adata.obs.batch


@pytest.fixture(scope="module")
def trained():
    torch.manual_seed(0)
    vae = VAE.from_data(cells(), classes=BATCHES)
    vae.fit(pair(cells()), progress=False)
    return vae


def count_rows(shares, dispersion, log_total=1.0):
    totals = Totals(*torch.tensor([[0.0, 1.0], [log_total, log_total + 0.5], [0.15, 0.1]]).to(shares))
    return CountRows(shares, dispersion, totals, shares.shape[-1:])


def betas_of(shares, dispersion):
    odds = shares[..., :-1] / shares[..., 1:].flip(-1).cumsum(-1).flip(-1)
    return dispersion[:-1] + 3 * odds, dispersion[:-1] / odds + 3


def by_scipy(rows, x):
    """The chain of beta-binomials, given the total."""
    a, b = (value.detach().double().numpy() for value in betas_of(rows.shares.double(), rows.dispersion))
    left = x.double().flip(-1).cumsum(-1).flip(-1).numpy()
    return torch.tensor(stats.betabinom.logpmf(x[..., :-1].numpy(), left[..., :-1], a, b).sum(-1))


def test_all_rows_together_have_the_probability_one_and_draws_follow_it():
    rows = count_rows(torch.tensor([0.2, 0.7, 0.1]), torch.tensor([0.3, 5.0, 1.0]))
    every = torch.tensor(list(itertools.product(range(45), repeat=3))).float()
    chances = rows.log_prob(every).exp()
    assert chances.sum() == pytest.approx(1, abs=5e-4)
    index = (rows.sample((200_000,)).clamp(max=44) @ torch.tensor([45.0**2, 45, 1])).long()
    assert (index.bincount(minlength=45**3) / 200_000 - chances).abs().max() < 2e-3
    assert_close(chances @ every / (chances @ every).sum(), rows.shares, atol=1e-3, rtol=0)


@pytest.mark.parametrize("log_total", [3.0, 7.0, 14.0])
def test_the_density_is_scipys_at_any_total(log_total):
    rows = count_rows((3 * torch.randn(5, 300)).softmax(-1), (2 * torch.randn(300)).exp(), log_total)
    x = rows.sample()
    with torch.no_grad():
        found = rows.log_prob(x) - rows.totals.log_prob(x.sum(-1))
    assert_close(found.double(), by_scipy(rows, x), atol=5e-3, rtol=1e-6)


@pytest.mark.parametrize("log_total", [3.0, 8.0], ids=["mostly zeros", "few zeros"])
def test_the_gradient_in_float32_is_that_of_the_log_gammas_in_float64(log_total):
    logits, log_r = (3 * torch.randn(4, 200)).requires_grad_(), (2 * torch.randn(200)).requires_grad_()
    rows = count_rows(logits.softmax(-1), log_r.exp(), log_total)
    x = rows.sample()
    a, b = betas_of(logits.double().softmax(-1), log_r.double().exp())
    own, later = x[:, :-1].double(), (x.sum(1, keepdim=True) - x.cumsum(1))[:, :-1].double()
    exact = sum(
        sign * (u.lgamma() + v.lgamma() - (u + v).lgamma()) for sign, u, v in ((1, a + own, b + later), (-1, a, b))
    )
    found, wanted = (torch.autograd.grad(value.sum(), (logits, log_r)) for value in (rows.log_prob(x), exact))
    assert_close(found, wanted, atol=0.01, rtol=0.01)


def test_the_density_takes_bfloat16_shares_that_learn():
    rows = count_rows(torch.tensor([0.2, 0.7, 0.1]).bfloat16().requires_grad_(), torch.ones(3).bfloat16())
    exact = count_rows(torch.tensor([0.2, 0.7, 0.1]), torch.ones(3))
    x = torch.tensor([1.0, 2, 0])
    assert_close(rows.log_prob(x).float(), exact.log_prob(x), atol=0.5, rtol=0)


def test_a_rare_column_is_a_negative_binomial():
    rows = count_rows(torch.tensor([1e-5, 1 - 1e-5]).double(), torch.tensor([2.0, 1.0]).double())
    x = torch.tensor([[k, 300_000 - k] for k in range(12)]).double()
    found = rows.log_prob(x) - rows.totals.log_prob(x.sum(1))
    assert_close(found, torch.tensor(stats.nbinom.logpmf(range(12), 2, 2 / 5)), atol=1e-3, rtol=0)


def test_the_embedding_holds_the_kind_and_neither_depth_nor_batch(trained):
    new = cells(seed=1)
    z = trained.embed(pair(new)).numpy()
    score = lambda y: KNeighborsClassifier(15).fit(z[:300], y[:300]).score(z[300:], y[300:])  # noqa: E731
    assert score(new.obs.kind) > 0.97 and score(new.obs.batch) < 0.8
    depth = np.log(new.X.sum(1).A1)
    assert LinearRegression().fit(z, depth).score(z, depth) < 0.1
    assert_close(trained.embed((7 * new.X, new.obs.batch)), torch.tensor(z), atol=1e-4, rtol=0)


def test_reconstruct_keeps_each_total_and_can_change_the_batch(trained):
    new = cells(200, seed=1)
    own, stim, ctrl = (trained.reconstruct(pair(new), y=y) for y in (None, "stim", "ctrl"))
    for rows in (own, stim):
        assert_close(rows.sum(1), torch.tensor(new.X.sum(1).A1), rtol=1e-4, atol=0)
    assert_close(trained.reconstruct(pair(new), y=new.obs.batch), own)
    odds = lambda rows: rows[:, :5].sum(1) / rows[:, 5:].sum(1)  # noqa: E731
    assert (odds(stim) / odds(ctrl)).median() == pytest.approx(8, rel=0.2)


def test_reconstruct_refuses_a_y_that_would_change_nothing():
    x = torch.ones(3, 6)
    with pytest.raises(ValueError, match="not conditional"):
        tiny().reconstruct(x, y=1)
    with pytest.raises(ValueError, match="only the encoder sees it"):
        tiny(classes=2, conditioned="encoder").reconstruct((x, torch.zeros(3)), y=1)


def test_anomaly_finds_swapped_genes_and_does_not_follow_depth(trained):
    new = cells(400, seed=1)
    scores = trained.anomaly(pair(new))
    assert abs(stats.spearmanr(scores, new.X.sum(1).A1)[0]) < 0.25
    odd = trained.anomaly((new.X.toarray()[:, ::-1], new.obs.batch))
    assert odd.median() > scores.quantile(0.99)
    assert trained.anomaly((torch.zeros(1, 60), ["ctrl"])).abs() < 3


def test_samples_have_the_totals_of_the_data(trained):
    drawn, real = trained.sample(2000, "ctrl").sum(1).log(), np.log(cells().X.sum(1).A1)
    assert (drawn.mean(), drawn.std()) == pytest.approx((real.mean(), real.std()), abs=0.12)


def test_no_row_is_far_off_when_totals_run_from_30_to_100000():
    x = cells(800, spread=0).X.toarray()
    totals = np.geomspace(30, 100_000, 800)[:, None]
    x = np.random.default_rng(0).poisson(totals * (x + 0.5) / x.sum(1, keepdims=True))
    vae = VAE.from_data(x[::2], decoder="counts")
    vae.fit(x[::2], progress=False)
    scores = vae.log_prob(x[1::2], 20)
    assert scores.min() > 3 * scores.median()


def test_empty_rows_and_columns_train():
    adata = cells(100)
    x = adata.X.toarray()
    x[:5], x[:, [0, 7, -2, -1]] = 0, 0
    vae = VAE.from_data(scipy.sparse.csr_array(x))
    assert vae.config.decoder["name"] == "counts" and not sum(fit(vae, x, epochs=5).skipped)
    assert vae.log_prob(adata.X, 5).isfinite().all() and vae.log_prob(x, 5).isfinite().all()
    assert not vae.reconstruct(x[:5]).any()


@pytest.mark.parametrize("kind", ["csr", "csc", "dense"])
@pytest.mark.parametrize("backed", [False, True])
def test_every_way_to_hold_an_anndata_trains_alike(kind, backed, tmp_path):
    def run(data):
        vae = repeatably(VAE.from_data, data, classes=BATCHES)
        repeatably(fit, vae, pair(data), batch_size=16)
        return vae

    plain = cells(60)
    adata = plain.copy()
    adata.X = adata.X.toarray().astype(np.int32) if kind == "dense" else adata.X.asformat(kind)
    if backed:
        with anndata.settings.override(allow_write_nullable_strings=True):
            adata.write_h5ad(tmp_path / "cells.h5ad")
        adata = anndata.read_h5ad(tmp_path / "cells.h5ad", backed="r")
    assert same_weights(run(adata), run(plain))
    assert same_weights(run(adata[adata.obs.kind > 0]), run(plain[plain.obs.kind > 0].copy()))


def test_a_sparse_matrix_is_never_dense_as_a_whole(monkeypatch):
    adata, largest, toarray = cells(20_000, 500), [], scipy.sparse.csr_matrix.toarray
    monkeypatch.setattr(scipy.sparse.csr_matrix, "toarray", lambda m: largest.append(m.shape[0]) or toarray(m))
    vae = VAE.from_data(adata)
    vae.initialize(adata).embed(adata)
    assert max(largest) < 10_000


@pytest.mark.parametrize("by_hand", [False, True])
def test_genes_are_matched_by_name(by_hand, tmp_path):
    adata = cells(50)
    vae = VAE(decoder="counts", shape=60) if by_hand else VAE.from_data(adata)
    fit(vae, adata if by_hand else adata.X)
    vae = VAE.load(vae.save(tmp_path / "model"))
    order = np.random.default_rng(0).permutation(60)
    mixed, z = adata[:, order], vae.embed(adata)
    more = anndata.AnnData(
        scipy.sparse.hstack([np.ones((50, 1)), mixed.X]).tocsr(), var={"var_names": ["x", *mixed.var_names]}
    )
    for data in (mixed, mixed.to_df(), more):
        assert_close(vae.embed(data), z)
    assert_close(vae.reconstruct(mixed), vae.reconstruct(adata)[:, order])
    assert_close(vae.anomaly(mixed, cells=True), vae.anomaly(adata, cells=True)[:, order])
    with pytest.raises(ValueError, match=r"missing \['g0', 'g1'\]"):
        vae.embed(adata[:, 2:])


@pytest.mark.parametrize("container", [lambda adata: adata, lambda adata: adata.X])
def test_logged_counts_are_refused_with_the_cure(container, trained):
    adata = cells(50)
    adata.X = adata.X.log1p()
    for call in (
        VAE.from_data,
        lambda x: trained.embed((x, adata.obs.batch)),
        lambda x: fit(trained, (x, adata.obs.batch)),
    ):
        with pytest.raises(ValueError, match=r'not normalised or logged.*layers\["counts"\]'):
            call(container(adata))


def test_holes_are_refused_since_the_total_would_be_unknown():
    with pytest.raises(ValueError, match="missing=True needs a decoder"):
        tiny(decoder="counts", missing=True)
