"""Plain arrays: rows that are held just as the model takes them. The other built-in domains fall back on these."""

from typing import Any, Self

from ..data import Domain, Rows, register_domain
from ..data.containers import as_array
from ..data.loaders import Items
from ..registry import name_of


@register_domain("array")
class ArrayDomain(Domain):
    """Bits get `bernoulli`, other flat rows `table`, and the rest `gaussian`."""

    array_like = True

    @classmethod
    def detect(cls, data: Any) -> Self:  # type: ignore[override]
        return cls()

    def defaults(self, rows: Rows, arguments: dict[str, Any] | None = None) -> dict[str, Any]:
        # There is nothing to remember, so the model keeps no layout.
        return for_values(rows, name_of((arguments or {}).get("decoder")), look_at(rows)) | {"layout": None}

    def read(self, data: Any) -> Any:
        return as_array(data)


def for_values(rows: Rows, decoder: Any, found: set[str]) -> dict[str, Any]:
    """The arguments of `VAE` for rows of which `look_at` found this, unless a `decoder` was asked for."""
    decoder = decoder or ("bernoulli" if "bits" in found else None)
    if len(rows.schema.shape) == 1 and decoder in (None, "table"):
        return for_columns(rows)
    return {"decoder": decoder or "gaussian", "missing": "holes" in found}


def for_columns(rows: Rows) -> dict[str, Any]:
    """Those for flat rows whose columns may differ in kind."""
    columns = rows.schema.shape[0]
    categories = rows.schema.domain.offers().get("categories", ())
    share = sum(map(bool, categories)) / columns  # categories are far more easily learned by heart than numbers
    options: dict[str, Any] = {"components": 12, "dropout": round(0.1 + 0.1 * (len(rows) < 4000) + 0.3 * share, 2)}
    if len(rows) >= 10_000:  # the chain is then so exact that the prior's errors show in the samples
        options["pull"] = 0.05
    if len(rows) < 1000:
        options = {"width": 32, "blocks": 1, "dropout": 0.15}
    latent = min(columns, 8) if columns <= 64 else 32
    net = ("resmlp", {"width": 96, "blocks": 1} if columns <= 256 else {})  # the decoder's chain does most of the work
    return {"prior": "mixture", "decoder": ("table", options), "net": net, "latent": latent, "missing": True}


def look_at(rows: Rows) -> set[str]:
    """What is true of the values. Files are slow to read, so only some of them are, and `fit` checks the rest."""
    if isinstance(rows, Items):
        rows = rows.subset(rows.spread(1024))
    found = {"bits", "integers", "over 255"}
    for x, _ in rows.batches(rows.chunk):
        found |= {"holes"} if x.isnan().any() else set()
        x = x.nan_to_num(0)
        low, high = x.aminmax()
        if low < 0 or high > 255 or (x % 1).any():
            found -= {"bits", "integers"}
        if low < 0 or high > 1 or ((255 * x - (255 * x).round()).abs() >= 0.01).any():
            found -= {"bits", "over 255"}
    return found
