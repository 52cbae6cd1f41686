"""Labels that are not known. Each is one more latent of the model, with the prior `schema.shares()`."""

import math

import torch
from torch import Tensor

from ..data import Batch, Schema
from ..model import Model
from ..runtime import first_tensor
from . import estimates as known
from .tracer import Tracer
from .traces import Run

DRAWS = 8  #: of z, by which `probabilities` weighs the labels


def drawn(schema: Schema, y: Tensor) -> Tensor:
    """`y`, with each unknown label drawn from its prior."""
    if schema.unlabelled(y) is None:
        return y
    return schema.fill_labels(y, torch.multinomial(schema.shares(), len(y), replacement=True).to(y))


def likeliest(tracer: Tracer, batch: Batch) -> Batch:
    """The batch, with each unknown label at its most probable."""
    schema = tracer.model.schema
    if batch.y is None or (unknown := schema.unlabelled(batch.y)) is None:
        return batch
    labels = schema.labels(batch.y).clone()
    labels[unknown] = probabilities(tracer, batch.pick(unknown)).argmax(1).to(labels)
    return Batch(batch.x, schema.with_labels(batch.y, labels))


def probabilities(tracer: Tracer, batch: Batch) -> Tensor:
    """p(label | x) for each row, whatever label it has. It is the same at every call."""
    tracer.require_density()
    model, size = tracer.model, tracer.structure.size
    noise = torch.randn(DRAWS // 2, size, generator=torch.Generator().manual_seed(0), device="cpu")
    noise = torch.cat([noise, -noise]).to(first_tensor(model))
    if _only_in_prior(model):  # the mean of p(label | z) over the posterior, which needs no decoder
        return (
            _of_latents(tracer, tracer.posterior_draws(_with(model, batch, 0), DRAWS, noise), batch).softmax(-1).mean(0)
        )
    return _each_label(tracer, batch, DRAWS, noise)[..., 0].softmax(1)


def estimates(
    tracer: Tracer, batch: Batch, samples: int, *, split: bool = False, noise: Tensor | None = None
) -> Tensor:
    """As `estimates.estimates`, summed over each unknown label. A last column has the KL term of the label."""
    schema = tracer.model.schema
    if (unknown := schema.unlabelled(batch.y)) is None:
        return torch.nn.functional.pad(known.estimates(tracer, batch, samples, split=split, noise=noise), (0, 1))
    summed = _summed(tracer, batch.pick(unknown), samples, split, noise)
    table = summed.new_zeros(len(batch.x), summed.shape[1])
    table[unknown] = summed
    if not unknown.all():
        table[~unknown] = estimates(tracer, batch.pick(~unknown), samples, split=split, noise=noise)
    return table


def _summed(tracer: Tracer, batch: Batch, samples: int, split: bool, noise: Tensor | None) -> Tensor:
    model = tracer.model
    if _only_in_prior(model) and not split:  # then the sum is inside the prior's density, and the label adds no term

        def kl(run: Run) -> Tensor:
            return run.density(run.guide["z"]) - _of_latents(tracer, tracer.side_by_side(run), batch).logsumexp(-1)

        return torch.nn.functional.pad(
            known.estimates(tracer, _with(model, batch, 0), samples, noise=noise, kl=kl), (0, 1)
        )
    each = _each_label(tracer, batch, samples, noise, split)
    log_shares = model.schema.shares().log().to(each)
    # The guide's best distribution over the label.
    weights = (log_shares + each[..., 1] - each[..., 2:].sum(-1)).softmax(1)
    label_kl = (torch.xlogy(weights, weights) - weights * log_shares.nan_to_num(neginf=0)).sum(1, keepdim=True)
    return torch.cat([each[..., :1].logsumexp(1), (weights[..., None] * each[..., 1:]).sum(1), label_kl], 1)


def _each_label(tracer: Tracer, batch: Batch, samples: int, noise: Tensor | None, split: bool = False) -> Tensor:
    """The rows' estimates under each label, along the second axis. The first of each is of log p(x, label)."""
    model, shares = tracer.model, tracer.model.schema.shares().tolist()
    found = {
        label: known.estimates(tracer, _with(model, batch, label), samples, split=split, noise=noise)
        for label, share in enumerate(shares)
        if share
    }
    each = torch.stack([found.get(label, next(iter(found.values()))) for label in range(len(shares))], 1)
    each[..., 0] += torch.tensor(shares).log().to(each)
    return each


def _of_latents(tracer: Tracer, z: Tensor, batch: Batch) -> Tensor:
    """log p(z, label) at latents of the shape `(draws, rows, size)`, with the labels along a last axis."""
    model, flat = tracer.model, z.flatten(0, 1)
    joint = []
    for label, share in enumerate(model.schema.shares().tolist()):
        prior = tracer.prior_given(_with(model, batch.pick(slice(1)), label).y)
        joint.append(prior.log_prob(flat[:, None])[:, 0] + (math.log(share) if share else -math.inf))
    return torch.stack(joint, -1).unflatten(0, z.shape[:2])


def _only_in_prior(model: Model) -> bool:
    return not (model.sees_label("encoder") or model.sees_label("decoder") or model.config.stepwise)


def _with(model: Model, batch: Batch, label: int) -> Batch:
    assert batch.y is not None
    return Batch(batch.x, model.schema.with_labels(batch.y, label))
