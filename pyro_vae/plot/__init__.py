"""Pictures of a model. Each shows once in a notebook and has `.save(path)`, and none needs a display."""

from .charts import history, latent, marginals
from .picture import Picture
from .sheets import examples, grid, interpolation, is_image, limits, manifold, reconstructions, traversal

__all__ = [
    "Picture",
    "examples",
    "grid",
    "history",
    "interpolation",
    "is_image",
    "latent",
    "limits",
    "manifold",
    "marginals",
    "reconstructions",
    "traversal",
]
