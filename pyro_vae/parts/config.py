"""How a model was built."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..files import is_plain, pack
from ..runtime import signature


@dataclass(frozen=True)
class Config:
    """The arguments that rebuild a model, with every default resolved, as `vae.config`.

    Each part is described as `{"name": ..., "options": ...}` or, if it came as a module or factory, `{"given": ...}`.

    Attributes:
        latent: The size of the encoder's and the decoder's z.
        prior: The prior.
        encoder: The encoder.
        decoder: The decoder.
        net: The network inside the built-in encoder and decoder.
        conditioned: The parts that see `y`, if the model has one.
        grid: The channels, height and width of the latents, if they lie on a grid. Inside the model z is flat.
        outline: How many more latents follow those of the grid, for the picture as a whole.
        stepwise: Whether each step of a row has a z of its own.
        constructor: For a subclass with an `__init__` of its own, the plain `arguments` of that, and the names of
            the others as `given`.
    """

    latent: int
    prior: dict[str, Any]
    encoder: dict[str, Any]
    decoder: dict[str, Any]
    net: dict[str, Any]
    conditioned: tuple[str, ...]
    grid: tuple[int, ...] = ()
    outline: int = 0
    stepwise: bool = False
    constructor: dict[str, Any] | None = None

    @property
    def as_latent(self) -> Any:
        """The argument `latent` that gives these latents."""
        if self.outline:
            return self.outline, self.grid
        return self.grid or ((None, self.latent) if self.stepwise else self.latent)


def describe_call(constructor: Callable, *arguments: Any, **options: Any) -> dict[str, Any]:
    """A call of a subclass's `__init__` as JSON. Its `*args` are taken to be for `VAE`, which describes its own."""
    bound = signature(constructor).bind(*arguments, **options)
    named: dict[str, Any] = {}
    for name, parameter in list(bound.signature.parameters.items())[1:]:
        if parameter.kind is parameter.VAR_KEYWORD:
            named |= bound.arguments.get(name, {})
        elif parameter.kind is not parameter.VAR_POSITIONAL and (
            name in bound.arguments or is_plain(parameter.default)
        ):
            named[name] = bound.arguments.get(name, parameter.default)
    plain = {name: pack(value) for name, value in named.items() if is_plain(value)}
    return {"arguments": plain, "given": sorted(named.keys() - plain.keys())}
