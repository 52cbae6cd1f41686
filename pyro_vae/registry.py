"""Names for parts, and the one resolver that turns what a user passes into a module."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from .files import is_plain, pack, unpack
from .runtime import is_ours, signature

type Factory = Callable[..., nn.Module]
type Spec = str | tuple[str | Factory, Mapping[str, Any]] | Factory | nn.Module


class Registry(dict[str, Factory]):
    """The factories of one kind of part, by name.

    Args:
        kind: The argument of `VAE` that takes these names.
        positional: How many arguments every factory of this kind is called with.
        offered: The keywords that a factory gets too, if its signature names them.
        occasional: Those that it gets only in a model that has them. Otherwise its own defaults hold.
    """

    def __init__(self, kind: str, positional: int, offered: tuple[str, ...], occasional: tuple[str, ...]):
        self.kind, self.positional, self.offered, self.occasional = kind, positional, offered, occasional
        self.built_in: dict[str, Factory] = {}

    def catalogue(self) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
        """A module's `__getattr__` and `__dir__`, which find each built-in class of this kind, wherever it is."""

        def classes() -> dict[str, Factory]:
            return {factory.__name__: factory for factory in self.built_in.values()}

        def find(name: str) -> Any:
            if name != "__all__" and name not in classes():
                raise AttributeError(f"there is no built-in {self.kind} {name!r}")
            return classes().get(name) or sorted(classes())

        return find, lambda: sorted(classes())

    def source(self, spec: Any) -> Any:
        """The factory or module that a user's choice stands for, or None for a name that is not known."""
        return self.get(name) if isinstance(name := name_of(spec), str) else name

    def register[F: Factory](self, name: str) -> Callable[[F], F]:
        """Return a decorator that adds a class or function under `name`.

        A name of your own can be registered again, as when a notebook cell runs twice. A built-in one
        cannot, since saved models rely on its meaning.
        """
        if not isinstance(name, str):
            raise TypeError(f'register_{self.kind} takes a name: write @register_{self.kind}("name")')
        if name in self.built_in:
            raise ValueError(f"{name!r} is a built-in {self.kind}: choose another name")

        def add(factory: F) -> F:
            if is_ours(factory) and factory not in self.values():
                self.built_in[name] = factory
            self[name] = factory
            return factory

        return add


class Recipe:
    """A part as the user gave it, with every option resolved. Calling it builds the part.

    Args:
        registry: That of its kind.
        spec: What the user gave.
        shape: That of a row.
        extras: The registry's occasional keywords that this model has, and any that its domain offers.
    """

    def __init__(self, registry: Registry, spec: Any, shape: tuple[int, ...], extras: Mapping[str, Any]):
        self.kind, self.extras = registry.kind, extras
        pair = isinstance(spec, (tuple, list)) and len(spec) == 2 and isinstance(spec[1], Mapping)
        source, given = spec if pair else (spec, {})
        self.name = source if isinstance(source, str) else None
        if self.name is not None and self.name not in registry:
            raise ValueError(
                f"unknown {self.kind} {source!r}: choose from {', '.join(registry)}, "
                f"or add it with register_{self.kind}({source!r})"
            )
        self.source: Any = source if self.name is None else registry[self.name]
        if not callable(self.source) or (isinstance(source, nn.Module) and pair):
            raise TypeError(f"{self.kind} must be a name, a (name, options) pair, a factory or a module, not {spec!r}")
        self.wants: list[str] = []
        self.options: dict[str, Any] = {}
        if not isinstance(source, nn.Module):
            self._resolve(registry, given, shape)

    def _resolve(self, registry: Registry, given: Mapping[str, Any], shape: tuple[int, ...]) -> None:
        offered, withheld = {*registry.offered, *self.extras}, set(registry.occasional) - self.extras.keys()
        parameters = list(signature(self.source).parameters.values())
        named = [
            parameter
            for parameter in parameters[registry.positional :]
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        ]
        self.wants = [parameter.name for parameter in named if parameter.name in offered]
        known = {parameter.name: parameter.default for parameter in named if parameter.name not in self.wants}
        open_ended = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        for option in given:
            if option not in known and (not open_ended or option in self.wants):
                raise ValueError(
                    f"unknown option {option!r} for {self.kind} {self.label!r}: "
                    f"its options are {', '.join(name for name in known if name not in withheld) or 'none'}"
                )
        suit: Any = getattr(self.source, "defaults", lambda _: {})
        extras = {"grid": (), **self.extras}
        suited = suit(shape, **{key: extras[key] for key in signature(suit).parameters.keys() & extras})
        defaults = {option: value for option, value in known.items() if is_plain(value) and option not in withheld}
        self.options = {**defaults, **suited, **given}

    def __call__(self, *arguments: Any, **offers: Any) -> nn.Module:
        if isinstance(self.source, nn.Module):
            return self.source
        offers |= self.extras
        part = self.source(*arguments, **{name: offers[name] for name in self.wants}, **self.options)
        if not isinstance(part, nn.Module):
            raise TypeError(f"{self.kind} {self.label!r} gave a {type(part).__name__}, not an nn.Module")
        return part

    def takes(self, keyword: str) -> bool:
        """Whether it is a factory whose signature names the keyword."""
        return not isinstance(self.source, nn.Module) and keyword in signature(self.source).parameters

    @property
    def label(self) -> str:
        return self.name or getattr(self.source, "__name__", type(self.source).__name__)

    def describe(self) -> dict[str, Any]:
        """JSON that rebuilds the part or, where none can, says what must be given again."""
        if self.name is not None and is_plain(self.options):
            return {"name": self.name, "options": {key: pack(value) for key, value in self.options.items()}}
        return {"given": self.label}


def spec_of(described: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The inverse of `Recipe.describe`, for a part with a name."""
    return str(described["name"]), {key: unpack(value, {}) for key, value in described["options"].items()}


def name_of(spec: Any) -> Any:
    """A part as a user gave it, without any options."""
    return spec[0] if isinstance(spec, (tuple, list)) else spec


def options_of(spec: Any) -> dict[str, Any]:
    return dict(spec[1]) if isinstance(spec, (tuple, list)) else {}


PRIORS = Registry("prior", 1, ("shape", "encoder"), ("context", "grid", "outline"))
ENCODERS = Registry(
    "encoder", 2, ("net", "context", "missing"), ("categories", "proportions", "grid", "reader", "stepwise")
)
DECODERS = Registry("decoder", 2, ("net", "context", "missing"), ("categories", "grid", "stepwise"))
NETS = Registry("net", 2, (), ("grid",))

register_prior = PRIORS.register
register_encoder = ENCODERS.register
register_decoder = DECODERS.register
register_net = NETS.register
