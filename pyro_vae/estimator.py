"""The scikit-learn face of a VAE. Only this module needs scikit-learn."""

import copy
from collections.abc import Hashable, Mapping
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

try:
    from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, DensityMixin, TransformerMixin
    from sklearn.utils.validation import check_is_fitted, check_random_state, validate_data
except ImportError:
    raise ImportError("VAEEstimator needs one more package: pip install 'scikit-learn>=1.6'") from None

from .domains.tables.frames import library_of
from .inference import verbs
from .limits import integer
from .registry import Spec
from .runtime import cpu_by_default, first_tensor, seeded
from .vae import VAE


class VAEEstimator(ClassNamePrefixFeaturesOutMixin, TransformerMixin, DensityMixin, BaseEstimator):
    """`VAE.from_data` and `fit` as a transformer and density estimator. Whatever is None is chosen from the data.

    Args:
        prior: As in `VAE`, like the next three.
        encoder: The encoder.
        decoder: The decoder.
        latent: The number of columns that `transform` gives.
        types: As in `VAE.from_data`.
        epochs: As in `VAE.fit`, like the next two.
        batch_size: The rows in a step.
        lr: The peak learning rate.
        samples: The posterior draws behind each of `score_samples`.
        random_state: The seed of the weights, of training and of `sample`.

    Attributes:
        vae_: The trained model, on the CPU and in float64, so that a row's result does not hang on its batch.
    """

    def __init__(
        self,
        prior: Spec | None = None,
        encoder: Spec | None = None,
        decoder: Spec | None = None,
        *,
        latent: int | None = None,
        types: Mapping[Hashable, str] | None = None,
        epochs: int | None = None,
        batch_size: int | None = None,
        lr: float | None = None,
        samples: int = 32,
        random_state: Any = None,
    ):
        self.prior, self.encoder, self.decoder, self.latent, self.types = prior, encoder, decoder, latent, types
        self.epochs, self.batch_size, self.lr = epochs, batch_size, lr
        self.samples, self.random_state = samples, random_state

    @cpu_by_default
    def fit(self, X: Any, y: Any = None) -> Self:
        """Train a new model. `y` is ignored."""
        X = self._validated(X, reset=True)
        given = {name: getattr(self, name) for name in ("prior", "encoder", "decoder", "latent")}
        given = copy.deepcopy({name: value for name, value in given.items() if value is not None})
        if hasattr(X, "tocsr") and ((X.data % 1).any() or (X.data < 0).any()):  # as a ColumnTransformer gives them
            given.setdefault("decoder", "table")
        with seeded(self._seed()):
            vae = VAE.from_data(X, types=self.types, **given)
            vae.fit(X, epochs=self.epochs, batch_size=self.batch_size, lr=self.lr, progress=False)
            self.noise_ = torch.randn(integer("samples", self.samples), vae.latent, dtype=torch.float64).numpy()
        self.vae_, self._n_features_out = vae.cpu().double(), vae.latent
        return self

    def transform(self, X: Any) -> np.ndarray:
        """Each row's embedding."""
        X = self._validated(X)
        return self.vae_.embed(X).numpy()

    def inverse_transform(self, X: Any) -> Any:
        """The rows at these embeddings: a frame if the model was fitted on one, and otherwise an array."""
        check_is_fitted(self)
        return _untensored(self.vae_.decode(X))

    @cpu_by_default
    def score_samples(self, X: Any) -> np.ndarray:
        """Each row's log-likelihood. All rows share their noise, so a row's score is the same wherever it stands."""
        X = self._validated(X)
        noise = torch.tensor(self.noise_).to(first_tensor(self.vae_))
        return verbs.log_prob(self.vae_, X, len(noise), noise).numpy()

    def score(self, X: Any, y: Any = None) -> float:
        """The mean log-likelihood."""
        return float(self.score_samples(X).mean())

    def sample(self, n_samples: int = 1) -> Any:
        """New rows, as `inverse_transform` gives them."""
        check_is_fitted(self)
        with seeded(self._seed()):
            return _untensored(self.vae_.sample(n_samples))

    def _seed(self) -> int:
        return int(check_random_state(self.random_state).randint(2**31 - 1))

    def _validated(self, X: Any, reset: bool = False) -> Any:
        if not reset:
            check_is_fitted(self)
        if library_of(X):  # it keeps its text and dates
            return validate_data(self, X, reset=reset, skip_check_array=True)
        has_text = not reset and any(self.vae_.schema.domain.offers().get("categories", ()))
        dtype = None if has_text else "numeric"
        return validate_data(self, X, reset=reset, accept_sparse="csr", ensure_all_finite="allow-nan", dtype=dtype)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags


def _untensored(rows: Any) -> Any:
    return rows.numpy() if isinstance(rows, Tensor) else rows
