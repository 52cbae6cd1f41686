"""The log-densities in a run of `guide` and `model`, from which training and evaluation both derive."""

from collections.abc import Callable
from typing import NamedTuple

from pyro.infer import Trace_ELBO
from torch import Tensor
from torch.distributions import Distribution


class Terms(NamedTuple):
    """The log-densities of each draw, with the shape `(draws, rows)`."""

    likelihood: Tensor
    prior: Tensor
    posterior: Tensor
    z: Tensor
    q: Distribution  #: the posterior
    p: Distribution  #: the decoder's distribution at z


class Tracer(Trace_ELBO):
    """A `Trace_ELBO` that keeps each row's and each draw's terms apart, and reads no scalar."""

    def __init__(self, draws: int = 1):
        super().__init__(num_particles=draws, vectorize_particles=True, max_plate_nesting=1)

    def terms(self, model: Callable, guide: Callable, *batch: Tensor | None) -> Terms:
        model_trace, guide_trace = next(self._get_traces(model, guide, batch, {}))
        sites = {*model_trace.stochastic_nodes, *model_trace.observation_nodes, *guide_trace.stochastic_nodes}
        if sites != {"x", "z"}:
            raise ValueError(
                f"a part has the Pyro sites {sorted(sites - {'x', 'z'})}: a part must only return a distribution. "
                "Train a model with more sites by stock SVI"
            )
        x, p, q = model_trace.nodes["x"], model_trace.nodes["z"], guide_trace.nodes["z"]
        densities = (site["log_prob"].reshape(self.num_particles, -1) for site in (x, p, q))
        return Terms(*densities, q["value"], q["fn"], x["fn"])  # type: ignore[call-arg]
