"""The callback that writes each epoch's metrics, model and pictures."""

from pathlib import Path
from typing import TYPE_CHECKING

import torch

from .. import plot
from ..data import Batch
from ..files import storage
from ..runtime import first_tensor, seeded
from ..training.history import COLUMNS, History
from .folder import MODEL

if TYPE_CHECKING:
    from ..vae import VAE


class Recorder:
    """Shows the same examples under the same noise at every epoch, so that the pictures can be compared.

    Args:
        folder: The run's folder.
        training: Some training rows.
        examples: Held-out rows or, if there are none, training rows.
    """

    def __init__(self, folder: Path, training: Batch, examples: Batch):
        self.folder, self.training, self.examples = folder, training, examples

    def __call__(self, vae: "VAE", history: History) -> None:
        lines = [("epoch", *COLUMNS), *((epoch, *row) for epoch, row in enumerate(history.rows(), 1))]
        text = "".join(",".join(map(str, line)).replace("nan", "") + "\n" for line in lines)
        storage.write(self.folder / "metrics.csv", text.encode())
        vae.save(self.folder / MODEL)
        if plot.is_image(vae.shape):
            with seeded(0, first_tensor(vae).device):
                self._sheets(vae, len(history))
        # A chart can take longer than an epoch of small data, so charts are drawn ever more rarely.
        if len(history).bit_count() == 1 or (len(history) % 8 == 0 and history.seconds[-1] > 5 * len(history)):
            self.charts(vae, history)

    def charts(self, vae: "VAE", history: History) -> None:
        plot.history(history).save(self.folder / "loss.png")
        if not plot.is_image(vae.shape):
            with seeded(0, first_tensor(vae).device):
                plot.marginals(vae, self.examples).save(self.folder / "marginals.png")

    def _sheets(self, vae: "VAE", epoch: int) -> None:
        shown = self.examples.pick(slice(64))
        limits = plot.limits(self.training.x)
        y = torch.arange(64) % vae.classes if vae.classes else None
        if vae.context and shown.y is not None:
            y = shown.y[torch.arange(64) % len(shown.y)]
        sheets = {
            "reconstructions": plot.reconstructions(vae, shown),
            "references": plot.reconstructions(vae, shown, 64, sample=True),
            "samples": plot.grid(vae.generate(64, y), limits=limits),
        }
        if vae.latent == 2:
            sheets["manifold"] = plot.manifold(vae, y=None if y is None else y[0], limits=limits)
        for name, sheet in sheets.items():
            sheet.save(self.folder / name / f"{epoch:04}.png")
        if not (self.folder / "data.png").exists():
            plot.grid(self.training.x[:64], limits=limits).save(self.folder / "data.png")
