"""The stages of a check."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Size, Tensor, nn
from torch.distributions import Distribution, constraints

from ..data.containers import as_array, take
from ..distributions import flattened, support
from ..distributions.adapter import Adapter
from ..parts import contract
from ..parts.steps import advance, refuse_foresight, takes_past
from ..registry import PRIORS, Spec
from ..runtime import CPU, callers_device, cpu_by_default, first_tensor, isolated, on_its_device, seeded, setting
from ..vae import VAE
from .density import check_density, require


def check_prior(prior: Spec, latent: Any = None, **settings: Any) -> None:
    """Check shapes, normalisation, draws, far gradients, moves and reloading.

    The density is integrated over the support that the distribution declares, or else over all real vectors. A prior
    over time is checked for its shapes, for each step's density, and for looking ahead.

    Args:
        prior: The prior.
        latent: By default a module's own, or 2. Above about 8, only gross errors of density are found.
        settings: More arguments for the `VAE` that it is tried in, such as `shape`.
    """
    if takes_past(PRIORS.source(prior)):
        _check_over_time(prior, latent or 2, settings)
    else:
        _check("prior", prior, latent, settings)


def check_encoder(
    encoder: Spec, shape: tuple[int, ...] | None = None, latent: Any = None, *, rows: Any = None, **settings: Any
) -> None:
    """As `check_prior`, for an encoder. It also checks leading axes and `rsample`.

    Args:
        encoder: The encoder.
        shape: That of one row. By default that of `rows`, or `(4,)`.
        latent: As in `check_prior`.
        rows: A few examples of what the encoder takes. By default it is tried on zeros and ones.
        settings: As in `check_prior`.
    """
    rows = None if rows is None else take(as_array(rows)).cpu()
    _check("encoder", encoder, latent, {"shape": shape or ((4,) if rows is None else rows.shape[1:]), **settings}, rows)


def check_decoder(decoder: Spec, shape: tuple[int, ...] = (2,), latent: Any = None, **settings: Any) -> None:
    """As `check_prior`, for a decoder to rows of this shape. It also checks leading axes."""
    _check("decoder", decoder, latent, {"shape": shape, **settings})


@cpu_by_default
def _check(kind: str, spec: Spec, latent: Any, settings: dict[str, Any], rows: Tensor | None = None) -> None:
    def build(seed: int) -> VAE:
        given = copy.deepcopy(spec).cpu() if isinstance(spec, nn.Module) else spec
        size = latent or (None if isinstance(spec, nn.Module) else 2)
        with seeded(seed):
            return VAE(**{"shape": (4,), kind: given, "latent": size, **settings}).float().eval()

    with isolated(), seeded(0), setting(callers_device, CPU):
        with stage(kind, "has the wrong shape, or cannot be built"):
            vae = build(0)
        _shake(vae.parts[kind])
        given = torch.randn(3, vae.latent) if kind == "decoder" else torch.rand(3, *vae.shape).round()
        if rows is not None:
            given = vae.schema.rows(rows[:3]).float()
        with stage(kind, "has the wrong shape"), torch.no_grad():
            _shapes(vae, kind, given)
        with stage(kind, "is not a proper distribution"), torch.no_grad():
            try:
                if not contract.estimates_density(vae.parts[kind]):
                    check_density(_distribution(vae, kind, given[:1]))
            except NotImplementedError:  # a prior with a loss of its own need have no density
                if _own_loss(vae, kind, torch.zeros(1, vae.latent)) is None:
                    raise
        with stage(kind, "has bad gradients"):
            _gradients(vae, kind, given, stretch=rows is None)
        with stage(kind, "does not follow .to(); keep its tensors in parameters or buffers"):
            _moves(vae, kind, given)
        with stage(kind, "does not survive reloading; keep its state in parameters or buffers"), torch.no_grad():
            twin = build(1)
            twin.load_state_dict(vae.state_dict())
            value = _distribution(vae, kind, given).sample(Size([8]))
            before, after = (_score(model, kind, given, value) for model in (vae, twin))
            require(torch.allclose(before, after), "built under another seed, it gives other densities")


@cpu_by_default
def _check_over_time(spec: Spec, latent: int, settings: dict[str, Any]) -> None:
    with isolated(), seeded(0), setting(callers_device, CPU), torch.no_grad():
        with stage("prior", "has the wrong shape, or cannot be built"):
            given = copy.deepcopy(spec).cpu() if isinstance(spec, nn.Module) else spec
            vae = VAE.from_data(torch.randn(8, 12, 2), domain="series", prior=given, latent=latent, **settings).eval()
        _shake(prior := vae.prior)
        past = torch.randn(1, 5, latent)
        y = torch.ones(1, vae.schema.y_width) if "prior" in vae.config.conditioned else None
        with stage("prior", "is not a proper distribution"):
            refuse_foresight(prior, y, past.new_zeros(latent))
            check_density(advance(prior, past[:, :1], None, y)[0])
        with stage("prior", "gives another distribution step by step than at once"):
            at_once = advance(prior, past, None, y)[0].log_prob(past)[:, -1]
            last, _ = advance(prior, past[:, -1:], advance(prior, past[:, :-1], None, y)[1], y)
            require(torch.allclose(last.log_prob(past[:, -1:])[:, -1], at_once, 1e-3, 1e-3), "see its method advance")


def _shake(part: nn.Module) -> None:
    """Move the weights off their start, where a flow is the identity."""
    for weight in part.parameters():
        weight.data += 0.2 * torch.randn_like(weight) / math.sqrt(weight[0].numel() if weight.ndim > 1 else 1)


@contextmanager
def stage(kind: str, complaint: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # whatever a part raises is a finding
        raise AssertionError(f"the {kind} {complaint}: {str(error) or type(error).__name__}") from error


def _distribution(vae: VAE, kind: str, given: Tensor) -> Distribution:
    """The part's distribution at some rows or latents, of which a conditioned prior takes only the number."""
    given, width = given.to(first_tensor(vae)), vae.schema.y_width if kind in vae.config.conditioned else 0
    leading = given.shape[: -1 if kind == "decoder" else -len(vae.shape)]
    y = given.new_ones(*leading, width) if width else None
    if kind == "prior":
        return flattened(contract.call_prior(vae.prior, y, given.dtype), vae.config.grid)
    return flattened(
        contract.call(vae.parts[kind], given, y, given.dtype), vae.config.grid if kind == "encoder" else ()
    )


def _score(vae: VAE, kind: str, given: Tensor, value: Tensor) -> Tensor:
    """The log-density of the value. For a prior that has no exact one, minus its own loss, under fixed noise."""
    distribution = _distribution(vae, kind, given)
    if contract.estimates_density(vae.parts[kind]) and (loss := _own_loss(vae, kind, value)) is not None:
        return -loss
    try:
        return distribution.log_prob(value)
    except NotImplementedError:
        if (loss := _own_loss(vae, kind, value)) is None:
            raise
        return -loss


def _own_loss(vae: VAE, kind: str, z: Tensor) -> Tensor | None:
    loss = vae.run_prior(z.new_ones(1, vae.schema.y_width) if vae.schema.y_width else None) if kind == "prior" else None
    with seeded(0):
        return loss.loss(z) if isinstance(loss, Adapter) and loss.loss else None


def _shapes(vae: VAE, kind: str, given: Tensor) -> None:
    distribution = _distribution(vae, kind, torch.stack([given, given]))
    batch = () if kind == "prior" and not (vae.schema.y_width and kind in vae.config.conditioned) else (2, len(given))
    value = distribution.sample(Size([5]))
    expected = (5, *batch, *(vae.shape if kind == "decoder" else (vae.latent,)))
    require(value.shape == expected, f"with leading axes, its draws have shape {tuple(value.shape)}, not {expected}")
    found = _score(vae, kind, torch.stack([given, given]), value).shape
    require(found == (5, *batch), f"log_prob has shape {tuple(found)}, not {(5, *batch)}")


def _takes(vae: VAE, kind: str, given: Tensor) -> bool:
    """Whether the part takes these values. An encoder that looks its cells up, as codes, has only so many."""
    try:
        _distribution(vae, kind, given)
    except IndexError:
        return False
    except RuntimeError as error:
        return "smaller than num_classes" not in str(error)  # from `one_hot`
    return True


def _gradients(vae: VAE, kind: str, given: Tensor, stretch: bool) -> None:
    weights = [p for p in vae.parts[kind].parameters() if p.requires_grad]
    value = _distribution(vae, kind, given).sample()
    values = support(_distribution(vae, kind, given))
    if kind != "prior":
        given = far = (30 * given if stretch and _takes(vae, kind, 30 * given) else given.clone()).requires_grad_()
    elif values is constraints.real:
        value = far = (30 * torch.randn(64, *value.shape)).requires_grad_()
    else:  # only its own draws are sure to lie on its support
        value = far = value.float().requires_grad_(not values.is_discrete)
    if kind == "encoder":
        distribution = _distribution(vae, kind, far)
        value = distribution.rsample() if distribution.has_rsample else distribution.sample()
        require(value.requires_grad or not distribution.has_rsample, "rsample has no gradient")
    for name, score in {"log-density": _score(vae, kind, given, value), "loss": _own_loss(vae, kind, value)}.items():
        if score is None:
            continue
        require(score.isfinite().all(), f"far from the origin its {name} is not finite")
        if score.requires_grad:
            sources = [tensor for tensor in (far, *weights) if tensor.requires_grad]
            grads = torch.autograd.grad(score.sum(), sources, materialize_grads=True)
            require(all(grad.isfinite().all() for grad in grads), "far from the origin they are not finite")
        else:  # a flat density has none
            require(kind == "prior" and not weights and values is not constraints.real, f"its {name} has no gradient")


def _moves(vae: VAE, kind: str, given: Tensor) -> None:
    value = _distribution(vae, kind, given).sample()
    expected, twin = _score(vae, kind, given, value), copy.deepcopy(vae).double()
    precise = _distribution(twin, kind, given)
    found = _score(twin, kind, given, value.double() if value.is_floating_point() else value)
    drawn = precise.sample()
    require(found.dtype == torch.float64 and drawn.dtype != torch.float32, "after .double() it gives float32")
    noisy = _own_loss(vae, kind, value) is not None  # a seed gives other noise in another dtype
    require(noisy or torch.allclose(found.float(), expected, rtol=1e-3, atol=1e-2), "float32 and float64 disagree")

    # With no GPU, the meta device shows a tensor left behind. It cannot run what reads values, which is allowed.
    device = "cuda" if torch.cuda.is_available() else "meta"
    try:
        with on_its_device(moved := copy.deepcopy(vae).to(device)):
            _score(moved, kind, given, value.to(device))
    except RuntimeError as error:
        if device == "cuda" or "device" in str(error):
            raise
