"""Guessing all rows' labels from a few, by how their embeddings lie."""

import warnings

import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.labels import UNKNOWN

NEIGHBOURS = 10
FOLDS = 4
NODES = 2**16  #: the most rows in the graph. Each of the others follows its neighbours there
FLOW, ROUNDS, SMOOTHING = 100, 6, 10  #: the steps of `_along_graph`


def spread(z: Tensor, labels: Tensor, shares: Tensor) -> Tensor:
    """Each row's probabilities over the labels.

    A graph of neighbours suits classes that form clusters, and a linear model those that overlap. Both are tried on
    labelled rows that they were not told, which gives each its weight and makes the probabilities honest.

    Args:
        z: The rows' embeddings.
        labels: Their labels, or `UNKNOWN`.
        shares: Each label's share of the rows.
    """
    order = torch.randperm(len(z))
    order = order[(labels[order] == UNKNOWN).byte().argsort(stable=True)]  # labelled rows are the first in the graph
    nodes, others = order[:NODES], order[NODES:]
    points, told, graph = z[nodes], labels[nodes], _graph(z[nodes])

    def opinions(told: Tensor) -> Tensor:
        return torch.stack([*_along_graph(graph, told, shares), _linear(points, told, shares)], -1)

    known = (told != UNKNOWN).nonzero()[:, 0]
    known = known[told[known].argsort(stable=True)]
    folds = [known[k::FOLDS] for k in range(min(FOLDS, len(known)))]
    tried = torch.cat([opinions(told.index_fill(0, fold, UNKNOWN))[fold] for fold in folds])
    weights = _weights(tried, told[torch.cat(folds)], shares)
    beliefs = z.new_empty(len(z), len(shares))
    beliefs[nodes] = _balanced(opinions(told) @ weights, shares)
    if len(others):
        beliefs[others] = beliefs[nodes][_nearest(z[others], points, 3)[1]].mean(1)
    return beliefs


def _nearest(z: Tensor, points: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The squared distances to each row's nearest points, and their positions."""
    lengths, found = points.square().sum(1), []
    for piece in z.split(max(1, 2**22 // len(points))):
        distances, positions = torch.addmm(lengths, piece, points.T, alpha=-2).topk(count, largest=False)
        found.append((distances + piece.square().sum(1, keepdim=True), positions))
    distances, positions = map(torch.cat, zip(*found, strict=True))
    return distances.clamp(min=0), positions


def _graph(z: Tensor) -> Tensor:
    """A sparse symmetric matrix that ties each row to its neighbours, and most to the nearest."""
    distances, positions = (
        found[:, 1:] for found in _nearest(z - z.mean(0), z - z.mean(0), min(NEIGHBOURS + 1, len(z)))
    )
    weights = (-4 * distances / distances[:, -1:].clamp(min=1e-20)).exp().flatten()
    pairs = torch.stack([torch.arange(len(z)).repeat_interleave(positions.shape[1]), positions.flatten()])
    with warnings.catch_warnings(action="ignore"):  # torch calls this layout a beta
        both_ways = torch.sparse_coo_tensor(torch.cat([pairs, pairs.flip(0)], 1), weights.repeat(2), (len(z),) * 2)
        return both_ways.coalesce().to_sparse_csr()


def _along_graph(graph: Tensor, told: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """Two scores for each row and label, after Poisson learning and PoissonMBO (Calder and others, 2020).

    For the first, each label flows out from its rows. The second then moves the borders to where rows are sparse.
    """
    known = told != UNKNOWN
    flags, degrees = F.one_hot(told[known], len(shares)).float(), graph @ torch.ones(len(told), 1)
    flags_per_class = flags / flags.sum(0).clamp(min=1) * shares
    sources, flow = torch.zeros(2, len(told), len(shares))
    sources[known] = flags_per_class - flags_per_class.sum(1, keepdim=True) * shares
    for _ in range(FLOW):
        flow = (graph @ flow + sources) / degrees
    flow = flow / flow[~known].abs().mean().clamp(min=1e-20) if not known.all() else flow
    votes = F.one_hot(flow.argmax(1), len(shares)).float()
    for _ in range(ROUNDS):
        for _ in range(SMOOTHING):
            votes[known] = flags
            votes = graph @ votes / degrees
        smoothed, votes = votes, _balanced(votes / 0.15, shares)
    return flow.asinh(), 4 * smoothed


def _linear(z: Tensor, told: Tensor, shares: Tensor) -> Tensor:
    """The logits of Gaussians that share a covariance, which is shrunk towards that of all rows."""
    known, z = told != UNKNOWN, (z - z.mean(0)).double()
    flags = F.one_hot(told[known], len(shares)).double()
    means = flags.T @ z[known] / (flags.sum(0)[:, None] + 1)
    within, size = z[known] - flags @ means, z.shape[1]
    overall = z.T @ z / len(z)
    overall += (overall.diagonal().mean() / 10 + 1e-12) * torch.eye(size)
    axes = torch.linalg.solve((within.T @ within + size * overall) / (len(within) + size), means.T)
    return (z @ axes - (means * axes.T).sum(1) / 2).log_softmax(1).clamp(min=-20).float()


def _weights(opinions: Tensor, labels: Tensor, shares: Tensor) -> Tensor:
    """The weights, none negative, with which these scores best predict the labels. A weak prior keeps them modest."""
    raw = torch.zeros(opinions.shape[-1], requires_grad=True)
    optimizer, offsets = torch.optim.Adam([raw], 0.1), shares.clamp(min=1e-20).log()
    with torch.enable_grad():
        for _ in range(200):
            optimizer.zero_grad()
            weights = F.softplus(raw)
            (F.cross_entropy(opinions @ weights + offsets, labels, reduction="sum") + weights.square().sum()).backward()
            optimizer.step()
    return F.softplus(raw.detach())


def _balanced(logits: Tensor, shares: Tensor) -> Tensor:
    """The softmax, after each label's logits are shifted so that it gets its share of the rows."""
    offsets, some = shares.log(), logits[:: len(logits) // 4096 + 1]
    for _ in range(20):
        offsets = offsets + (shares / (some + offsets).softmax(1).mean(0).clamp(min=1e-20)).log()
    return (logits + offsets).softmax(1)
