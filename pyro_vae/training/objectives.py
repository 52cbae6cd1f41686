"""What a step minimises. Each objective gives a loss to differentiate, and the unweighted terms to report."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import pyro
import torch
from pyro.infer import ELBO
from pyro.poutine.messenger import Messenger
from torch import Tensor

from ..data import Arrays, Batch, Rows, Schema
from ..distributions import is_flow
from ..inference.evaluation import per_row
from ..inference.tracing import Tracer
from ..runtime import first_tensor, mode

if TYPE_CHECKING:
    from ..vae import VAE


class Loss(NamedTuple):
    """Sums over the rows of a batch."""

    surrogate: Tensor  #: has the objective's value and the gradient that is used
    negative_elbo: Tensor
    kl: Tensor


class Objective(Tracer):
    """The ELBO or, with several draws, the importance-weighted bound of each row (Burda and others, 2016).

    The encoder's gradient leaves out the score term, whose mean is zero: with one draw that is the path
    derivative (Roeder, Wu and Duvenaud, 2017), and with more the doubly reparameterised gradient (Tucker and
    others, 2019). Both score a draw a second time, which is slow for a flow, so flows take plain gradients.
    """

    def __init__(self, draws: int, kl_weight: Tensor):
        super().__init__(draws)
        self.kl_weight = kl_weight  # a tensor, since a captured step would freeze a Python number

    def measure(self, model: Callable, guide: Callable, *batch: Tensor | None) -> Loss:
        terms = self.terms(model, guide, *batch)
        draws, beta = self.num_particles, self.kl_weight
        kl = terms.posterior - terms.prior
        path = not is_flow(terms.q) and terms.posterior.requires_grad
        if path:
            score = terms.q.log_prob(terms.z.detach())
            kl = kl - (score - score.detach())
        log_weights = terms.likelihood - beta * kl
        if path and draws > 1:
            factor = 1 - beta + beta * log_weights.detach().softmax(0)
            terms.z.register_hook(lambda grad: grad * factor[..., None])
        bound = log_weights if draws == 1 else log_weights.logsumexp(0) - math.log(draws)
        total_kl = kl.detach().sum() / draws
        return Loss(-bound.sum(), total_kl - terms.likelihood.detach().sum() / draws, total_kl)

    def differentiable_loss(self, model: Callable, guide: Callable, *batch: Tensor | None) -> Tensor:
        return self.measure(model, guide, *batch).surrogate


class StockObjective(Objective):
    """A Pyro ELBO instance, which runs its own backward pass. A second pass measures what is reported."""

    def __init__(self, elbo: ELBO, vae: "VAE", kl_weight: Tensor):
        super().__init__(1, kl_weight)
        self.elbo: Any = elbo
        self.vae = vae

    def measure(self, model: Callable, guide: Callable, *batch: Tensor | None) -> Loss:
        def registering(*batch: Tensor | None) -> Any:
            self.vae._register()  # stock ELBOs skip the backward pass if they see no parameter site
            return model(*batch)

        with pyro.get_param_store().scope(), _Weigh(float(self.kl_weight)):
            value = self.elbo.loss_and_grads(registering, guide, *batch)
        with torch.no_grad(), mode(self.vae, False):
            loss = super().measure(model, guide, *batch)
        return loss._replace(surrogate=torch.as_tensor(value).detach().to(loss.kl))


class _Weigh(Messenger):
    """Scales the site `z` alone."""

    def __init__(self, weight: float):
        super().__init__()
        self.weight = weight

    def _pyro_sample(self, message: Any) -> None:
        if message["name"] == "z":
            message["scale"] = message["scale"] * self.weight


class PriorObjective(Objective):
    """The ELBO as a function of the prior alone, on rows made by `posterior_draws`."""

    def __init__(self, vae: "VAE", kl_weight: Tensor):
        super().__init__(1, kl_weight)
        self.vae = vae

    def measure(self, model: Callable, guide: Callable, *batch: Tensor | None) -> Loss:
        assert batch[0] is not None
        likelihood, posterior, z = batch[0].to(first_tensor(self.vae)).split([1, 1, self.vae.latent], -1)
        log_prior = self.vae.prior().log_prob(z).sum()
        kl = posterior.sum() - log_prior.detach()
        return Loss(-log_prior, kl - likelihood.sum(), kl)


def posterior_draws(vae: "VAE", rows: Rows, epochs: int) -> list[Rows]:
    """Rows of log p(x|z), log q(z|x) and z, with a fresh z for each epoch, as far as memory allows.

    Encoder and decoder each run once for each row, so the first column belongs to a draw of its own.
    """
    count = max(1, min(epochs, 32, 2**26 // (len(rows) * vae.latent)))

    def draw(batch: Batch) -> Tensor:
        terms = Tracer().terms(vae.model, vae.guide, *batch)
        z = terms.q.rsample(torch.Size([count]))
        columns = [terms.likelihood.expand(count, -1)[..., None], terms.q.log_prob(z)[..., None], z]
        return torch.cat(columns, -1).transpose(0, 1)

    table = per_row(vae, rows, draw)
    return [Arrays(Schema((vae.latent + 2,)), table[:, k]) for k in range(count)]
