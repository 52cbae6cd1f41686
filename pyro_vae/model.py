"""The model: three parts, joined by one Pyro `model` and one `guide`."""

import functools
import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import pyro
import torch
from torch import Tensor, nn

from . import decoders, encoders, priors  # noqa: F401  (importing them registers the built-in parts)
from .data import Domain, Schema
from .data.batch import move
from .data.labels import Name
from .data.ragged import before_the_end
from .distributions import flattened, to_pyro
from .distributions.adapter import Adapter
from .distributions.grids import with_outline
from .distributions.steps import over_steps
from .files import is_plain
from .limits import allowance
from .parts import building, contract, past, python_state, steps
from .parts.config import Config, describe_call
from .parts.sites import OwnSites, SiteParameters, left_out
from .registry import Spec
from .runtime import cpu_by_default, first_tensor, on_its_device, setting, uses_param_store

#: The methods that state the model.
STATEMENT = ("model", "guide", "prepare", "run_prior", "run_encoder", "run_decoder")


def _with_own_sites(method: Callable) -> Callable:
    """Wraps every `model` and `guide`: the VAE keeps their `pyro.param` sites, and shows stock SVI its weights."""

    @functools.wraps(method)
    def wrapper(self: Model, *arguments: Any, **options: Any) -> Any:
        present = self._present(arguments[0] if arguments else options.get("x"))
        with (
            OwnSites(self, self.site_parameters, self.schema),
            on_its_device(self),
            setting(steps.present_steps, present),
        ):
            result = method(self, *arguments, **options)
        if uses_param_store.get():
            self._register_weights()
        return result

    vars(wrapper)["has_own_sites"] = True
    return wrapper


class Model(nn.Module):
    """All that training and inference see of a [`VAE`][pyro_vae.VAE], which documents the arguments."""

    prior: nn.Module
    encoder: nn.Module
    decoder: nn.Module
    schema: Schema
    config: Config
    #: For a model from `from_data`: the arguments that its caller gave, each with the names of its options.
    stated: dict[str, list[str]] | None = None

    #: A subclass that overrides the statement of the model has to say these itself.
    capturable = True
    float64 = True

    @cpu_by_default
    def __init__(
        self,
        prior: Spec = "normal",
        encoder: Spec = "diagonal",
        decoder: Spec = "bernoulli",
        *,
        shape: int | tuple[int, ...] = (1, 28, 28),
        latent: int | tuple[Any, ...] | None = None,
        net: Spec | None = None,
        classes: int | Sequence[Name] = 0,
        context: int = 0,
        conditioned: Sequence[str] | None = None,
        missing: bool = False,
        layout: Domain | None = None,
    ):
        super().__init__()
        building.refuse_channels_last(shape)
        specs = {"prior": prior, "encoder": encoder, "decoder": decoder, "net": net}
        self.assemble(
            specs | {"latent": latent, "conditioned": conditioned},
            Schema.checked(shape, classes, context, missing, layout),
        )

    @_with_own_sites
    def model(self, x: Tensor | None = None, y: Tensor | None = None, *, n: int = 1) -> Tensor:
        """p(x, z) = p(x|z) p(z), with the sites `z` and `x` in the plate `batch`.

        With `x=None` it draws `n` examples, or one for each row of `y`.
        """
        x, y, n = self.prepare(x, y, n)
        with pyro.plate("batch", n, dim=-1):
            z = pyro.sample("z", self.run_prior(y))
            x = None if x is None else contract.cast(self.decoder, x, first_tensor(self).dtype)
            return pyro.sample("x", self.run_decoder(z, y), obs=x)

    @_with_own_sites
    def guide(self, x: Tensor | None = None, y: Tensor | None = None, *, n: int = 1) -> Tensor:
        """q(z|x), with the site `z` in the plate `batch`. With `x=None` it is the prior."""
        x, y, n = self.prepare(x, y, n)
        with pyro.plate("batch", n, dim=-1):
            return pyro.sample("z", self.run_prior(y) if x is None else self.run_encoder(x, y))

    def prepare(self, x: Tensor | None, y: Any, n: int = 1) -> tuple[Tensor | None, Tensor | None, int]:
        """The arguments of `model` and `guide` as the parts take them, with labels one-hot, and the number of rows."""
        schema, anchor = self.schema, first_tensor(self)
        if x is not None:
            x = schema.rows(x)
            n = x.shape[0]
        if not schema.y_width:
            return x, None, n
        if not schema.is_blend(y):
            y = schema.read_y(y, None if x is None and n == 1 else n, check=pyro.infer.is_validation_enabled())
            y = schema.one_hot(move(y, anchor.device), anchor.dtype)
        return x, y, y.shape[0]

    def run_prior(self, y: Tensor | None = None) -> Any:
        """The prior's distribution, ready for `pyro.sample`. The part gets `y` only if it is conditioned."""
        y, anchor = self._y_for("prior", y), first_tensor(self)
        if self.config.stepwise:
            present = steps.present_steps.get()
            present = anchor.new_ones(self.shape[0], dtype=torch.bool) if present is None else present
            return steps.prior_over_steps(self.prior, y, present, anchor.new_zeros(self.latent))
        distribution = flattened(contract.call_prior(self.prior, y, anchor.dtype), self.config.grid)
        loss = contract.own_loss(self.prior, y, anchor.dtype, distribution.event_shape[0])
        distribution = with_outline(distribution, self.config.outline, self.latent)
        return to_pyro(distribution) if loss is None else Adapter(distribution, loss=loss)

    def run_encoder(self, x: Tensor, y: Tensor | None = None) -> Any:
        """The same for the encoder. `x` and `y` are as `prepare` gives them."""
        distribution = contract.call(self.encoder, x, self._y_for("encoder", y), first_tensor(self).dtype)
        if self.config.stepwise:
            distribution = over_steps(distribution, before_the_end(x.isnan()))
        return to_pyro(flattened(distribution, self.config.grid), remember=True)

    def run_decoder(self, z: Tensor, y: Tensor | None = None) -> Any:
        """The same for the decoder."""
        count = self.shape[0] if (present := steps.present_steps.get()) is None else present.shape[1]
        z, y = steps.for_decoder(self.decoder, z, self._y_for("decoder", y), self.config.stepwise, count)
        return to_pyro(contract.call(self.decoder, z, y, first_tensor(self).dtype))

    def _present(self, x: Tensor | None) -> Tensor | None:
        """For ragged rows: which steps of each come before its end."""
        if x is None or not self.schema.ragged:
            return steps.present_steps.get()
        holes, hidden = self.schema.rows(x).isnan(), left_out.get()
        return before_the_end(holes if hidden is None else holes | hidden)

    def _y_for(self, kind: str, y: Tensor | None) -> Tensor | None:
        if y is None or kind not in self.config.conditioned:
            return None
        return y[..., self.schema.seen_by(kind)] if self.schema.classes and self.schema.context else y

    def sees_label(self, kind: str) -> bool:
        """Whether this part's distribution may depend on a row's label."""
        is_told = kind in self.config.conditioned and self.schema.seen_by(kind).start < self.schema.classes
        return is_told or (bool(self.schema.classes) and self.overrides_statement())

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for name in ("model", "guide"):
            if not hasattr(getattr(cls, name), "has_own_sites"):
                setattr(cls, name, _with_own_sites(getattr(cls, name)))
        if vars(cls).keys() & STATEMENT:
            cls.capturable, cls.float64 = (vars(cls).get(name, False) for name in ("capturable", "float64"))
        if cls.__init__ is not Model.__init__:
            cls.__init__ = _remembering_arguments(cls.__init__)  # type: ignore[method-assign]

    @classmethod
    def overrides_statement(cls) -> bool:
        """Whether this class states another model than the three parts joined in the usual way."""
        return any(getattr(cls, name) is not getattr(Model, name) for name in STATEMENT)

    @property
    def parts(self) -> dict[str, nn.Module]:
        """The prior, the encoder and the decoder, by name."""
        return {"prior": self.prior, "encoder": self.encoder, "decoder": self.decoder}

    @property
    def needs_float64(self) -> bool:
        """Whether some column, such as a timestamp, would lose its variation in float32."""
        return any(getattr(module, "needs_float64", False) for child in self.children() for module in child.modules())

    def assemble(self, specs: dict[str, Any], schema: Schema) -> None:
        """Build new parts, from the arguments of `VAE` that are not in the schema."""
        parts, self.config = building.build(specs, schema)
        self.schema, self.prior, self.encoder, self.decoder = schema, parts["prior"], parts["encoder"], parts["decoder"]
        self.site_parameters = SiteParameters()
        self.shape, self.latent = schema.shape, self.config.latent
        self.classes, self.context, self.missing = schema.classes, schema.context, schema.missing
        self.untrained_rows: dict[str, int] = {}  #: by each data set's identity: how many rows every fit held out
        #: What it was built from, if the default chose which parts see `y`. Unknown labels ask for another choice.
        self.specs = specs if specs["conditioned"] is None else None
        self.additions: list[dict[str, Any]] = []  #: for each `add_conditions`: what there was before, and its `labels`
        self._name = _unique_name()

    def reassemble(self, specs: dict[str, Any]) -> None:
        """`assemble`, for the same data, on the same device and in the same dtype."""
        anchor = first_tensor(self)
        self.assemble(specs, self.schema)
        self.to(anchor).train(self.training)

    def add_conditions(self, classes: int | Sequence[Name], context: int, labels: Sequence[int]) -> None:
        """Take these classes and this context, which begin with the old ones.

        The parts get new weights for the new columns of the context, and for the `labels` at these positions.
        """
        old = self.schema
        new = Schema.checked(old.shape, classes, context, old.missing, None)
        self.schema = replace(old, classes=new.classes, class_names=new.class_names, context=new.context)
        self.classes, self.context = new.classes, new.context
        for kind in self.config.conditioned:
            columns = labels if new.seen_by(kind).start < new.classes else range(old.context, new.context)
            if columns and not hasattr(self.parts[kind], "extend"):
                raise ValueError(f"the {kind}, a {type(self.parts[kind]).__name__}, has no method extend for a new y")
            if columns:
                self.parts[kind].extend(list(columns))  # type: ignore[operator]
        before = {"classes": list(old.class_names) or old.classes, "context": old.context}
        self.additions, self.specs = [*self.additions, before | {"labels": list(labels)}], None

    def replace_prior(self, prior: Spec, conditioned: tuple[str, ...]) -> None:
        """Put a fresh prior in the place of the present one."""
        if self.additions and "prior" in conditioned:
            raise ValueError("an extended model keeps its conditioned prior: call with_prior first, and then extend")
        with allowance():
            module, described = building.build_prior(
                prior, self.latent, self.config.grid, self.schema, conditioned, self.encoder, self.config.stepwise
            )
        self.prior = module.to(first_tensor(self)).train(self.training)
        past.past_of(self.prior)  # from now on its state dict tells it
        self.config, self.specs = replace(self.config, prior=described, conditioned=conditioned), None
        building.check(self.parts, self.config, self.schema)

    def snapshot(self) -> list[Any]:
        """A value that changes with anything but the weights that could change what the model computes."""
        return python_state.snapshot(self, ignored=("history", "schema", "config", "untrained_rows", "stated", "specs"))

    def _register_weights(self) -> None:
        # The store keeps the first tensor that it sees under a name, so each instance needs its own names.
        for name, weight in self.named_parameters():
            if weight.requires_grad:
                pyro.param(f"{self._name}.{name}", weight)
        for part in () if torch.jit.is_tracing() else self.parts.values():
            past.lend(part)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in STATEMENT:
            raise AttributeError(f"{name} is a method of the VAE: override it in a subclass, or choose another name")
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        for parameter in self.parameters():  # Pyro's weak reference cannot be pickled; it sets it again
            vars(parameter).pop("unconstrained", None)
        return super().__getstate__() | ({} if is_plain(self.specs) else {"specs": None})

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_name": _unique_name()})


def _remembering_arguments(constructor: Callable) -> Callable:
    """Wraps a subclass's `__init__`, so that `load` can repeat the outermost call."""

    @functools.wraps(constructor)
    def wrapper(self: Model, *arguments: Any, **options: Any) -> None:
        call = describe_call(constructor, self, *arguments, **options)
        constructor(self, *arguments, **options)
        self.config = replace(self.config, constructor=call)  # the outermost is the last to end

    return wrapper


def _unique_name() -> str:
    return f"vae_{uuid.uuid4().hex[:12]}"
