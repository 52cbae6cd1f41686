"""Variational autoencoders in Pyro, with priors, encoders and decoders that plug in freely."""

from torch.distributions import Distribution as _Distribution

# Importing Pyro turns torch's validation on for the whole process, and importing Zuko turns it off.
_validating = _Distribution._validate_args

from . import priors  # noqa: E402  # registered before the domains' own

# isort: split
from . import datasets, domains, export, plot, testing  # noqa: E402
from .comparison import Comparison, compare  # noqa: E402
from .data import Domain, register_domain  # noqa: E402
from .domains.tables import Audit, audit  # noqa: E402
from .inference.report import Report  # noqa: E402
from .registry import register_decoder, register_encoder, register_net, register_prior  # noqa: E402
from .training import History  # noqa: E402
from .vae import VAE  # noqa: E402

_Distribution.set_default_validate_args(_validating)

__version__ = "0.3.0"
__all__ = [
    "VAE",
    "Audit",
    "Comparison",
    "Domain",
    "History",
    "Report",
    "audit",
    "compare",
    "datasets",
    "domains",
    "export",
    "plot",
    "priors",
    "register_decoder",
    "register_domain",
    "register_encoder",
    "register_net",
    "register_prior",
    "testing",
]
