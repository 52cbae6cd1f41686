"""The pictures in a run's folder."""

from collections.abc import Callable
from functools import partial

from .. import plot
from ..data import Batch
from ..inference import verbs
from ..inference.structure import structure_of
from ..model import Model
from ..plot.sheets import pictures
from ..training import History
from .folder import SHEETS

Drawing = Callable[[], plot.Picture]


class Pictures:
    """Shows the same examples at every epoch, so that the pictures can be compared.

    Args:
        model: The model that is being trained.
        training: Some training rows.
        examples: Held-out rows or, if there are none, training rows.
    """

    def __init__(self, model: Model, training: Batch, examples: Batch):
        self.model, self.training, self.examples = model, training, examples
        structure = structure_of(model)
        self.has_plane, self.gives_rows = structure.size == 2, structure.data_site is not None

    def charts(self, history: History) -> dict[str, Drawing]:
        """How to draw each chart, by its file's name."""
        charts: dict[str, Drawing] = {"loss.png": partial(plot.history, history)}
        if self.gives_rows and not self.model.schema.has_pictures:
            charts["marginals.png"] = partial(plot.marginals, self.model, self.examples)
        return charts

    def sheets(self, epoch: int) -> dict[str, Drawing]:
        """The same for an epoch's sheets of images."""
        model, shown = self.model, self.examples.pick(slice(64))
        if not (self.gives_rows and model.schema.has_pictures):
            return {}
        training = pictures(model, self.training.x)
        limits, y = plot.limits(training), model.schema.typical_y(64, shown.y)
        drawings: list[Drawing] = [
            partial(plot.reconstructions, model, shown),
            partial(plot.reconstructions, model, shown, 64, sample=True),
            lambda: plot.grid(pictures(model, verbs.decode(model, 64, y)), limits=limits),
        ]
        if self.has_plane:
            first = None if y is None else model.schema.label(int(y[0])) if model.classes else y[0]
            drawings.append(partial(plot.manifold, model, y=first, limits=limits))
        sheets = {f"{name}/{epoch:04}.png": drawing for name, drawing in zip(SHEETS, drawings, strict=False)}
        return sheets | ({"data.png": partial(plot.grid, training[:64], limits=limits)} if epoch == 1 else {})
