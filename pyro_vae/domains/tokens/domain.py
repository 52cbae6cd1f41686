"""Strings, and lists of any tokens."""

import textwrap
from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial
from itertools import chain, repeat
from typing import Any, Self

import numpy as np
import torch
from narwhals import dependencies
from torch import Tensor

from ...data import Display, Domain, Ragged, Rows, register_domain
from ...data.items import as_given
from ...data.loaders import listed
from ...data.ragged import refuse_long_rows
from ...files import is_plain, unpack
from ...registry import DECODERS, name_of
from .codes import END, FIRST, UNSEEN, Embedding

MAX_TOKENS = 2**16  #: different ones
_LISTERS = ("to_pylist", "to_list", "tolist")  #: the methods by which columns give their values


@register_domain("tokens")
@dataclass(frozen=True, repr=False)
class TokenDomain(Domain):
    """Inside the model a row is its tokens' codes, and then that of its end.

    Attributes:
        tokens: Those that training has, in the order of their codes.
        is_text: Whether rows are strings, whose tokens are their characters.
    """

    tokens: tuple[Hashable, ...]
    is_text: bool

    ragged = True

    @classmethod
    def detect(cls, data: Any, arguments: dict[str, Any], named: bool) -> Self | None:  # type: ignore[override]
        decoder = name_of(arguments.get("decoder"))
        if not (named or decoder == "tokens" or (decoder != "table" and _looks_like_tokens(data))):
            return None
        rows = _rows(as_given(listed(data))[0])
        is_text = bool(rows) and isinstance(rows[0], str)
        _check(rows, is_text)
        tokens = set(chain.from_iterable(rows))
        tokens = {token.item() if isinstance(token, np.generic) else token for token in tokens}
        if odd := [token for token in tokens if not is_plain(token) or token != token]:
            raise TypeError(
                f"a token must be text, a number or a tuple of those, so that it can be saved: not {odd[0]!r}"
            )
        if not 0 < len(tokens) <= MAX_TOKENS:
            raise ValueError(f"the rows have {len(tokens):,} different tokens, but may have from 1 to {MAX_TOKENS:,}")
        return cls(tuple(sorted(tokens, key=repr)), is_text)

    def defaults(self, rows: Rows, arguments: dict[str, Any]) -> dict[str, Any]:  # type: ignore[override]
        if arguments.get("missing"):
            raise ValueError("rows of tokens have no holes to fill: leave out missing")
        if (decoder := name_of(arguments.get("decoder"))) != "tokens" and decoder in DECODERS.built_in:
            raise ValueError(f"the decoder {decoder!r} is not for tokens: leave it out")
        total = len(rows) * rows.schema.shape[0]
        width = 128 if total < 100_000 else 256 if total < 3_000_000 else 384
        decoder = {"width": width, "dropout": 0.3 if total < 100_000 else 0.1 if total < 1_000_000 else 0.0}
        prior = ("maf", {"hidden_features": (width // 2,) * 2 if total >= 100_000 else (32, 32)})
        latent = 32 if rows.schema.shape[0] > 16 else 16
        return {"prior": prior, "decoder": ("tokens", decoder), "net": ("steps", {"width": 64}), "latent": latent}

    def offers(self) -> dict[str, Any]:
        vocabulary = FIRST + len(self.tokens)
        return {"vocabulary": vocabulary, "reader": partial(Embedding, vocabulary)}

    def __repr__(self) -> str:
        kind = "strings of {:,} different characters" if self.is_text else "lists of {:,} different tokens"
        return "  " + kind.format(len(self.tokens))

    def read(self, data: Any) -> Ragged:
        rows = _rows(data)
        _check(rows, self.is_text)
        lengths = torch.tensor([len(row) for row in rows], dtype=torch.long)
        refuse_long_rows(lengths, "cut it into pieces")
        known = {token: code for code, token in enumerate(self.tokens, FIRST)}
        codes = np.fromiter(map(known.get, chain.from_iterable(rows), repeat(UNSEEN)), np.float32)
        return Ragged(torch.from_numpy(np.insert(codes, lengths.cumsum(0).numpy(), END)), lengths + 1)

    def restore(self, x: Any, like: Any) -> Any:
        rows = [self._row(row) for row in x]
        if dependencies.is_pandas_series(like):
            return type(like)(rows, like.index, name=like.name)
        return type(like)(like.name, rows) if dependencies.is_polars_series(like) else rows

    def _row(self, x: Tensor) -> Any:
        codes = [*x.nan_to_num(END).tolist(), END]
        unseen = "\N{REPLACEMENT CHARACTER}" if self.is_text else None
        tokens: list[Any] = [
            self.tokens[int(code) - FIRST] if code >= FIRST else unseen for code in codes[: codes.index(END)]
        ]
        return "".join(tokens) if self.is_text else tokens

    def restore_cells(self, scores: Any, like: Any) -> list[Tensor]:
        """A score for each token. That of the row's end is added to the last."""
        rows = [row[~row.isnan()] for row in scores]
        return [torch.cat([row[:-2], row[-2:].sum(0, keepdim=True)])[: len(row) - 1] for row in rows]

    def display(self, position: int) -> Display:
        return Display(levels=("end", "unseen", *map(str, self.tokens)), name="tokens")

    def draw(self, axes: Any, x: Tensor, beside: Tensor | None) -> None:
        for row, height, colour in ((x, 0.7, "C0"), (beside, 0.3, "C1")):
            if row is not None:
                text = self._row(row) if self.is_text else " ".join(map(str, self._row(row)))
                text = "\n".join(textwrap.wrap(text, 32, max_lines=3))
                axes.text(0.03, height, text, color=colour, size=7, family="monospace", va="center", parse_math=False)
        axes.set(xticks=[], yticks=[])

    @classmethod
    def rebuild(cls, description: dict[str, Any]) -> Self:
        return cls(tuple(unpack(description["tokens"], {})), bool(description["is_text"]))


def _rows(data: Any) -> list[Any]:
    """The rows of a list, an array or a column, each a string or a list. One string is one row."""
    if isinstance(data, str):
        return [data]
    if hasattr(data, "columns"):
        raise TypeError("the data is a frame: pass the one column that holds the strings")
    rows = next((getattr(data, name)() for name in _LISTERS if hasattr(data, name)), data)
    return [row.tolist() if hasattr(row, "tolist") else row for row in rows]


def _check(rows: list[Any], is_text: bool) -> None:
    wanted, name = (str, "a string") if is_text else ((list, tuple), "a list of tokens")
    for position, row in enumerate(rows):
        if not isinstance(row, wanted):
            raise TypeError(f"row {position} is {row!r:.40}, but each must be {name}: drop or convert it")


def _looks_like_tokens(data: Any) -> bool:
    """Whether it holds strings, lists of those, or lists of unequal length that hold no fractions."""
    holds_objects = getattr(getattr(data, "dtype", None), "kind", "O") in "OUT" and not isinstance(data, Tensor)
    is_column = holds_objects and getattr(data, "ndim", 1) == 1 and any(hasattr(type(data), name) for name in _LISTERS)
    if not (isinstance(data, (list, tuple)) or (is_column and not hasattr(type(data), "column_names"))):
        return False
    rows = data if isinstance(data, (list, tuple)) else _rows(data)
    first = next((row for row in rows if isinstance(row, (str, list, tuple)) and len(row)), None)
    if first is None or isinstance(first, str):
        return first is not None
    if not all(isinstance(row, (list, tuple)) for row in rows):
        return False
    kinds = set(map(type, chain.from_iterable(rows)))
    is_ragged = len(set(map(len, rows))) > 1
    return all(issubclass(kind, str) or (is_ragged and issubclass(kind, (int, np.integer))) for kind in kinds)
