"""How good an embedding of cells is. Each measure is taken on the held-out cells."""

import numpy as np
from sklearn.linear_model import LinearRegression
from sklearn.neighbors import KNeighborsClassifier, NearestNeighbors

NEIGHBOURS = 15


def measure(z, adata):
    """`z` has a row for each cell of `adata`, whose `obs` has `cell_type`, `batch` and `test`."""
    z, test = np.asarray(z), adata.obs.test.to_numpy()
    kind, batch = (adata.obs[name].to_numpy() for name in ("cell_type", "batch"))
    types = KNeighborsClassifier(NEIGHBOURS).fit(z[~test], kind[~test]).score(z[test], kind[test])
    near = NearestNeighbors(n_neighbors=NEIGHBOURS).fit(z[~test]).kneighbors(z[test], return_distance=False)
    mixing = (batch[~test][near] != batch[test, None]).mean()
    # Depth differs between cell types and batches, which is no fault: take each group's mean out first.
    both = np.column_stack([np.log(np.asarray(adata.X.sum(1)).ravel()), z])
    for members in adata.obs.groupby(["cell_type", "batch"], observed=True).indices.values():
        both[members] -= both[members].mean(0)
    depth = LinearRegression().fit(both[~test, 1:], both[~test, 0]).score(both[test, 1:], both[test, 0])
    return {"cell types": types, "mixing": mixing, "depth R2": depth}


def measure_mapping(z, z_query, reference, query):
    """How many query cells get their type from the reference's, and how many of their neighbours are of those."""
    both = np.concatenate([z, z_query])
    near = NearestNeighbors(n_neighbors=NEIGHBOURS).fit(both).kneighbors(return_distance=False)[len(z) :]
    classifier = KNeighborsClassifier(NEIGHBOURS).fit(z, reference.obs.cell_type)
    return {"label transfer": classifier.score(z_query, query.obs.cell_type), "mixing": (near < len(z)).mean()}
