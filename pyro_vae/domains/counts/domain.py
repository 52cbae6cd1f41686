"""Counts, whose columns may have names, such as genes or words."""

import math
import reprlib
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any, Self

from torch import Tensor
from torch.distributions.constraints import Constraint, nonnegative_integer

from ...data import Domain, Rows, register_domain
from ...data.containers import as_array, column_names, in_order_of
from ...files import is_plain, unpack
from ...parts.contract import BESIDE_PRIOR
from ...registry import name_of
from ..arrays import for_values, look_at
from .annotated import Annotated, is_annotated


@register_domain("counts")
@dataclass(frozen=True, repr=False)
class CountDomain(Domain):
    """Columns are matched by name, where the data has names. Those that the model lacks are left out.

    Attributes:
        genes: The columns' names, if they have any.
    """

    genes: tuple[Hashable, ...]

    array_like = True

    @classmethod
    def detect(cls, data: Any, arguments: dict[str, Any], named: bool) -> Self | None:  # type: ignore[override]
        decoder = name_of(arguments.get("decoder"))
        # A sparse matrix of only 0 and 1 is not taken for counts.
        counted = decoder is None and hasattr(data, "tocsr") and data.nnz > 0 and data.tocsr().max() != 1
        if not (named or counted or decoder == "counts" or is_annotated(data)):
            return None
        return cls(tuple(name if is_plain(name) else str(name) for name in column_names(data) or ()))

    def defaults(self, rows: Rows, arguments: dict[str, Any]) -> dict[str, Any]:  # type: ignore[override]
        # y is taken for a batch, and the batches are to share their embeddings.
        chosen = {"layout": self if self.genes else None, "conditioned": BESIDE_PRIOR}
        if (decoder := name_of(arguments.get("decoder"))) not in (None, "counts"):
            return chosen | for_values(rows, decoder, look_at(rows))
        some = rows.subset(rows.spread(256))
        some.schema = replace(rows.schema, support=nonnegative_integer, missing=False)
        some.check()  # normalised values show at once, and `fit` checks the other rows
        net = ("resmlp", {"width": 64 if len(rows) < 5000 else 128})
        latent = min(10, math.prod(rows.schema.shape))
        return chosen | {"prior": "mixture", "decoder": "counts", "net": net, "latent": latent}

    def __repr__(self) -> str:
        return f"  {len(self.genes):,} named columns: {reprlib.repr(list(self.genes))}"

    @property
    def names(self) -> list[Hashable] | None:
        return list(self.genes) or None

    @staticmethod
    def unwrap(data: Any) -> Any:
        return Annotated(data) if is_annotated(data) else data

    def read(self, data: Any) -> Any:
        return as_array(data, self.names, spare=True)

    def advice(self, support: Constraint) -> str | None:
        if support is not nonnegative_integer:
            return None
        return (
            "counts, which are integers from 0 up: pass the raw values, not normalised or logged ones. An AnnData "
            'often has them in adata.layers["counts"], which can be put into adata.X, or in adata.raw.to_adata(). '
            "For real values use decoder='gaussian'"
        )

    def restore(self, x: Tensor, like: Any) -> Tensor:
        """The columns in the order that `like` has them, so that the result can become one of its layers."""
        return in_order_of(like, x, self.names)

    def restore_cells(self, scores: Tensor, like: Any) -> Tensor:
        return self.restore(scores, like)

    @classmethod
    def rebuild(cls, description: dict[str, Any]) -> Self:
        return cls(tuple(unpack(description["genes"], {})))
