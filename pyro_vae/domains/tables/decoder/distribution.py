"""The distribution over a table's whole rows."""

import math
from typing import Any

import pyro.distributions as dist
import torch
from torch import Size, Tensor
from torch.distributions import constraints

from ....distributions import SelfCompleting
from . import drawing
from .components import Components
from .facts import Cells
from .forecast import Forecast
from .predictor import Predictor, Sight
from .regression import Expected

FROM_Z_ALONE = 0.2  #: in `loss`, the share of the rows whose columns see only z
FROM_ANY_OTHERS = 0.36  #: and the share in which each sees a random set of the others
BLUR = 0.25  #: how near, in spreads, is as usual. By its exact density every value would be odd that is no spike


class TableDistribution(SelfCompleting, dist.TorchDistribution):
    """Whole rows of a table, given z. NaN is a hole, which has a probability in a column that had some in training.

    The one network answers three questions, and `loss` gives each a share of the rows:

    | a column sees | for |
    |---|---|
    | z and the columns before it | the likelihood, and draws |
    | z alone | the mean. Without such rows z would have nothing to do |
    | any other columns, and not z | missing cells, and odd ones |

    Args:
        predictor: The decoder's.
        z: The latents.
        from_z: What the columns hear from z and any y.
        without_z: The same with z at zero.
        left_out: The cells that `log_prob` ignores.
    """

    arg_constraints: dict = {}  # noqa: RUF012
    support = constraints.real_vector

    def __init__(
        self, predictor: Predictor, z: Tensor, from_z: Tensor, without_z: Tensor, left_out: Tensor | None = None
    ):
        self.predictor, self.from_z, self.without_z, self.left_out = predictor, from_z, without_z, left_out
        self.z, self.chained = z, predictor.chained
        super().__init__(from_z.shape[:-1], Size(predictor.shape), validate_args=False)

    def expand(self, batch_shape: Any, _instance: Any = None) -> TableDistribution:  # type: ignore[override]
        return TableDistribution(
            self.predictor, self.z, self.from_z.expand(*batch_shape, -1), self.without_z, self.left_out
        )

    def given_holes(self, holes: Tensor, left_out: Tensor | None) -> TableDistribution:
        return TableDistribution(self.predictor, self.z, self.from_z, self.without_z, left_out)

    def log_prob(self, value: Tensor) -> Tensor:
        cells, known = self._read(value)
        return self._score(cells, known, self.from_z, self.predictor.in_order(cells, known) if self.chained else None)

    def loss(self, value: Tensor, components: Components | None) -> tuple[Tensor, Tensor]:
        """Each row's loss in the task that it draws by lot, and whether that is the density itself."""
        if components is None:  # the columns see only z, whatever the question
            losses = -self.log_prob(value)
            return losses, torch.ones_like(losses, dtype=torch.bool)
        predictor, (cells, known) = self.predictor, self._read(value)
        lot, hidden, drawn = torch.rand(3, *value.shape[:-1], 1, device=value.device)
        alone, among = lot > 1 - FROM_Z_ALONE, lot < FROM_ANY_OTHERS
        # Half lack a few cells, as rows to impute do. The others have all up to some column, as when many are drawn.
        in_turn, turn = lot < FROM_ANY_OTHERS / 2, predictor.columns.ties()[-1]
        kept = torch.rand_like(value, dtype=lot.dtype) > torch.where(in_turn, hidden.sqrt(), hidden**3)
        kept = (kept | (in_turn & (turn + 1 < drawn * len(turn)))) & among & known & cells.present
        some, earlier, is_plain = predictor.among(cells, kept), predictor.in_order(cells, known), ~(alone | among)
        visible = torch.where(is_plain[..., None], earlier.visible, some.visible)
        expected = Expected(
            *(torch.where(is_plain, *pair) for pair in zip(earlier.expected, some.expected, strict=True))
        )
        from_z = self.from_z + (predictor.z_gain - 1) * alone * (self.from_z - self.from_z.detach())
        from_z = torch.where(among, self.without_z, from_z)
        pull = components.loss(predictor.columns, cells, self.z)  # only its gradient, so that a density stays one
        return pull - pull.detach() - self._score(cells, known, from_z, Sight(cells, visible, expected)), is_plain[
            ..., 0
        ]

    def _read(self, value: Tensor) -> tuple[Cells, Tensor]:
        """The cells, and which of them count."""
        table = self.predictor.columns
        cells = table.read(value, self.from_z.dtype)
        known = cells.present | (table.facts().has_holes > 0)
        return cells, known if self.left_out is None else known & ~self.left_out

    def _score(self, cells: Cells, known: Tensor, from_z: Tensor, sight: Sight | None) -> Tensor:
        if sight is None:  # otherwise what the cells hear gives it their leading axes
            from_z = from_z.expand(*torch.broadcast_shapes(self.batch_shape, known.shape[:-1]), -1)
        forecast = self.predictor.forecast(from_z, sight)
        terms = (forecast.log_mass(cells) - (2 * cells.reach).log().to(from_z.dtype)) * cells.present
        if self.predictor.columns.has_holes:
            terms = terms + forecast.log_prob_of_holes(cells)
        return (terms * known).sum(-1)

    @property
    def mean(self) -> Tensor:
        """From z alone: each number's mean, and each category's mode."""
        predictor, rules = self.predictor, self.predictor.rules
        guess = predictor.restrict(predictor.forecast(self.from_z)).best_guess()
        return rules.derive(rules.settle(guess, torch.full_like(guess, math.nan)), predictor.exact_ties())

    def sample(self, sample_shape: Any = ()) -> Tensor:
        from_z = self.from_z.expand(*sample_shape, *self.from_z.shape)
        nothing = from_z.new_full((*from_z.shape[:-1], *self.event_shape), math.nan, dtype=torch.float64)
        given = nothing.new_zeros(self.event_shape, dtype=torch.bool)
        return drawing.in_order(self.predictor, from_z, nothing, given)[0]

    def draw_given(self, x: Tensor, given: Tensor) -> tuple[Tensor, Tensor]:
        return drawing.in_order(self.predictor, self.from_z, x, given)

    def complete(self, x: Tensor) -> Tensor:
        return drawing.into_holes(self.predictor, self.without_z.expand_as(self.from_z), x)

    def best_guess(self, x: Tensor) -> Tensor:
        predictor, x = self.predictor, x.double()
        guess = predictor.restrict(self._from_the_others(x), x).best_guess()
        return predictor.rules.mend(predictor.rules.settle(guess, x), x.isnan(), predictor.exact_ties())

    def surprise(self, x: Tensor) -> Tensor:
        return -self._from_the_others(x).log_mass(self.predictor.columns.read(x, self.from_z.dtype, blur=BLUR))

    def _from_the_others(self, x: Tensor) -> Forecast:
        cells = self.predictor.columns.read(x, self.from_z.dtype)
        return self.predictor.forecast(
            self.without_z, self.predictor.among(cells, cells.present) if self.chained else None
        )
