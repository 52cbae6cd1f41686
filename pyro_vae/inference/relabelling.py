"""Where a row's latents would lie under another `y`, when the prior depends on it.

Such a prior gives each label a region of its own, and the decoder then reads the label from z. So to change the label,
z has to move to the like place in the other region.
"""

import torch
from torch import Tensor
from torch.distributions import constraints

from ..distributions import from_normal, mean, support, to_normal
from ..model import Model
from ..runtime import first_tensor, seeded, warn
from .tracer import Tracer

DRAWS = 2048  #: from which a class's mean and covariance are estimated
MAX_COVARIANCE = 256  #: with more latents, those draws would not settle a covariance


class Relabelling:
    """Make and use it inside `running(model)`.

    | prior | what stays the same |
    |---|---|
    | a normal, or a flow over one | the noise that gives z |
    | any other, with classes | as much as can, while z takes on the other class's mean and covariance |
    | any other, with a context | the distance from the prior's mean |
    """

    def __init__(self, tracer: Tracer):
        self.tracer = tracer
        self.moments: dict[int, tuple[Tensor, Tensor]] = {}

    def __call__(self, z: Tensor, y: Tensor, new_y: Tensor) -> Tensor:
        tracer, structure = self.tracer, self.tracer.structure
        schema = tracer.model.schema
        if schema.classes and not tracer.model.overrides_statement() and schema.labels(y).equal(schema.labels(new_y)):
            return z
        sites = tracer.prior_sites(len(z), y, z)
        real = [name for name in structure.sites[1] if name in sites and support(sites[name]["fn"]) is constraints.real]
        by_noise = all(to_normal(sites[name]["fn"]) for name in real)
        if not by_noise and tracer.model.config.stepwise:
            raise ValueError("with a latent for each step, y needs a prior that is a flow, such as 'recurrent'")
        if not by_noise and tracer.model.classes and len(real) == len(sites) and structure.size <= MAX_COVARIANCE:
            return self._between_classes(z, schema.labels(y).long(), schema.labels(new_y).long())
        moved = structure.split(z)
        for name in real:  # in the model's order, since a site's prior may depend on the earlier ones
            old, new = sites[name], tracer.prior_sites(len(z), new_y, torch.cat(list(moved.values()), 1))[name]
            pull, push = to_normal(old["fn"]), from_normal(new["fn"])
            value = push(pull(old["value"])) if pull and push else old["value"] + mean(new["fn"]) - mean(old["fn"])
            moved[name] = structure.plates.flat_rows(new, value, len(z))
        return torch.cat(list(moved.values()), 1)

    def _between_classes(self, z: Tensor, y: Tensor, new_y: Tensor) -> Tensor:
        """The optimal transport between two Gaussians (Knott and Smith, 1984)."""
        moved = z.to("cpu", torch.float64, copy=True)
        pairs = torch.stack([y, new_y], 1).cpu()
        for pair in pairs.unique(dim=0):
            (centre, covariance), (new_centre, new_covariance) = map(self._moments, pair.tolist())
            root, inverse_root = _power(covariance, 0.5), _power(covariance, -0.5)
            matrix = inverse_root @ _power(root @ new_covariance @ root, 0.5) @ inverse_root
            rows = (pairs == pair).all(1)
            moved[rows] = (moved[rows] - centre) @ matrix + new_centre
        return moved.to(z)

    def _moments(self, label: int) -> tuple[Tensor, Tensor]:
        if label not in self.moments:
            tracer, y = self.tracer, self.tracer.model.schema.typical_y(1)
            y = None if y is None else tracer.model.schema.with_labels(y, label)

            def draw(rows: slice) -> Tensor:
                return tracer.prior_draws(rows.stop - rows.start, y)

            with seeded(0, first_tensor(tracer.model).device):
                draws = torch.cat(list(tracer.in_pieces(DRAWS, lambda: tracer.capacity, draw))).double()
            self.moments[label] = draws.mean(0), torch.atleast_2d(draws.T.cov())
        return self.moments[label]


class Changes:
    """Counts the rows for which the decoder, by its method `unfounded`, says that nothing supports a change of `y`."""

    def __init__(self, model: Model):
        self.model, self.unfounded = model, getattr(model.decoder, "unfounded", None)
        self.rows = 0

    def add(self, y: Tensor, new_y: Tensor) -> None:
        schema = self.model.schema
        if self.unfounded is not None and "decoder" in self.model.config.conditioned:
            pair = (schema.one_hot(value, torch.float32)[:, schema.seen_by("decoder")] for value in (y, new_y))
            self.rows += int(self.unfounded(*pair).sum())

    def review(self) -> None:
        if self.rows:
            warn(
                f"for {self.rows:,} rows, the training rows with their own y shared no kind of row with those that had "
                "the y asked for. The model cannot tell their kind from their y, so the result has lost what marks it"
            )


def _power(matrix: Tensor, exponent: float) -> Tensor:
    """Of a symmetric matrix that has no negative eigenvalue."""
    values, vectors = torch.linalg.eigh(matrix)
    return vectors * values.clamp(min=1e-24) ** exponent @ vectors.T
