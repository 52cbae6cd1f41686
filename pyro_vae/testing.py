"""Checks for a prior, encoder or decoder of your own. Each raises an `AssertionError` that says what is wrong.

A part is given as to `VAE`: by name, as a factory or as a module. A name or factory also lets the check build
it twice, to find state that saving would lose. The checks are seeded, and work on a copy whose weights are
nudged, since many parts start as a plain Gaussian that would hide a fault.
"""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from pyro.distributions import MultivariateStudentT
from torch import Size, Tensor, nn
from torch.distributions import Distribution, Independent

from .distributions import bounds, support
from .parts import contract
from .registry import Spec
from .runtime import first_tensor, isolated, seeded
from .vae import VAE

__all__ = ["check_decoder", "check_encoder", "check_prior"]

DRAWS = 20_000


def check_prior(prior: Spec, latent: int | None = None, **settings: Any) -> None:
    """Check shapes, normalisation, draws, far gradients, moves and reloading.

    Args:
        prior: The prior.
        latent: By default a module's own, or 2. Above about 8, only gross errors of density are found.
        settings: More arguments for the `VAE` that it is tried in, such as `shape`.
    """
    _check("prior", prior, latent, settings)


def check_encoder(encoder: Spec, shape: tuple[int, ...] = (4,), latent: int | None = None, **settings: Any) -> None:
    """As `check_prior`, for an encoder of rows of this shape. It also checks leading axes and `rsample`."""
    _check("encoder", encoder, latent, {"shape": shape, **settings})


def check_decoder(decoder: Spec, shape: tuple[int, ...] = (2,), latent: int | None = None, **settings: Any) -> None:
    """As `check_prior`, for a decoder to rows of this shape. It also checks leading axes."""
    _check("decoder", decoder, latent, {"shape": shape, **settings})


def _check(kind: str, spec: Spec, latent: int | None, settings: dict[str, Any]) -> None:
    def build(seed: int) -> VAE:
        given = copy.deepcopy(spec).cpu() if isinstance(spec, nn.Module) else spec
        size = latent or (None if isinstance(spec, nn.Module) else 2)
        with seeded(seed):
            return VAE(**{"shape": (4,), kind: given, "latent": size, **settings}).float().eval()

    with isolated(), seeded(0):
        with _stage(kind, "has the wrong shape, or cannot be built"):
            vae = build(0)
        for parameter in vae.parts[kind].parameters():
            parameter.data += (
                0.2 * torch.randn_like(parameter) / math.sqrt(parameter[0].numel() if parameter.ndim > 1 else 1)
            )
        given = torch.randn(3, vae.latent) if kind == "decoder" else torch.rand(3, *vae.shape).round()
        with _stage(kind, "has the wrong shape"), torch.no_grad():
            _shapes(vae, kind, given)
        with _stage(kind, "is not a proper distribution"), torch.no_grad():
            _density(_distribution(vae, kind, given[:1]))
        with _stage(kind, "has bad gradients"):
            _gradients(vae, kind, given)
        with _stage(kind, "does not follow .to(); keep its tensors in parameters or buffers"):
            _moves(vae, kind, given)
        with _stage(kind, "does not survive reloading; keep its state in parameters or buffers"), torch.no_grad():
            twin = build(1)
            twin.load_state_dict(vae.state_dict())
            value = _distribution(vae, kind, given).sample(Size([8]))
            before, after = (_distribution(model, kind, given).log_prob(value) for model in (vae, twin))
            _require(torch.allclose(before, after), "built under another seed, it gives other densities")


@contextmanager
def _stage(kind: str, complaint: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # whatever a part raises is a finding
        raise AssertionError(f"the {kind} {complaint}: {str(error) or type(error).__name__}") from error


def _require(condition: Any, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def _distribution(vae: VAE, kind: str, given: Tensor) -> Distribution:
    if kind == "prior":
        return vae.prior()
    given, width = given.to(first_tensor(vae)), vae.schema.y_width
    leading = given.shape[: -1 if kind == "decoder" else -len(vae.shape)]
    y = given.new_ones(*leading, width) if width else None
    return contract.call(vae.parts[kind], given, y, given.dtype)


def _shapes(vae: VAE, kind: str, given: Tensor) -> None:
    distribution = _distribution(vae, kind, torch.stack([given, given]))
    batch = () if kind == "prior" else (2, len(given))
    value = distribution.sample(Size([5]))
    expected = (5, *batch, *(vae.shape if kind == "decoder" else (vae.latent,)))
    _require(value.shape == expected, f"with leading axes, its draws have shape {tuple(value.shape)}, not {expected}")
    found = distribution.log_prob(value).shape
    _require(found == (5, *batch), f"log_prob has shape {tuple(found)}, not {(5, *batch)}")


def _density(distribution: Distribution) -> None:
    """Integrate the density, and compare the quantiles that it implies with those of the sampler."""
    shape = (*distribution.batch_shape, *distribution.event_shape)
    score: Callable[[Tensor], Tensor] = distribution.log_prob
    values = support(distribution)
    if isinstance(distribution, Independent) and not distribution.base_dist.event_shape:
        # Independent cells are checked one by one, which stays sharp however many there are.
        draws = distribution.sample(Size([max(500, DRAWS * 4 // max(4, math.prod(shape)))])).flatten(1).double()
        points, log_volume = _line(draws, values)
        cells = distribution.base_dist.log_prob(points.float().reshape(-1, *shape)).flatten(1)
        some = draws[:8].float().reshape(-1, *shape)
        summed = distribution.base_dist.log_prob(some).flatten(1).sum(1)
        _require(
            torch.allclose(score(some).flatten(), summed, atol=1e-3),
            "it is not normalised: log_prob is not the sum over its cells",
        )
        weights = (cells + log_volume).exp().nan_to_num(0)
        error = torch.zeros(())
    elif values.is_discrete:
        _require(
            score(distribution.sample(Size([100]))).max() <= 1e-4, "it is not normalised: a probability is above 1"
        )
        return
    else:
        draws = distribution.sample(Size([DRAWS])).flatten(1).double()
        points, log_volume = _cloud(draws)
        low, high = bounds(values)
        inside = ((points >= low) & (points <= high)).all(1)
        weights = (score(points.float().reshape(-1, *shape)).flatten() + log_volume).exp().nan_to_num(0) * inside
        error = weights.std() * math.sqrt(len(weights))
        # Sums and differences of neighbours show a sampler that has the marginals right and no more.
        points, draws = (torch.cat([v, v + v.roll(1, 1), v - v.roll(1, 1)], 1) for v in (points, draws))
        weights = weights[:, None]

    mass = weights.sum(0)
    worst = float(mass[(mass - 1).abs().argmax()])
    _require(
        abs(worst - 1) < 0.02 + 5 * error.clamp(max=0.1), f"it is not normalised: its density integrates to {worst:.3g}"
    )
    for cut in draws.quantile(draws.new_tensor([0.05, 0.25, 0.5, 0.75, 0.95]), 0, interpolation="lower"):
        gap = float(((weights * (points <= cut)).sum(0) / mass - (draws <= cut).double().mean(0)).abs().max())
        allowed = 0.005 + 2.5 / math.sqrt(len(draws)) + 3 * error
        _require(gap < allowed, f"its draws do not follow its density: a quantile is off by {gap:.0%} of the mass")


def _line(draws: Tensor, values: Any) -> tuple[Tensor, Tensor]:
    """Quadrature points for each cell, and the log of their widths. They are densest among the draws."""
    low, high = bounds(values)
    if values.is_discrete:
        low, high = max(low, 3 * float(draws.min().clamp(max=0)) - 20), min(high, 3 * float(draws.max()) + 20)
        return torch.arange(low, high + 1).to(draws)[:, None].expand(-1, draws.shape[1]), torch.zeros(())
    first, middle, third = draws.quantile(draws.new_tensor([0.25, 0.5, 0.75]), 0)
    angles = torch.linspace(-math.pi / 2, math.pi / 2, 4002).to(draws)[1:-1, None]
    edges = (middle + (third - first) * angles.tan()).clamp(low, high)
    return (edges[1:] + edges[:-1]) / 2, edges.diff(dim=0).log()


def _cloud(draws: Tensor) -> tuple[Tensor, Tensor]:
    """Points from a heavy-tailed cover of the draws, and the log of the volume that each stands for."""
    low, high = draws.quantile(draws.new_tensor([0.01, 0.99]), 0)
    bulk = draws.clamp(low, high)
    covariance = torch.atleast_2d(bulk.T.cov())
    cover = MultivariateStudentT(
        draws.new_tensor(3.0), bulk.mean(0), torch.linalg.cholesky(covariance + 1e-6 * covariance.diag().diag())
    )
    points = cover.sample(Size([2 * DRAWS]))
    return points, -cover.log_prob(points) - math.log(len(points))


def _gradients(vae: VAE, kind: str, given: Tensor) -> None:
    weights = [p for p in vae.parts[kind].parameters() if p.requires_grad]
    far = (30 * (torch.randn(64, vae.latent) if kind == "prior" else given)).requires_grad_()
    distribution = _distribution(vae, kind, far)
    if kind == "encoder":
        value = distribution.rsample()
        _require(value.requires_grad, "rsample has no gradient")
    else:
        value = far if kind == "prior" else _distribution(vae, kind, given).sample()
    log_prob = distribution.log_prob(value)
    _require(log_prob.isfinite().all(), "far from the origin its log-density is not finite")
    _require(log_prob.requires_grad, "log_prob has no gradient")
    grads = torch.autograd.grad(log_prob.sum(), [far, *weights], materialize_grads=True)
    _require(all(grad.isfinite().all() for grad in grads), "far from the origin they are not finite")


def _moves(vae: VAE, kind: str, given: Tensor) -> None:
    value = _distribution(vae, kind, given).sample()
    expected = _distribution(vae, kind, given).log_prob(value)
    precise = _distribution(copy.deepcopy(vae).double(), kind, given)
    found = precise.log_prob(value.double() if value.is_floating_point() else value)
    drawn = precise.sample()
    _require(found.dtype == torch.float64 and drawn.dtype != torch.float32, "after .double() it gives float32")
    _require(torch.allclose(found.float(), expected, rtol=1e-3, atol=1e-2), "float32 and float64 disagree")

    # With no GPU, the meta device shows a tensor left behind. It cannot run what reads values, which is allowed.
    device = "cuda" if torch.cuda.is_available() else "meta"
    try:
        _distribution(copy.deepcopy(vae).to(device), kind, given).log_prob(value.to(device))
    except RuntimeError as error:
        if device == "cuda" or "device" in str(error):
            raise
