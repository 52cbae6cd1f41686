"""Counts, whose columns may have names, such as genes or words."""

import math
import reprlib
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.distributions.constraints import Constraint, nonnegative_integer

from ...data import Domain, Rows, register_domain
from ...data.containers import as_array, column_names, in_order_of, take
from ...data.labels import names_in
from ...files import is_plain, pack, unpack
from ...parts.contract import BESIDE_PRIOR, KINDS
from ...registry import name_of
from ...runtime import warn
from ..arrays import for_values, look_at
from .annotated import Annotated, Matrix, is_annotated, is_lazy
from .observations import Observations

WIDE = 256  #: a dense matrix with more columns is looked at for counts
SLACK = 0.05  #: a count may be this far from a whole number, as some aligners leave it


@register_domain("counts")
@dataclass(frozen=True, repr=False)
class CountDomain(Domain):
    """Columns are matched by name, where the data has names. Those that the model lacks are left out.

    Attributes:
        genes: The columns' names, if they have any.
        layer: The layer of an AnnData that has the counts, if `X` does not.
        obs: What its `obs` tells of each cell.
        optional: The genes that data for `extend` lacked. They count as zero where they are absent.
        whole: The decoder takes whole numbers.
    """

    genes: tuple[Hashable, ...]
    layer: str | None = None
    obs: Observations = field(default_factory=Observations)
    optional: tuple[Hashable, ...] = ()
    whole: bool = False

    array_like = True

    @classmethod
    def detect(  # type: ignore[override]
        cls,
        data: Any,
        arguments: dict[str, Any],
        named: bool,
        layer: str | None = None,
        batch: str | Sequence[str] = (),
        label: str | None = None,
    ) -> Self | None:
        decoder, batch = name_of(arguments.get("decoder")), [batch] if isinstance(batch, str) else list(batch)
        if (layer or batch or label) and not is_annotated(data):
            raise TypeError(f"layer, batch and label name things in an AnnData, but this is a {type(data).__name__}")
        if (batch or label) and (arguments.get("classes") or arguments.get("context")):
            raise ValueError("batch and label set the classes and the context: leave those out")
        if not (named or decoder == "counts" or is_annotated(data) or (decoder is None and _seems_counted(data))):
            return None
        genes = tuple(name if is_plain(name) else str(name) for name in column_names(data) or ())
        obs = Observations.of(data.obs, batch, label) if is_annotated(data) else Observations()
        return cls(genes, layer, obs, whole=decoder in (None, "counts", "poisson", "negative_binomial"))

    def defaults(self, rows: Rows, arguments: dict[str, Any], y: Any) -> dict[str, Any]:  # type: ignore[override]
        # The batches are to share their embeddings, and each label has its own part of them.
        conditioned = BESIDE_PRIOR if not self.obs.label else KINDS if self.obs.context else ("prior",)
        chosen = {"conditioned": conditioned} | self._conditions()
        if y is not None and (self.obs.context or self.obs.label):
            raise ValueError("batch and label are read from obs, so pass the AnnData alone, and not in a pair")
        if y is not None and not {"classes", "context"} & arguments.keys():
            chosen["classes"] = _batches_in(y)
        if (decoder := name_of(arguments.get("decoder"))) not in (None, "counts"):
            return chosen | for_values(rows, decoder, look_at(rows))
        some = rows.subset(rows.spread(256))
        some.schema = replace(rows.schema, support=nonnegative_integer, missing=False)
        some.check()  # normalised values show at once, and `fit` checks the other rows
        net = ("resmlp", {"width": 64 if len(rows) < 5000 else 128})
        latent = min(10, math.prod(rows.schema.shape))
        return chosen | {"prior": "mixture", "decoder": "counts", "net": net, "latent": latent}

    def _conditions(self) -> dict[str, Any]:
        if not (self.obs.context or self.obs.label):
            return {}
        return {"classes": list(self.obs.classes) or 0, "context": len(self.obs.context)}

    def extended(self, data: Any) -> dict[str, Any]:
        if not is_annotated(data):
            return {}
        present = set(map(str, column_names(data) or ()))
        lacking = [gene for gene in self.genes if str(gene) not in present]
        finding = f"the data lacks {len(lacking):,} of the model's {len(self.genes):,} genes, such as {lacking[:3]}"
        if len(lacking) > len(self.genes) / 2:
            raise ValueError(f"{finding}: see that both name their genes alike")
        if lacking:
            warn(f"{finding}. They count as zero in these cells")
        layout = replace(
            self, obs=self.obs.extended(data.obs), optional=tuple(dict.fromkeys([*self.optional, *lacking]))
        )
        return {"layout": layout} | layout._conditions()

    def __repr__(self) -> str:
        lines = [f"{len(self.genes):,} named columns: {reprlib.repr(list(self.genes))}" if self.genes else "counts"]
        lines += [f"{key}: {value}" for key, value in {"layer": self.layer, "label": self.obs.label}.items() if value]
        for name in self.obs.batch:
            levels = [level for column, level in self.obs.context if column == name]
            lines.append(f"batch: {name}, {'a number' if levels == [None] else reprlib.repr(levels)}")
        return "\n".join(f"  {line}" for line in lines)

    @property
    def names(self) -> list[Hashable] | None:
        return list(self.genes) or None

    @staticmethod
    def unwrap(data: Any) -> Any:
        return Annotated(data) if is_annotated(data) else Matrix(data) if is_lazy(data) else data

    def read(self, data: Any) -> Any:
        return as_array(
            Annotated(data, self.layer, self.optional) if is_annotated(data) else data, self.names, spare=True
        )

    def convert(self, x: Tensor) -> Tensor:
        if not self.whole or (x.is_cpu and not x.frac().abs_().sum()):
            return x
        offsets = (x - x.round()).nan_to_num_(0)
        return x - offsets.sub_(torch.hardshrink(offsets, SLACK))  # comparing and choosing would take twice as long

    def conditions(self, data: Any) -> Any:
        return self.obs.read(data.obs, data.shape[0]) if self._conditions() and is_annotated(data) else None

    def read_y(self, y: Any) -> Any:
        is_read = (
            isinstance(y, Tensor)
            and y.is_floating_point()
            and y.shape[-1:] == (bool(self.obs.label) + len(self.obs.context),)
        )
        return self.obs.read_given(y) if self.obs.context and not is_read else y

    def advice(self, support: Constraint) -> str | None:
        if support is not nonnegative_integer:
            return None
        return (
            "counts, which are integers from 0 up: pass the raw values, not normalised or logged ones. An AnnData "
            'often has them in adata.layers["counts"], for which from_data takes layer="counts", or in '
            "adata.raw.to_adata(). Round counts that were estimated, as by SoupX or alevin. For real values use "
            "decoder='gaussian'"
        )

    def restore(self, x: Tensor, like: Any) -> Tensor:
        """The columns that `like` has, in its order, so that the result can become one of its layers."""
        return in_order_of(like, x, self.names)

    def restore_cells(self, scores: Tensor, like: Any) -> Tensor:
        return self.restore(scores, like)

    def describe(self) -> dict[str, Any]:
        return {name: pack(value) for name, value in (vars(self) | {"obs": astuple(self.obs)}).items()}

    @classmethod
    def rebuild(cls, description: dict[str, Any]) -> Self:
        found = {name: unpack(value, {}) for name, value in description.items()}
        found["genes"], found["obs"] = tuple(found["genes"]), Observations(*found.get("obs", ()))
        return cls(**found)


def _seems_counted(data: Any) -> bool:
    """A sparse matrix is, unless it has only 0 and 1. A dense one must be wide, with 0 and 1 its commonest values."""
    if hasattr(data, "tocsr"):
        return data.nnz > 0 and data.tocsr().max() != 1
    if (
        len(shape := tuple(getattr(data, "shape", [0]))) != 2
        or not shape[0]
        or (shape[1] <= WIDE and not hasattr(data, "format"))
    ):
        return False
    with suppress(TypeError):  # a frame may hold text
        x = take(as_array(data), torch.arange(min(256, shape[0])))
        if x.min() > -SLACK and (x - x.round()).abs().max() <= SLACK and x.max() > 1 + SLACK:
            values, counts = x.round().unique(return_counts=True)
            return values[counts.argsort(descending=True)[:2]].tolist() == [0, 1] and len(values) > 5
    return False


def _batches_in(y: Any) -> list[Any]:
    names = names_in(y)
    if len(getattr(y, "shape", ())) > 1 or any(isinstance(name, float) and name % 1 for name in names):
        raise ValueError("the second of the pair is no column of batches: for numbers, give their count as context")
    return names
