"""What a `fit` measured."""

import math
from dataclasses import dataclass, field
from pathlib import Path

COLUMNS = ("train_loss", "val_loss", "kl", "seconds", "skipped")


@dataclass(repr=False)
class History:
    """One entry an epoch in each list.

    Attributes:
        train_loss: The unweighted −ELBO in nats per row, averaged over the epoch's steps.
        val_loss: The same on held-out rows at the epoch's end, or NaN if there are none.
        kl: The KL term of `train_loss`.
        seconds: The time since `fit` began.
        skipped: The steps left out because their loss or gradient was not finite.
        penalty: The mean of what `fit(penalty=...)` gave. It is empty without one.
        own_losses: The same for each part that has a loss of its own, by `"prior"`, `"encoder"` or `"decoder"`.
        best_epoch: The epoch, counted from 1, whose weights early stopping kept.
        run_dir: The folder that the run was recorded in.
        is_elbo: False under a prior with a loss of its own. The losses are then the −ELBO under a standard
            normal prior plus that loss, and only `evaluate` gives the model's ELBO.
    """

    train_loss: list[float] = field(default_factory=list)
    val_loss: list[float] = field(default_factory=list)
    kl: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    skipped: list[int] = field(default_factory=list)
    penalty: list[float] = field(default_factory=list)
    own_losses: dict[str, list[float]] = field(default_factory=dict)
    best_epoch: int | None = None
    run_dir: Path | None = None
    is_elbo: bool = True

    def __len__(self) -> int:
        return len(self.train_loss)

    def rows(self) -> list[tuple[float, ...]]:
        """Each epoch's values, in the order of `COLUMNS`."""
        return list(zip(*(getattr(self, column) for column in COLUMNS), strict=True))

    def append(self, *values: float) -> None:
        """Add an epoch."""
        for column, value in zip(COLUMNS, values, strict=True):
            getattr(self, column).append(math.nan if math.isnan(value) else value)  # one NaN, so == works

    def named_losses(self) -> dict[str, list[float]]:
        """The parts' own losses and the penalty, where there are any."""
        return self.own_losses | ({"penalty": self.penalty} if self.penalty else {})

    def add_loss(self, name: str, value: float) -> None:
        """Give the latest epoch one of those."""
        values = self.penalty if name == "penalty" else self.own_losses.setdefault(name, [])
        values.append(math.nan if math.isnan(value) else value)

    def __repr__(self) -> str:
        named = self.named_losses()
        lines = [
            f"{epoch:>5}{loss:>12.2f}{'-' if math.isnan(val) else f'{val:.2f}':>12}{kl:>10.2f}{seconds:>10.1f}"
            + "".join(f"{values[epoch - 1]:>12.4g}" for values in named.values())
            for epoch, (loss, val, kl, seconds, _) in enumerate(self.rows(), 1)
        ]
        if len(lines) > 10:
            lines[3:-5] = [f"{'...':>5}"]
        if not self.is_elbo:
            lines.append("the losses include the prior's own, so they are no ELBO: see evaluate")
        if self.best_epoch:
            lines.append(f"kept the weights of epoch {self.best_epoch}")
        if any(self.skipped):
            lines.append(f"skipped {sum(self.skipped)} steps that were not finite")
        if self.run_dir:
            lines.append(f"recorded in {self.run_dir}")
        titles = f"epoch{'train_loss':>12}{'val_loss':>12}{'kl':>10}{'seconds':>10}"
        return "\n".join([titles + "".join(f"{name:>12}" for name in named), *lines])
