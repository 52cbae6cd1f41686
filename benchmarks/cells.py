"""The figures of docs/cells.md, beside scVI's in the same run. It needs scvi-tools.

    python benchmarks/cells.py kang.h5ad mixology.h5ad --map pancreas.h5ad --annotate cortex.h5ad --scale

Each file holds raw counts, and `cell_type`, `batch` and a boolean `test` in `obs`. The docs' figures are for Kang and
others, 2018 (GEO GSE96583), as cut down in the muscat package, and for sc_mixology (Tian and others, 2019).
"""

import argparse
import logging
import math
import multiprocessing
import resource
import statistics
import time
import warnings

import anndata
import numpy as np
import pyro
import scipy.sparse
import torch
from cell_measures import measure, measure_mapping
from common import header, seconds
from sklearn.metrics import f1_score

from pyro_vae import VAE

SAMPLES = 500


def ours(train, epochs=None, label=None):
    vae = VAE.from_data(train, batch="batch", label=label)
    vae.fit(train, epochs=epochs, device="cpu", progress=False)
    return vae


def scvi_model(train, epochs=None):
    import scvi

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    scvi.settings.verbosity = logging.ERROR
    scvi.model.SCVI.setup_anndata(train, batch_key="batch")
    model = scvi.model.SCVI(train, gene_likelihood="nb")
    model.train(epochs, accelerator="cpu", enable_progress_bar=False)
    return model


@torch.no_grad()
def judge_ours(vae, adata, test):
    whole = vae.evaluate(test, SAMPLES).log_likelihood
    y = torch.tensor(vae.schema.layout.conditions(test))
    totals = vae.run_decoder(vae.embed(test), y).totals.log_prob(torch.tensor(test.X.sum(1).A1))
    return measure(vae.embed(adata), adata) | {"given total": whole - float(totals.mean())}


@torch.no_grad()
def judge_scvi(model, adata, test):
    """scVI is told each cell's total, and then spreads its probability over all totals.

    For equal terms it gets back what it loses by that: the chance of the right total, by the normal approximation.
    """
    reported = model.get_marginal_ll(test, n_mc_samples=SAMPLES, n_mc_samples_per_pass=20)
    found = model.get_likelihood_parameters(test, give_mean=True)
    variance = (found["mean"] + found["mean"] ** 2 / found["dispersions"]).sum(1)
    lost = float(np.log(2 * math.pi * variance).mean() / 2)
    return measure(model.get_latent_representation(adata), adata) | {"given total": reported + lost}


CONTENDERS = {"pyro_vae": (ours, judge_ours), "scVI": (scvi_model, judge_scvi)}


def once(name, adata, seed):
    (build, judge), made = CONTENDERS[name], []
    train, test = (adata[rows].copy() for rows in (~adata.obs.test, adata.obs.test))
    pyro.set_rng_seed(seed)
    taken = seconds(lambda: made.append(build(train)))
    return judge(made[0], adata, test) | {"seconds": taken}


def mapped(name, adata, seed):
    """The second batch is mapped onto a model of the first, by `extend` or by scArches. Only the mapping is timed."""
    import scvi

    reference, query = (adata[adata.obs.batch == batch].copy() for batch in adata.obs.batch.cat.categories)
    pyro.set_rng_seed(seed)
    model = CONTENDERS[name][0](reference)
    start = time.perf_counter()
    if name == "pyro_vae":
        embed = model.extend(query, progress=False).embed
    else:
        model = scvi.model.SCVI.load_query_data(query, model)
        model.train(200, accelerator="cpu", enable_progress_bar=False, plan_kwargs={"weight_decay": 0.0})
        embed = model.get_latent_representation
    taken = time.perf_counter() - start
    return measure_mapping(embed(reference), embed(query), reference, query) | {"seconds": taken}


def annotated(name, adata, seed):
    """All cells are trained on, and 5% have their label. The peer is scANVI, started from scVI as its tutorial does."""
    import scvi

    adata, told = adata.copy(), np.random.default_rng(seed).random(len(adata)) < 0.05
    truth = adata.obs.cell_type.astype(str)
    adata.obs["told"] = truth.where(told, "Unknown")
    pyro.set_rng_seed(seed)
    start = time.perf_counter()
    if name == "pyro_vae":
        found = ours(adata, label="told").predict(adata)
    else:
        model = scvi.model.SCANVI.from_scvi_model(scvi_model(adata), "Unknown", "told")
        model.train(20, n_samples_per_label=100, accelerator="cpu", enable_progress_bar=False)
        found = np.asarray(model.predict())
    taken, truth, found = time.perf_counter() - start, truth[~told], found[~told]
    return {"accuracy": (truth == found).mean(), "macro-F1": f1_score(truth, found, average="macro"), "seconds": taken}


def simulated(cells=200_000, genes=2000):
    """Twenty kinds of cell with about a tenth of their counts above zero, made without any large temporary."""
    rng, size = np.random.default_rng(0), 2000
    shares = np.exp(1.5 * rng.normal(size=genes) + rng.normal(size=(20, genes)))
    shares /= shares.sum(1, keepdims=True)
    values, columns = np.zeros(cells * genes // 5, np.float32), np.zeros(cells * genes // 5, np.int32)
    starts = [0]
    for _ in range(cells // size):
        piece = scipy.sparse.csr_matrix(
            rng.poisson(shares[rng.integers(20, size=size)] * rng.lognormal(6, 0.5, (size, 1)))
        )
        values[starts[-1] :][: piece.nnz], columns[starts[-1] :][: piece.nnz] = piece.data, piece.indices
        starts.extend(starts[-1] + piece.indptr[1:])
    adata = anndata.AnnData(scipy.sparse.csr_matrix((values, columns, starts), (cells, genes)))
    adata.obs["batch"] = rng.choice(["a", "b"], cells)
    adata.strings_to_categoricals()
    return adata


def one_epoch(name):
    """With all preparation, in a process of its own. The memory is the growth of the peak, as Linux counts it."""
    warnings.simplefilter("ignore")
    if name == "scVI":
        import scvi  # noqa: F401  (its import is not timed)
    adata, peak = simulated(), lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    before = peak()
    print(f"{name}: {seconds(lambda: CONTENDERS[name][0](adata, 1)):.1f} s, {peak() - before:.2f} GB more", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="*")
    parser.add_argument("--map", nargs="*", default=[], help="files with two batches: a reference, and then a query")
    parser.add_argument("--annotate", nargs="*", default=[], help="files whose cell types are mostly hidden")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--scale", action="store_true", help="time an epoch of 200,000 simulated cells")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    header("scvi-tools")
    for name in CONTENDERS if options.scale else ():
        process = multiprocessing.get_context("spawn").Process(target=one_epoch, args=(name,))
        process.start()
        process.join()
    tasks = {once: options.files, mapped: options.map, annotated: options.annotate}
    for task, file in [(task, file) for task, files in tasks.items() for file in files]:
        import scvi  # noqa: F401

        adata = anndata.read_h5ad(file)
        runs = [{name: task(name, adata, seed) for name in CONTENDERS} for seed in range(options.seeds)]
        for name in CONTENDERS:
            columns = {key: [run[name][key] for run in runs] for key in runs[0][name]}
            cells = (f"{key} {statistics.mean(v):.3f} ± {statistics.pstdev(v):.3f}" for key, v in columns.items())
            print(file, name, *cells, sep=", ", flush=True)
