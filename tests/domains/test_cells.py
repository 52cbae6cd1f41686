"""An AnnData by the names of its layer, batch and label, and new batches."""

import anndata
import dask.array
import mudata
import numpy as np
import pytest
import scipy.sparse
import torch
from helpers import fit, repeatably, same_weights
from sample_data import cells
from scipy import stats
from sklearn.neighbors import KNeighborsClassifier
from torch.testing import assert_close

from pyro_vae import VAE, export, plot


def annotated(count=600, seed=0, every=20):
    """Counts in a layer beside a logged `X`, and a label for a few cells."""
    adata = cells(count, seed=seed)
    adata.layers["counts"], adata.X = adata.X, adata.X.log1p()
    adata.obs["type"] = np.array(["B", "T", "NK"])[adata.obs.kind]
    adata.obs["told"] = adata.obs.type.where(np.arange(count) % every == 0, "Unknown")
    return adata


@pytest.fixture(scope="module")
def reference():
    torch.manual_seed(0)
    vae = VAE.from_data(annotated(), layer="counts", batch="batch", label="told")
    vae.fit(annotated(), progress=False)
    return vae


def query(seed=2):
    """Cells of a third batch, which has its own effect on every gene."""
    adata = annotated(300, seed)
    effect = np.exp(1.2 * np.random.default_rng(5).normal(size=60))
    adata.layers["counts"] = np.random.default_rng(0).poisson(adata.layers["counts"].toarray() * effect)
    adata.obs["batch"] = "other lab"
    del adata.obs["told"]
    return adata


def test_every_verb_takes_the_bare_anndata(reference, tmp_path):
    vae, new = VAE.load(reference.save(tmp_path / "model")), annotated(200, seed=1)[:, ::-1].copy()
    assert (vae.predict(new) == new.obs.type).mean() > 0.97
    assert vae.embed(new).equal(reference.embed(new[:, ::-1]))
    assert vae.evaluate(new, 3).elbo < 0 and vae.anomaly(new).abs().median() < 2
    stim, ctrl = vae.reconstruct(new, y="stim"), vae.reconstruct(new, y={"batch": "ctrl"})
    assert (stim[:, -5:].sum(1) > ctrl[:, -5:].sum(1)).all()
    assert vae.interpolate(new[0], new[1], 3).shape == (3, 60) and len(vae.generate(3, "stim")) == 3
    drawn = anndata.AnnData(obs={"batch": ["ctrl"] * 99}, var=new.var[::-1])
    drawn.layers["counts"] = vae.sample(99, {"batch": "ctrl", "told": "NK"}).numpy()
    assert (vae.predict(drawn) == "NK").mean() > 0.9
    assert plot.latent(vae, new, new.obs.type).encode() and plot.marginals(vae, new).encode()
    assert export.onnx(vae, tmp_path / "encoder.onnx", "encoder").exists()
    fit(vae, new, run_dir=tmp_path / "run", val=0.1)


def test_a_batch_may_be_several_columns_and_a_pair_is_not_ignored():
    adata = cells(200)
    adata.obs["age"], adata.obs["lane"] = np.linspace(20, 80, 200), np.arange(200) % 3
    vae = VAE.from_data(adata, batch=["batch", "age", "lane"])
    fit(vae, adata)
    assert vae.context == 2 + 1 + 3 and "batch: age, a number" in str(vae.schema)
    older = adata.copy()
    older.obs["age"] += 5
    assert not vae.embed(older).equal(vae.embed(adata))
    assert_close(vae.reconstruct(adata, y={"age": adata.obs.age}), vae.reconstruct(adata))
    with pytest.raises(ValueError, match="must be a dict"):
        vae.reconstruct(adata, y="stim")
    assert VAE.from_data((adata, adata.obs.batch)).schema.class_names == ("ctrl", "stim")


def test_what_an_anndata_lacks_is_named(reference):
    adata = annotated(30)
    without_layer, without_batch = adata.copy(), adata.copy()
    del without_layer.layers["counts"], without_batch.obs["batch"]
    for data, words in ((without_layer, "layer 'counts'"), (without_batch, "no column 'batch'"), (query(), "extend")):
        with pytest.raises(ValueError, match=words):
            reference.embed(data)
    with pytest.raises(TypeError, match=r"MuData.*rna"):
        VAE.from_data(mudata.MuData({"rna": adata}))


def test_other_ways_to_hold_the_counts_train_alike(tmp_path):
    def trained(data):
        vae = repeatably(VAE.from_data, data)
        repeatably(fit, vae, data)
        return vae

    plain = cells(60, 300)
    with anndata.settings.override(allow_write_nullable_strings=True):
        plain.write_h5ad(tmp_path / "cells.h5ad")
    dense = plain.X.toarray()
    lazy = dask.array.from_array(dense, (25, 300))
    sparse_lazy = lazy.map_blocks(scipy.sparse.csr_matrix, meta=scipy.sparse.csr_matrix((0, 0), dtype=np.float32))
    backed, expected = anndata.read_h5ad(tmp_path / "cells.h5ad", backed="r").X, trained(plain)
    for data in (dense, backed, lazy, anndata.AnnData(sparse_lazy), anndata.AnnData(dense + 0.002 * (dense == 1))):
        assert same_weights(trained(data), expected)


def test_a_reconstruction_with_extra_genes_can_be_a_layer():
    adata = cells(50)
    vae = VAE.from_data(adata[:, 10:])
    adata.layers["denoised"] = vae.reconstruct(adata).numpy()
    assert np.isnan(adata.layers["denoised"][:, :10]).all()
    assert_close(torch.tensor(adata.layers["denoised"][:, 10:]), vae.reconstruct(adata[:, 10:]))


def test_extend_maps_a_query_and_leaves_the_reference_as_it_was(reference, tmp_path):
    old, new = annotated(), query()[:, 3:].copy()
    with pytest.warns(UserWarning, match="lacks 3 of the model's 60 genes"):
        vae = reference.extend(new, progress=False)
    vae = VAE.load(vae.save(tmp_path / "model"))
    z = reference.embed(old)
    assert vae.embed(old).equal(z) and vae.reconstruct(old).equal(reference.reconstruct(old))
    assert all(weight.requires_grad for weight in vae.parameters()) and reference.context == 2
    assert (vae.predict(new) == new.obs.type).mean() > 0.95 and vae.reconstruct(new).shape == new.shape
    assert KNeighborsClassifier().fit(z, old.obs.type).score(vae.embed(new), new.obs.type) > 0.95
    third = query(3)
    third.obs["batch"] = "a fourth"
    assert vae.extend(third, progress=False, epochs=2).embed(new).equal(vae.embed(new))
    with pytest.raises(ValueError, match="no class or batch"):
        reference.extend(old)


def test_a_type_that_the_reference_lacks_is_an_anomaly(reference):
    strange = annotated(100, seed=1)
    strange.layers["counts"] = strange.layers["counts"][:, ::-1]
    assert reference.anomaly(strange).median() > reference.anomaly(annotated(300, seed=1)).quantile(0.99)


def test_denoising_under_one_batch_finds_no_difference_between_random_halves():
    adata = cells(600)
    adata.obs["half"] = np.random.default_rng(0).choice(["a", "b"], 600)
    vae = VAE.from_data(adata, batch="half")
    vae.fit(adata, progress=False)
    expected, first = vae.reconstruct(adata, y="a").numpy(), adata.obs.half == "a"
    shares = expected / expected.sum(1, keepdims=True)
    assert (stats.false_discovery_control(stats.ranksums(shares[first], shares[~first]).pvalue) < 0.05).sum() == 0


def test_decoding_under_a_batch_that_shares_no_kind_says_so(reference, recwarn):
    reference.reconstruct(annotated(50), y="stim")
    assert not [warning for warning in recwarn if "no kind" in str(warning.message)]
    adata = cells(600)
    adata = adata[adata.obs.batch == "ctrl"].copy()
    adata.obs["batch"] = np.where(adata.obs.kind == 0, "sorted", "rest")
    vae = VAE.from_data(adata, batch="batch")
    fit(vae, adata)
    with pytest.warns(UserWarning, match=f"for {(adata.obs.kind == 0).sum()} rows.*no kind"):
        vae.reconstruct(adata, y="rest")
