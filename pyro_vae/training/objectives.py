"""What a step minimises. Each objective gives a loss to differentiate, and the unweighted terms to report."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import pyro
import torch
from pyro.infer import ELBO, Trace_ELBO
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from ..data import Arrays, Batch, Rows, Schema
from ..distributions import is_gaussian, support
from ..inference.passes import per_row
from ..inference.structure import arguments
from ..inference.tracer import Tracer
from ..inference.traces import Run, own_loss, scored_as, total
from ..parts.sites import OwnSites
from ..runtime import first_tensor, mode
from . import losses


class Loss(NamedTuple):
    """Sums over the rows of a batch."""

    surrogate: Tensor  #: has the objective's value and the gradient that is used
    negative_elbo: Tensor
    kl: Tensor
    measured: Tensor  #: how many rows those two are sums over. The others were given another task than the density
    named: dict[str, Tensor]  #: each part's own loss, and the penalty


class Objective(Trace_ELBO):
    """The ELBO or the importance-weighted bound of each row (Burda and others, 2016). It reads no scalar.

    At a Gaussian site the gradient leaves out the score term, whose mean is zero: for the ELBO that is the path
    derivative (Roeder, Wu and Duvenaud, 2017), and for the other bound the doubly reparameterised gradient (Tucker
    and others, 2019). Other continuous sites take plain gradients: scoring a draw again is slow for a flow, and the
    score's mean is not zero if the support moves. A discrete site takes the score-function gradient, in which the
    row's other draws are the baseline of each (Mnih and Rezende, 2016).

    A prior with a loss of its own learns by that from the posterior's draws. The encoder is then held to the
    standard normal, since an arbitrary loss is no density: following it, the latents could shrink or grow for ever.

    In training, the share `hiding` of the rows lose random cells, so that the encoder learns to do without any.
    """

    def __init__(
        self,
        tracer: Tracer,
        kl_weight: Tensor,
        draws: int = 1,
        importance: bool = False,
        free_bits: float = 0,
        hiding: float = 0,
        penalty: losses.Penalty | None = None,
    ):
        super().__init__(num_particles=draws, vectorize_particles=True)
        self.tracer, self.importance, self.free_bits, self.hiding = tracer, importance, free_bits, hiding
        self.kl_weight = kl_weight  # a tensor, since a captured step would freeze a Python number
        self.penalty, self.with_losses = penalty, losses.parts_with_losses(tracer)

    def names(self) -> list[str]:
        """Those of the losses that a step in training has beside the ELBO."""
        return self.with_losses + ["penalty"] * (self.penalty is not None)

    def _trains(self, kind: str) -> bool:
        """Whether this part's own loss applies now. In eval mode an encoder and a decoder are only their densities."""
        return kind in self.with_losses and self.tracer.model.parts[kind].training

    def measure(self, model: Callable, guide: Callable, *batch: Any) -> Loss:
        rows = len(batch[0])
        partial = int(self.hiding * rows) if self.tracer.model.training else 0
        hidden = _hide(batch[0], partial) if partial else None
        run = self.tracer.run(Batch(*batch), self.num_particles, stand_in=True, model=model, guide=guide, hidden=hidden)
        beta, drawn = self.kl_weight, run.drawn()
        kl = {name: self._kl(run, name) for name in run.guide}
        trained, plain, named = run, None, {}
        if self._trains("decoder"):
            trained, decoder_losses, plain = losses.DecoderLoss(self.tracer).apply(run)
            named["decoder"] = decoder_losses.detach().sum() / run.draws
        log_weights = trained.likelihood(weighted=True) - beta * total(kl.values())
        bound = self._bound(log_weights)
        penalties = None
        if self.penalty is not None and self.tracer.model.training:
            penalties = losses.penalties(self.penalty, self.tracer, Batch(*batch), run)

        for name, site in drawn.items() if torch.is_grad_enabled() else ():
            if not site["fn"].has_rsample:
                reward = log_weights
            elif support(site["fn"]).is_discrete and name in kl:
                reward = -beta * kl[name]  # straight-through: every other term has a gradient through the draw
            else:
                if self.importance and name in kl and self._drops_score(run, name):
                    _scale_gradient(site["value"], 1 - beta + beta * log_weights.detach().softmax(0))
                continue
            bound = bound + (self._advantage(reward.detach()) * _gradient_of(run.density(site))).sum(0)

        added = {}
        if self._trains("encoder"):
            added["encoder"] = losses.encoder_loss(self.tracer, Batch(*batch)).sum()
        if penalties is not None:
            added["penalty"] = rows * penalties.mean()
            bound = bound - _score_terms(run, rows * penalties.detach())
        if prior_losses := run.own_losses():
            added["prior"] = total(prior_losses).sum() / run.draws

        # What is reported comes from the rows that are whole, and that were scored by their density.
        with torch.no_grad():
            total_kl = run.total_kl()
            loss = total([total_kl - (run if plain is None else trained).likelihood(), *prior_losses])
            terms = torch.stack([loss, total_kl, torch.ones_like(loss)])
            terms = terms if plain is None else torch.where(plain, terms, 0)
            negative_elbo, kl_term, measured = terms[..., partial:].sum((1, 2)) / run.draws
        named |= {name: value.detach() for name, value in added.items()}
        return Loss(total([-bound.sum(), *added.values()]), negative_elbo, kl_term, measured, named)

    def _kl(self, run: Run, name: str) -> Tensor:
        """A site's KL term, with the gradient that is used and the floor of `free_bits`."""
        split = bool(self.free_bits) and run.splits(name)
        kl = run.kl(name, weighted=True, split=split)
        if run.guide[name]["is_observed"]:
            return kl
        if self._drops_score(run, name):
            kl = kl - _gradient_of(run.density(run.guide[name], weighted=True, detached=True, split=split))
        if self.free_bits:
            floor = self.free_bits * (1 if split else self.tracer.structure.latents[name].width)
            kl = torch.where(kl.detach().mean((0, 1)) > floor, kl, floor)
        return kl.sum(2) if split else kl

    def _drops_score(self, run: Run, name: str) -> bool:
        site = run.guide[name]
        if not (torch.is_grad_enabled() and run.density(site).requires_grad):
            return False
        if not self.importance:
            return is_gaussian(site["fn"]) or not site["fn"].has_rsample or support(site["fn"]).is_discrete
        if site["fn"].has_rsample and support(site["fn"]).is_discrete:
            raise ValueError(f"the site {name!r} is straight-through, which has no gradient for objective='iwae'")
        # The doubly reparameterised gradient is known to be right only for one plain latent site.
        # It scales all that reaches z, so it would scale a penalty's gradient too.
        plain = run.plates.depth == 1 and type(site["scale"]) is float and site["scale"] == 1 and self.penalty is None
        return is_gaussian(site["fn"]) and site["fn"].has_rsample and len(run.drawn()) == 1 and plain

    def _bound(self, log_weights: Tensor) -> Tensor:
        if self.importance:
            return log_weights.logsumexp(0) - math.log(len(log_weights))
        return log_weights[0] if len(log_weights) == 1 else log_weights.mean(0)

    def _advantage(self, reward: Tensor) -> Tensor:
        """How much each draw raises its row's bound, against one that is as good as the others on average."""
        draws = len(reward)
        if draws == 1:
            return reward
        others = (reward.sum(0) - reward) / (draws - 1)
        own = torch.eye(draws, dtype=torch.bool, device=reward.device)[..., None]
        return self._bound(reward) - self._bound(torch.where(own, others, reward[:, None]))

    def differentiable_loss(self, model: Callable, guide: Callable, *batch: Any) -> Tensor:
        return self.measure(model, guide, *batch).surrogate

    @torch.no_grad()
    def loss(self, model: Callable, guide: Callable, *batch: Any) -> float:
        return float(self.differentiable_loss(model, guide, *batch))

    def loss_and_grads(self, model: Callable, guide: Callable, *batch: Any) -> float:
        loss = self.differentiable_loss(model, guide, *batch)
        loss.backward()
        return loss.item()


def _score_terms(run: Run, costs: Tensor) -> Tensor | float:
    """For each row: zero, with the gradient of a cost of each draw by the latents that have no `rsample`."""
    scores = [_gradient_of(run.density(site)) for site in run.drawn().values() if not site["fn"].has_rsample]
    if not scores:
        return 0.0
    baselines = (costs.sum() - costs) / max(1, len(costs) - 1)
    return ((costs - baselines)[:, None] * total(scores)).mean(0)


def _hide(x: Tensor, rows: int) -> Tensor:
    """A mask of random cells in the first rows. Each row has its own share of them, more often small than large."""
    whole = torch.zeros_like(x[rows:], dtype=torch.bool)
    share = torch.rand(rows, *[1] * (x.ndim - 1), device=x.device).square()
    return torch.cat([torch.rand(rows, *x.shape[1:], device=x.device) < share, whole])


def _gradient_of(value: Tensor) -> Tensor:
    """Zero, with the gradient of `value`."""
    return value - value.detach()


def _scale_gradient(z: Tensor, factor: Tensor) -> None:
    """Multiply the gradient that reaches `z` by a factor for each draw and row."""
    if z.requires_grad:
        z.register_hook(lambda grad: (grad.reshape(factor.numel(), -1) * factor.reshape(-1, 1)).reshape(grad.shape))


class StockObjective(Objective):
    """A Pyro ELBO instance, which runs its own backward pass. A second pass measures what is reported."""

    def __init__(self, tracer: Tracer, kl_weight: Tensor, elbo: ELBO):
        super().__init__(tracer, kl_weight)
        self.elbo: Any = elbo

    def names(self) -> list[str]:
        return []  # it gives only their sum

    def measure(self, model: Callable, guide: Callable, *batch: Any) -> Loss:
        vae = self.tracer.model

        def with_a_parameter(*batch: Tensor) -> Any:
            with OwnSites(vae, vae.site_parameters, vae.schema):  # stock ELBOs skip backward if they see none
                pyro.param("_weights", next(weight for weight in vae.parameters() if weight.requires_grad))
            return model(*batch)

        with (
            _Weigh(float(self.kl_weight)),
            losses.DecoderLoss(self.tracer) if self._trains("decoder") else nullcontext(),
        ):
            method = self.elbo.loss_and_grads if torch.is_grad_enabled() else self.elbo.loss
            value = method(with_a_parameter, guide, *arguments(vae, Batch(*batch)))
        with torch.no_grad(), mode(vae, False):
            loss = super().measure(model, guide, *batch)
        return loss._replace(surrogate=torch.as_tensor(value).detach().to(loss.kl))

    def loss_and_grads(self, model: Callable, guide: Callable, *batch: Any) -> float:
        return float(self.differentiable_loss(model, guide, *batch))


class _Weigh(Messenger):
    """Scales the latent sites alone."""

    def __init__(self, weight: float):
        super().__init__()
        self.weight = weight

    def _pyro_sample(self, site: Any) -> None:
        if not site["is_observed"] and not site_is_subsample(site):
            site["scale"] = site["scale"] * self.weight


class PriorObjective(Objective):
    """The ELBO as a function of the prior alone, on rows made by `posterior_draws`.

    It spares a model that is stated in the usual way the encoder and the decoder in each step.
    """

    def measure(self, model: Callable, guide: Callable, *batch: Any) -> Loss:
        vae = self.tracer.model
        likelihood, posterior, z = batch[0].to(first_tensor(vae)).split([1, 1, vae.latent], -1)
        y = batch[1] if len(batch) > 1 else None
        site = {"fn": vae.run_prior(None if y is None else vae.schema.one_hot(y, z.dtype)), "value": z}
        log_prior = scored_as(site, stand_in=True).log_prob(z).sum()
        kl = posterior.sum() - log_prior.detach()
        own = {"prior": own_loss(site)(z).sum()} if own_loss(site) else {}
        reported = total([kl - likelihood.sum(), *own.values()]).detach()
        named = {name: value.detach() for name, value in own.items()}
        return Loss(total([-log_prior, *own.values()]), reported, kl, torch.full_like(kl, z.shape[0]), named)


def posterior_draws(tracer: Tracer, rows: Rows, epochs: int) -> list[Rows]:
    """Rows of log p(x|z), log q(z|x) and z, with a fresh z for each epoch, as far as memory allows.

    Encoder and decoder each run once for each row, so the first column belongs to a draw of its own.
    """
    latent = tracer.model.latent
    count = max(1, min(epochs, 32, 2**26 // (len(rows) * latent)))

    ys: list[Tensor] = []

    def draw(batch: Batch) -> Tensor:
        ys.extend(() if batch.y is None else [batch.y.cpu()])
        run = tracer.run(batch)
        q = run.guide["z"]["fn"]
        z = q(torch.Size([count]))
        columns = [run.likelihood().expand(count, -1)[..., None], q.log_prob(z)[..., None], z.to(run.likelihood())]
        return torch.cat(columns, -1).transpose(0, 1)

    table = per_row(tracer, rows, draw)
    schema, y = Schema((latent + 2,), rows.schema.classes, rows.schema.context), torch.cat(ys) if ys else None
    return [Arrays(schema, table[:, k], y) for k in range(count)]
