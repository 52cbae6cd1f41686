"""The `table` decoder."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ....limits import MAX_LAYERS, integer, number
from ....nets import ResMLP
from ....parts.network import NetFactory, NetworkPart, Shape
from ....registry import register_decoder
from .components import Components
from .distribution import TableDistribution
from .findings import Findings
from .predictor import Predictor
from .regression import Regression

MAX_CHAINED = 256  #: by default, the columns of a wider table are not drawn in turn


@register_decoder("table")
class Table(NetworkPart):
    """Columns of any kind, each of which depends on z and on the columns to its left.

    Args:
        width: The width of the network that predicts a column.
        blocks: Its hidden layers.
        components: The logistic distributions in the mixture for a number.
        dropout: The chance that `fit` drops one of its last units.
        chained: If false, the columns are independent given z.
        z_gain: How many times more z learns from the training rows whose columns see nothing else. More makes `embed`
            hold more, and costs the samples a little.
        pull: The weight of each latent's squared distance from a principal component of the row, to the same end.
    """

    def __init__(
        self,
        latent: int,
        shape: Shape,
        net: NetFactory = ResMLP,
        context: int = 0,
        categories: Sequence[int] = (),
        width: int = 64,
        blocks: int = 2,
        components: int = 8,
        dropout: float = 0.1,
        chained: bool = True,
        z_gain: float = 2.5,
        pull: float = 0.3,
        findings: Findings = Findings(),  # noqa: B008
    ):
        if len(shape) != 1:
            raise ValueError(f"decoder='table' needs flat rows, not shape={shape}: flatten them")
        super().__init__(net, (latent,), (integer("width", width),), context)
        sizes = integer("blocks", blocks, 0, MAX_LAYERS), integer("components", components, 1, 256)
        levels = tuple(categories) or (0,) * shape[0]
        dropout, z_gain = number("dropout", dropout, zero=True), number("z_gain", z_gain)
        self.predictor = Predictor(levels, width, *sizes, dropout, bool(chained), z_gain, findings)
        self.components = Components(shape[0], latent, number("pull", pull, zero=True)) if chained else None

    @staticmethod
    def defaults(shape: Shape) -> dict[str, Any]:
        count = math.prod(shape)  # a step's cost grows with the columns and, if they are chained, with their square
        return {"width": 64 if count <= 64 else 32, "chained": count <= MAX_CHAINED}

    def training_defaults(self, rows: int) -> dict[str, Any]:
        """A short run at a high rate, which pays off only at its end. The fewer the steps, the more each decays."""
        batch_size = min(64, max(8, rows // 4)) if rows < 4000 else 128 if rows < 10_000 else 256
        steps = min(max(round(0.55 * rows * min(1, 128 / batch_size)), 180), 6000)
        # The held-out loss often favours an epoch whose weights the high rate still shakes, and whose samples are far
        # worse. So only a handful of rows, which the run's many epochs could memorise, are watched.
        patience = 1000 if rows < 32 else None
        levels = self.predictor.columns.levels
        decay = min(1.5, (750 + 1500 * sum(map(bool, levels)) / len(levels)) / steps)
        return {"steps": steps, "batch_size": batch_size, "lr": 0.01, "weight_decay": decay, "patience": patience}

    def initialize(self, x: Tensor, y: Tensor | None = None) -> None:
        super().initialize(x, y)
        self.predictor.initialize(x)
        if self.components is not None:
            self.components.initialize(self.predictor.columns, x)

    def misfits(self, x: Tensor) -> list[int]:
        return self.predictor.columns.misfits(x)

    def widen(self, x: Tensor) -> None:
        self.predictor.columns.widen(x)

    @property
    def needs_loss(self) -> bool:
        return self.predictor.chained

    def loss(self, likelihood: TableDistribution, x: Tensor) -> tuple[Tensor, Tensor]:
        """Beside the density, it teaches the network to predict a column from z alone, and from any other columns."""
        return likelihood.loss(x, self.components)

    def forward(self, z: Tensor, y: Tensor | None = None) -> TableDistribution:
        from_z = self.run(z, y)
        if not self.predictor.chained:  # then z is all that a cell can go by
            return TableDistribution(self.predictor, z, from_z, from_z)
        return TableDistribution(self.predictor, z, from_z, self.run(z.new_zeros(z.shape[-1]), y))

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *arguments: Any) -> None:
        if prefix + "predictor.regression.centre" not in state:  # format 2 had neither. New ones change nothing
            state |= Regression(len(self.predictor.regression.centre)).state_dict(
                prefix=prefix + "predictor.regression."
            )
            if self.components is not None:
                state |= {
                    key: 0 * value for key, value in self.components.state_dict(prefix=prefix + "components.").items()
                }
        super()._load_from_state_dict(state, prefix, *arguments)
