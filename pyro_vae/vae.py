"""The VAE: three parts, joined by one Pyro model and one guide."""

import copy
import uuid
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import pyro
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from . import training
from .data import Batch, Schema
from .distributions import observed, to_pyro
from .files.storage import PathLike
from .inference import evaluation
from .inference.report import Report
from .limits import allowance, integer, sizes
from .parts import contract as parts
from .registry import Spec
from .runs import saving
from .runtime import first_tensor, in_verb
from .training import History


class VAE(nn.Module):
    """A variational autoencoder whose prior, encoder and decoder plug in freely.

    Each part is a name, a `(name, options)` pair, a factory or a module.

    Args:
        prior: p(z): `normal`, `maf`, `nsf`, `mixture` or `vamp`.
        encoder: q(z|x): `diagonal`, `full` or `iaf`.
        decoder: p(x|z): `bernoulli`, `continuous_bernoulli`, `gaussian`, `categorical`, `poisson` or
            `negative_binomial`.
        shape: The shape of one row.
        latent: The size of z. By default that of a given module, or else 32 or the size of a row if less.
        net: The network inside built-in encoders and decoders: `resmlp`, `mlp` or `conv`. By default
            `conv` for images of more than 2,048 cells, and `resmlp` otherwise.
        classes: The number of labels, for a model conditioned on a label `y`.
        context: The width of `y`, for a model conditioned on a real vector.
        missing: Leave NaN cells out of the likelihood.

    Example:
        ```python
        from . import VAE

        vae = VAE(prior=("maf", {"transforms": 5}), latent=16)
        z = vae.prior().sample((4,))
        assert vae.decoder(z).mean.shape == (4, 1, 28, 28)
        ```
    """

    prior: nn.Module
    encoder: nn.Module
    decoder: nn.Module

    def __init__(
        self,
        prior: Spec = "normal",
        encoder: Spec = "diagonal",
        decoder: Spec = "bernoulli",
        *,
        shape: int | tuple[int, ...] = (1, 28, 28),
        latent: int | None = None,
        net: Spec | None = None,
        classes: int = 0,
        context: int = 0,
        missing: bool = False,
    ):
        super().__init__()
        self.shape = sizes("shape", shape) or (1,)
        self.classes, self.context = integer("classes", classes, 0), integer("context", context, 0)
        self.missing = bool(missing)
        if classes and context:
            raise ValueError("give classes or context, not both: put one-hot labels into the context")
        settings: dict[str, Any] = {
            "shape": self.shape,
            "classes": self.classes,
            "context": self.context,
            "missing": self.missing,
        }
        self._schema = Schema(**settings)

        specs = {"prior": prior, "encoder": encoder, "decoder": decoder, "net": net}
        built, described = parts.build(specs, latent, self._schema)
        self.prior, self.encoder, self.decoder = built["prior"], built["encoder"], built["decoder"]
        self.latent: int = described["latent"]
        self.history = History()  #: that of the latest `fit`, even an interrupted one
        self._arguments: dict[str, Any] = described | settings
        self._width = parts.check(self, self.latent, self._schema)
        self._name = _unique_name()

    def model(self, x: Tensor | None = None, y: Tensor | None = None, *, n: int = 1) -> Tensor:
        """p(x, z) = p(x|z) p(z), with the sites `z` and `x` in the plate `batch`.

        With `x=None` it draws `n` examples, or one for each row of `y`.
        """
        x, y, n = self._enter(x, y, n)
        with pyro.plate("batch", n, dim=-1):
            z = pyro.sample("z", to_pyro(self.prior()))
            likelihood = self._decode(z, y)
            if x is not None:
                x = parts.cast(self.decoder, x, z.dtype)
                if self.missing:
                    likelihood, x = observed(likelihood, x)
            return pyro.sample("x", to_pyro(likelihood), obs=x)

    def guide(self, x: Tensor | None = None, y: Tensor | None = None, *, n: int = 1) -> Tensor:
        """q(z|x), with the site `z` in the plate `batch`. With `x=None` it is the prior."""
        x, y, n = self._enter(x, y, n)
        with pyro.plate("batch", n, dim=-1):
            return pyro.sample("z", to_pyro(self.prior() if x is None else self._encode(x, y), remember=True))

    def fit(
        self,
        data: Any,
        val: Any = None,
        *,
        epochs: int | None = None,
        batch_size: int | None = None,
        lr: float | None = None,
        optimizer: Callable[[list[nn.Parameter]], torch.optim.Optimizer] | None = None,
        objective: Any = "elbo",
        beta: float = 1.0,
        warmup: float | None = None,
        patience: int | None = None,
        only: str | None = None,
        device: str | torch.device | None = None,
        precision: str = "auto",
        run_dir: PathLike | None = None,
        resume: bool = False,
        callbacks: Iterable[Callable[["VAE", History], Any]] = (),
        progress: bool = True,
    ) -> History:
        """Train, going on from the present weights. `None` means chosen from the data.

        Args:
            data: The training rows, in any container.
            val: Held-out data, or the fraction of `data` to set aside at random.
            epochs: The number of passes over the data.
            batch_size: The rows in a step, over all processes.
            lr: The peak learning rate of the default optimizer, AdamW.
            optimizer: A function from parameters to a torch optimizer. It is used as given, with no
                schedule, clipping or automatic warm-up.
            objective: `"elbo"`, `("iwae", {"samples": k})` or a Pyro ELBO instance.
            beta: The weight of the KL term. Reported losses stay unweighted.
            warmup: The number of epochs over which that weight rises from zero.
            patience: Stop after this many epochs with no better loss on `val`, and keep the best weights.
            only: `"prior"` trains just the prior, from posteriors computed once.
            device: Where to train, and leave the model. By default CUDA, if there is one.
            precision: `"auto"` lets the built-in networks use bf16 where it pays; `"float32"` does not.
            run_dir: A folder in which to record each epoch. If it holds a run, the next free one of
                `run_dir-2`, `run_dir-3`, ... is used; `history.run_dir` tells which.
            resume: Go on with the newest run in `run_dir`'s series, if there is one.
            callbacks: Functions called as `callback(vae, history)` after each epoch.
            progress: Show a progress bar.
        """
        request = training.Request(
            epochs, batch_size, lr, optimizer, objective, beta, warmup, patience, only, precision
        )
        return training.fit(self, data, val, request, device, run_dir, resume, callbacks, progress)

    def initialize(self, data: Any) -> Self:
        """Set the parts' scales and starting values from training rows. A new model's first `fit` does."""
        rows = evaluation.rows_of(self, data).check()
        self._initialize(rows.sample(max(256, rows.block)), parts.KINDS)
        self._remember(rows.schema.columns)
        return self

    def evaluate(self, data: Any, samples: int = 100) -> Report:
        """The ELBO, its two terms and the log-likelihood, from `samples` posterior draws for each row."""
        return evaluation.evaluate(self, data, samples)

    def log_prob(self, data: Any, samples: int = 100) -> Tensor:
        """The importance-sampled log p(x) of each row, or of its observed cells: an anomaly score."""
        return evaluation.log_prob(self, data, samples)

    def embed(self, data: Any) -> Tensor:
        """The posterior mean of each row."""
        return evaluation.embed(self, data)

    def reconstruct(self, data: Any, sample: bool = False) -> Tensor:
        """The decoder's mean at each row's embedding or, with `sample`, at a posterior draw."""
        return evaluation.reconstruct(self, data, sample)

    def generate(self, n: int, y: Any = None) -> Tensor:
        """The decoder's mean at `n` draws from the prior. `y` is one label or context, or one for each."""
        n = integer("n", n, 0)
        return evaluation.decode(self, n, evaluation.conditions(self, y, n))

    def sample(self, n: int, y: Any = None) -> Tensor:
        """`n` draws from the model: as `generate`, with the decoder's noise."""
        n = integer("n", n, 0)
        return evaluation.decode(self, n, evaluation.conditions(self, y, n), sample=True)

    def interpolate(self, a: Any, b: Any, steps: int = 10) -> Tensor:
        """The decoder's mean at `steps` points on the line between two examples' embeddings."""
        return evaluation.interpolate(self, a, b, steps)

    def impute(self, data: Any, samples: int = 100) -> Tensor:
        """The data, with each NaN replaced by its posterior mean. Needs `missing=True`."""
        return evaluation.impute(self, data, samples)

    def with_prior(self, prior: Spec) -> Self:
        """A copy with a fresh prior, which `fit(data, only="prior")` then trains."""
        twin = copy.deepcopy(self)
        with allowance():
            module, twin._arguments["prior"] = parts.build_prior(prior, self.latent, self._schema, twin.encoder)
        twin.prior = parts.adopt(module.to(first_tensor(self)).train(self.training))
        twin.history = History()
        twin._width = parts.check(twin, self.latent, self._schema)
        return twin

    def save(self, path: PathLike) -> Path:
        """Write the model as one safetensors file."""
        return saving.save(self, path)

    @classmethod
    def load(cls, path: PathLike, **parts: Spec) -> "VAE":
        """Read a saved model onto the CPU. Pass again any part that was given as a factory or module."""
        return saving.load(cls, path, parts)

    @property
    def columns(self) -> list[str] | None:
        """The columns of the DataFrame that the model was fitted on, in the order of its results."""
        return self._schema.columns.get("x")

    def _enter(self, x: Tensor | None, y: Tensor | None, n: int) -> tuple[Tensor | None, Tensor | None, int]:
        """The arguments of `model` and `guide` as the parts take them, and the number of rows."""
        if x is not None:
            x = self._schema.rows(x)
            n = x.shape[0]
        if in_verb.get():  # the verb has checked y, and trains without the parameter store
            return x, self._vector(y), n
        self._register()
        if not self._schema.conditional:
            return x, None, n
        if x is None and n == 1 and y is not None:
            n = max(1, torch.as_tensor(y).numel() // (self.context or 1))
        return x, evaluation.conditions(self, y, n), n

    def _register(self) -> None:
        # The store keeps the first tensor that it sees under a name, so each instance needs its own names.
        for name, parameter in self.named_parameters():
            if parameter.requires_grad:
                pyro.param(f"{self._name}.{name}", parameter)

    def _vector(self, y: Tensor | None) -> Tensor | None:
        """Labels as one-hot vectors, and contexts as they are."""
        if y is None or not self.classes:
            return y
        return (y[..., None] == torch.arange(self.classes, device=y.device)).to(first_tensor(self).dtype)

    def _encode(self, x: Tensor, y: Tensor | None) -> Distribution:
        return parts.call(self.encoder, x, y, first_tensor(self).dtype)

    def _decode(self, z: Tensor, y: Tensor | None) -> Distribution:
        return parts.call(self.decoder, z, None if y is None else y.expand(*z.shape[:-1], -1), z.dtype)

    def _initialize(self, sample: Batch, kinds: Iterable[str]) -> None:
        x, y = sample.to(first_tensor(self).device)
        for kind in reversed(list(kinds)):  # the prior comes last, since it may use the encoder
            parts.initialize(self.get_submodule(kind), Batch(x, self._vector(y)), first_tensor(self).dtype)

    def _remember(self, columns: Mapping[str, list[str]]) -> None:
        self._schema = replace(self._schema, columns=dict(columns))

    def __getstate__(self) -> dict[str, Any]:
        for parameter in self.parameters():  # Pyro's weak reference cannot be pickled; it sets it again
            vars(parameter).pop("unconstrained", None)
        return super().__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_name": _unique_name()})

    def __repr__(self) -> str:
        settings = [f"{key}={value}" for key, value in self._arguments.items() if value and key not in saving.PLUGS]
        lines = [f"VAE({', '.join(settings)})"]
        for kind in saving.PLUGS:
            described = self._arguments[kind]
            options = ", ".join(f"{key}={value}" for key, value in described.get("options", {}).items())
            text = described.get("name") or described["given"]
            text += f"({options})" if options else ""
            if kind != "net":
                text += f", {sum(p.numel() for p in self.get_submodule(kind).parameters()):,} weights"
            lines.append(f"  {kind + ':':<9}{text}")
        return "\n".join(lines)


def _unique_name() -> str:
    return f"vae_{uuid.uuid4().hex[:12]}"
