"""What a VAE does for the sites in any `model` or `guide`: it keeps their parameters, and masks missing cells."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import pyro
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_factor
from torch import Tensor, nn
from torch.distributions import constraints, transform_to

from ..data import Schema
from ..distributions import observed, unwrap
from ..runtime import first_tensor, uses_param_store

#: Cells of the site `x` that the likelihood is to ignore. NaN cannot say that, since a decoder may model its holes.
left_out: ContextVar[Tensor | None] = ContextVar("left_out", default=None)


class SiteParameters(nn.Module):
    """The unconstrained value of each `pyro.param` site. As weights of the model they are trained, moved and saved."""

    def __init__(self) -> None:
        super().__init__()
        self.constraints: dict[str, constraints.Constraint] = {}

    def find(self, name: str) -> nn.Parameter | None:
        return self._parameters.get(_key(name))

    def create(self, name: str, start: Tensor) -> None:
        """Add a parameter whose constrained value begins at `start`."""
        with torch.inference_mode(False):
            value = transform_to(self.constraints[name]).inv(start.detach())
            self.register_parameter(_key(name), nn.Parameter(value.clone(memory_format=torch.contiguous_format)))

    @contextmanager
    def trial(self) -> Iterator[None]:
        """A block whose new parameters are dropped, so that none starts from made-up rows."""
        before = set(self._parameters)
        try:
            yield
        finally:
            for key in self._parameters.keys() - before:
                del self._parameters[key]

    def value(self, name: str) -> Tensor:
        return transform_to(self.constraints[name])(self.find(name))

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *arguments: Any) -> None:
        for name, value in state.items():  # a model that has not run yet has none of them
            if name.startswith(prefix) and name.removeprefix(prefix) not in self._parameters:
                self.register_parameter(name.removeprefix(prefix), nn.Parameter(torch.empty_like(value)))
        super()._load_from_state_dict(state, prefix, *arguments)


def _key(name: str) -> str:
    """A site's name as torch allows it for a parameter: without dots, and unlike any attribute."""
    return f"[{name.replace('.', '%2E')}]"


def is_data(site: Any) -> bool:
    """Whether a sample site observes data, as a factor and a deterministic site do not."""
    return site["is_observed"] and not site_is_factor(site) and not site["infer"].get("_deterministic")


class OwnSites(Messenger):
    """Surrounds each call of a VAE's `model` and `guide`, however they were overridden."""

    def __init__(self, model: nn.Module, parameters: SiteParameters, schema: Schema):
        super().__init__()
        self.model, self.parameters, self.schema = model, parameters, schema

    def _pyro_sample(self, site: Any) -> None:
        # An override may call the base class, and then a site comes by twice.
        if not (self.schema.missing or self.schema.ragged) or not is_data(site) or site["infer"].get("_masked"):
            return
        if site["name"] == "x" or (site["value"].is_floating_point() and not unwrap(site["fn"]).event_shape):
            cells = left_out.get() if site["name"] == "x" else None
            site["fn"], site["value"] = observed(site["fn"], site["value"], cells)
            site["infer"] = {**site["infer"], "_masked": True}

    def _pyro_param(self, site: Any) -> None:
        if site["done"]:
            return
        name = site["name"]
        store: Any = pyro.get_param_store()
        start = site["args"][1] if len(site["args"]) > 1 else site["kwargs"].get("init_tensor")
        # `pyro.module` and a `PyroModule` make sites of weights that exist already.
        if isinstance(start, nn.Parameter) or (start is None and name not in self.parameters.constraints):
            weight = start if start is not None else store[name].unconstrained() if name in store else None
            if any(weight is own for own in self.model.parameters()):
                if start is not None and not uses_param_store.get():
                    site["value"], site["done"] = start, True
                return
            if start is None or "$$$" in name:
                if uses_param_store.get():
                    return
                raise ValueError(
                    f"the parameter {name!r} is not the model's own, so it would be neither trained nor saved: "
                    "make its module an attribute of the VAE, or give pyro.param its first value in model or guide"
                )
        if start is not None:
            self._declare(name, start, site["kwargs"]["constraint"])
        if uses_param_store.get():  # the store would go on using the first model's tensor of this name
            constraint = self.parameters.constraints[name]
            store.set_state({"params": {name: self.parameters.find(name)}, "constraints": {name: constraint}})
        else:
            site["value"], site["done"] = self.parameters.value(name), True

    def _declare(self, name: str, start: Tensor | Callable[[], Tensor], constraint: constraints.Constraint) -> None:
        self.parameters.constraints[name] = constraint
        if self.parameters.find(name) is None:
            self.parameters.create(name, (start() if callable(start) else start).to(first_tensor(self.model)))
