"""How faithful a table's synthetic rows are, and how much they tell of the training rows."""

import textwrap
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ...data import Batch
from ...inference import verbs
from ...inference.tracer import Tracer
from ...model import Model
from ...plot import Picture
from ...runtime import CPU, cpu_by_default, seeded
from . import measures
from .domain import TableDomain

ROWS = 5000  #: the most rows of each kind that are compared
LEAST = 20  #: and the fewest
SHOWN = 5  #: how many columns, and pairs, are printed and drawn


@dataclass(frozen=True, repr=False)
class Audit:
    """What `audit` measured. A pair of figures is for the synthetic rows, and then for real ones as a reference.

    Attributes:
        rows: How many training, held-out and synthetic rows were compared: the same number of each.
        detection: 1 − (2·AUC − 1) of boosted trees that tell synthetic rows from held-out ones. 1 is best.
        columns: The share of each column that would have to move to match the held-out rows, the worst first.
        pairs: The same for each pair of columns.
        rules: For each rule that the training rows keep, the share of the rows that break it.
        copies: The share of the rows that equal a training row.
        closer: The share of synthetic rows that are nearer to a training row than to a held-out one. 0.5 is ideal.
        membership: The AUC with which training rows are told from held-out ones, by the distance to the `samples` and
            by the `model`'s likelihood. 0.5 is ideal.
    """

    rows: int
    detection: float
    columns: dict[Hashable, tuple[float, float]]
    pairs: dict[tuple[Hashable, Hashable], tuple[float, float]]
    rules: dict[str, tuple[float, float]]
    copies: tuple[float, float]
    closer: float
    membership: dict[str, float]

    def _worst(self) -> dict[str, list[tuple[str, tuple[float, float]]]]:
        return {
            "worst columns": [(str(name), gap) for name, gap in self.columns.items()][:SHOWN],
            "worst pairs": [(f"{a} with {b}", gap) for (a, b), gap in self.pairs.items()][:SHOWN],
        }

    def __repr__(self) -> str:
        broken = [(rule, shares) for rule, shares in self.rules.items() if shares[0]]
        lines = [
            f"{self.rows:,} synthetic rows, beside as many training and held-out rows",
            f"detection score: {self.detection:.2f} (1 is best)",
            f"copies of a training row: {self.copies[0]:.1%} (held-out rows: {self.copies[1]:.1%})",
            f"closer to a training row: {self.closer:.1%} (50% is ideal)",
            "membership AUC: {samples:.2f} from samples, {model:.2f} from the model (0.5 is ideal)".format(
                **self.membership
            ),
            f"rules broken: {len(broken)} of {len(self.rules)}",
            *(f"  {rule}: {ours:.1%} (held-out rows: {real:.1%})" for rule, (ours, real) in broken),
        ]
        for title, items in self._worst().items():
            lines += [f"{title}, by the share that is out of place:"] if items else []
            lines += [f"  {name}: {ours:.1%} (training rows: {real:.1%})" for name, (ours, real) in items]
        return "\n".join([*lines, "This is a measurement, and no guarantee of privacy."])

    def plot(self) -> Picture:
        """The scores beside their ideals, and the worst columns and pairs beside real rows."""
        from matplotlib.figure import Figure  # slow to import

        figure = Figure((7, 6.5), dpi=110, layout="constrained")
        scores = [("detection", (self.detection, 1.0)), ("copies", self.copies), ("closer", (self.closer, 0.5))]
        scores += [(f"membership, {source}", (auc, 0.5)) for source, auc in self.membership.items()]
        panels = {title: items for title, items in ({"scores": scores} | self._worst()).items() if items}
        for axes, (title, items) in zip(np.ravel(figure.subplots(len(panels))), panels.items(), strict=True):
            names, values = zip(*items, strict=True)
            ours, real = np.transpose(values)
            axes.barh(range(len(names)), ours, color="C1", label="synthetic rows")
            axes.plot(real, range(len(names)), "k|", markersize=14, markeredgewidth=2, label="real rows, or the ideal")
            axes.set_yticks(
                range(len(names)), [textwrap.fill(name, 36) for name in names], parse_math=False, fontsize=7
            )
            axes.set_title(title, fontsize=9)
            axes.invert_yaxis()
        figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
        return Picture(figure=figure)


@cpu_by_default
def audit(vae: Model, train: Any, test: Any, *, seed: int = 0) -> Audit:
    """Measure a table model's synthetic rows against real ones. It needs scikit-learn, and guarantees nothing.

    Args:
        vae: A model from `VAE.from_data(frame)`.
        train: The rows that it was trained on.
        test: Rows that it never saw. If a person has several rows, all of them belong on one side.
        seed: For the choice of rows, and the draws.
    """
    table = vae.schema.domain
    if not isinstance(table, TableDomain):
        raise ValueError("audit is for the model of a table: build it with VAE.from_data(frame)")
    sides = [Batch.join([batch.to(CPU) for batch in Tracer(vae).open(data).batches(ROWS)]) for data in (train, test)]
    count = min(ROWS, *(len(side.x) for side in sides))
    if count < LEAST:
        raise ValueError(f"train and test need {LEAST} rows each, but one has {count}")
    with seeded(seed):
        chosen = [side.pick(torch.randperm(len(side.x))[:count]) for side in sides]
        drawn = verbs.decode(vae, count, chosen[0].y, sample=True).double().numpy()
        likelihoods = [verbs.log_prob(vae, side, 10).numpy() for side in chosen]
    whole, trained, held_out = (side.x.double().numpy() for side in (sides[0], *chosen))
    if (real_copies := measures.share_among(held_out, whole)) == 1 and len(np.unique(whole, axis=0)) > len(whole) / 2:
        raise ValueError("every test row is also a training row: hold some rows out of training")

    names, is_category = table.names, np.array([bool(column.levels) for column in table.modelled])
    space = measures.Space(trained, is_category)
    gaps = np.stack([space.gaps(rows, held_out) for rows in (drawn, trained)], -1)
    worst = sorted(zip(*np.triu_indices(len(gaps)), strict=True), key=lambda pair: np.diff(gaps[pair])[0])
    to_trained, to_held_out = space.distances(drawn, trained), space.distances(drawn, held_out)
    return Audit(
        rows=count,
        detection=measures.detection(held_out, drawn, is_category),
        columns={names[i]: tuple(gaps[i, j].tolist()) for i, j in worst if i == j},
        pairs={(names[i], names[j]): tuple(gaps[i, j].tolist()) for i, j in worst if i != j},
        rules=measures.broken_rules(table.modelled, whole, drawn, held_out),
        copies=(measures.share_among(drawn, whole), real_copies),
        closer=float(np.sign(to_held_out - to_trained).mean() + 1) / 2,
        membership={
            "samples": measures.auc(-space.distances(trained, drawn), -space.distances(held_out, drawn)),
            "model": measures.auc(*likelihoods),
        },
    )
