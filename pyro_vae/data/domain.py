"""How a kind of data plugs in. The built-in kinds, under `domains/`, use nothing that yours cannot."""

from collections.abc import Callable, Hashable
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from torch import Tensor
from torch.distributions.constraints import Constraint

from ..files import pack, unpack
from ..runtime import is_ours


class Display(NamedTuple):
    """How charts and the explorer write a cell's number."""

    levels: tuple[str, ...] = ()  #: for a code, the name of each value
    is_time: bool = False  #: it is a date and time, in seconds from 1970
    suffix: str = ""
    name: str | None = None  #: where the domain has no `names`


class Domain:
    """A kind of data: how to recognise it, turn it into tensors and back, choose parts for it, and draw it.

    An instance is the *layout* of one data set: what `detect` found, such as the names of its columns. A model keeps it
    as `vae.schema.layout`, and saves it. It needs `detect`, `defaults`, `read` and `restore`. The rest is optional.

    Attributes:
        name: What `register_domain` called it.
        array_like: By default `read` gets a dict or list whole. With this, the library looks inside first, as it does
            for arrays: for the rows under a key such as `"image"`, or for one row in each item.
        ragged: Rows may differ in their first axis, which counts steps. `read` may then give a `Ragged`, and
            `restore` gets a list of rows, each perhaps longer than it was.
    """

    name: ClassVar[str]
    array_like: ClassVar[bool] = False
    ragged: ClassVar[bool] = False

    @classmethod
    def detect(cls, data: Any, **hints: Any) -> Self | None:
        """The layout of this data, or None if it is of another kind.

        The hints are the keywords of `from_data` that `VAE` does not take. If its signature names them, it also gets
        `arguments`, those that `VAE` does take, and `named`, which is true if `domain=` asked for this one.
        """
        raise NotImplementedError

    def defaults(self, rows: Any) -> dict[str, Any]:
        """The arguments of `VAE` that suit the data, other than `shape`. The caller's override them.

        `len(rows)` counts the rows, and `rows.sample(n).x` gives some as a tensor. It may name `arguments` and
        `named` too, and `y`, the second of a pair.
        """
        raise NotImplementedError

    def read(self, data: Any) -> Any:
        """The rows as one tensor, array or sparse matrix, with NaN for what is missing."""
        raise NotImplementedError

    def restore(self, x: Tensor, like: Any) -> Any:
        """The inverse of `read`. `like` is the data that `x` was computed from, row for row, or None for new rows."""
        raise NotImplementedError

    # ---- Saving

    def describe(self) -> dict[str, Any]:
        """JSON from which `rebuild` makes it again. By default its attributes, which must be plain values."""
        return {name: pack(value) for name, value in vars(self).items()}

    @classmethod
    def rebuild(cls, description: dict[str, Any]) -> Self:
        """The inverse of `describe`. It may raise any error for a description that is damaged."""
        layout = cls.__new__(cls)
        vars(layout).update({name: unpack(value, {}) for name, value in description.items()})
        return layout

    # ---- Reading and checking

    @property
    def names(self) -> list[Hashable] | None:
        """Those of the cells of a flat row, which `given`, charts and errors then use."""
        return None

    def offers(self) -> dict[str, Any]:
        """Keywords for the parts whose signatures name them."""
        return {}

    def conditions(self, data: Any) -> Any:
        """The `y` that the data itself holds, as the model's numbers, or None. It serves where none is given."""
        return None

    def read_y(self, y: Any) -> Any:
        """A `y` that a user gives, in a form that the library reads. NaN stands for what `reconstruct` is to keep."""
        return y

    def extended(self, data: Any) -> dict[str, Any]:
        """For `extend`: any new `layout`, `classes` and `context` that this data needs. What is new comes last."""
        return {}

    def convert(self, x: Tensor) -> Tensor:
        """A batch from the array that `read` gave, as the model takes it. Only a batch is then ever copied."""
        return x

    def check(self, x: Tensor) -> None:
        """Raise an error for a converted batch that seems to have been held in another way."""

    def advice(self, support: Constraint) -> str | None:
        """What follows "the decoder takes only" in the error for a value outside this support."""
        return None

    def check_shape(self, shape: tuple[int, ...]) -> None:
        """Raise an error unless a model of this `shape` can take these rows."""
        if self.names and shape != (len(self.names),):
            raise ValueError(f"shape is {shape}, but the data has {len(self.names)} columns to model")

    def trainable(self, x: Tensor) -> Tensor | None:
        """A mask of the rows of a batch that `fit` is to use, or always None for all."""
        return None

    def for_training(self, rows: Any) -> Any:
        """What `fit` trains on, given the rows that it has not set aside."""
        return rows

    def impute(self, vae: Any, data: Any, samples: int, draws: int | None) -> list[Any] | None:
        """For each copy, the model's rows with their holes filled, or None to have draws of z weighed as usual."""
        return None

    def read_given(self, position: int, values: list[Any]) -> np.ndarray:
        """The values that `sample(given=...)` asks of one cell, as the model's numbers."""
        return np.asarray(values, np.float64)

    @staticmethod
    def unwrap(data: Any) -> Any:
        """For a model of any layout, or none: this domain's containers as arrays, `Named` columns or a `Dataset`.

        Anything else is given back as it is.
        """
        return data

    # ---- Results

    def fill(self, x: Tensor, like: Any) -> Any:
        """As `restore`, for `impute`, where `x` differs from `like` only in its holes."""
        return self.restore(x, like)

    def restore_cells(self, scores: Tensor, like: Any) -> Any:
        """As `restore`, for a score of each cell, which is in none of the data's units."""
        return scores

    def pictures(self, x: Tensor) -> Tensor | None:
        """The rows as images for sheets, with any channels first, or None to have them drawn as charts."""
        return x if x.ndim in (3, 4) else None

    def draw(self, axes: Any, x: Tensor, beside: Tensor | None) -> None:
        """For a ragged domain: draw one row on matplotlib's axes, perhaps beside its reconstruction."""
        axes.plot(x.reshape(len(x), -1).numpy())

    def display(self, position: int) -> Display:
        """How to write the cell at this position of a flattened row or, if it is ragged, of a step."""
        return Display()


DOMAINS: dict[str, type[Domain]] = {}  #: `from_data` asks the latest first


def register_domain[D: type[Domain]](name: str) -> Callable[[D], D]:
    """Return a decorator that adds a `Domain` under `name`, which is what saved files call it.

    A name that another class has is refused. The same class may come again, as when a notebook cell runs twice.
    """
    if not isinstance(name, str):
        raise TypeError('register_domain takes a name: write @register_domain("name")')

    def add(domain: D) -> D:
        if not (isinstance(domain, type) and issubclass(domain, Domain)):
            raise TypeError(f"register_domain takes a subclass of Domain, not {domain!r}")
        holder = DOMAINS.get(name)
        if holder and (is_ours(holder) or holder.__qualname__ != domain.__qualname__):
            raise ValueError(f"the domain {name!r} is {holder.__module__}.{holder.__qualname__}: choose another name")
        domain.name, DOMAINS[name] = name, domain
        return domain

    return add


def find_domain(name: Any) -> type[Domain]:
    if not isinstance(name, str) or name not in DOMAINS:
        raise ValueError(
            f"unknown domain {name!r}: choose from {', '.join(DOMAINS)}, or add it with register_domain({name!r})"
        )
    return DOMAINS[name]


def unwrapped(data: Any) -> Any:
    """The data in a container that the library knows, if a domain can put it into one."""
    if not isinstance(data, (Tensor, np.ndarray)):
        for domain in DOMAINS.values():
            data = domain.unwrap(data)
    return data


def describe_layout(layout: Domain | None) -> dict[str, Any] | None:
    return None if layout is None else {"domain": type(layout).name, "found": layout.describe()}


def as_layout(given: Any) -> Domain | None:
    """A layout, from itself or from its description."""
    if isinstance(given, Domain) and "name" not in vars(type(given)):
        raise TypeError(f"{type(given).__name__} could not be saved: give it a name with register_domain")
    if given is None or isinstance(given, Domain):
        return given
    if not isinstance(given, dict) or given.keys() != {"domain", "found"}:
        raise TypeError("layout must be another model's schema.layout: VAE.from_data finds one by itself")
    domain = find_domain(given["domain"])
    try:
        return domain.rebuild(given["found"])
    except Exception as error:  # the libraries that read a dtype raise many kinds
        raise ValueError(f"its layout is damaged ({type(error).__name__}: {error})") from error
