"""The front door: the model, and what is done with it."""

import copy
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from . import files
from .choosing import choose
from .files import PathLike
from .inference import verbs
from .inference.report import Report
from .inference.structure import structure_of
from .inference.tracer import Tracer
from .limits import integer, number
from .model import Model
from .registry import Spec, options_of
from .runs import saving
from .runs.recorder import recorded
from .runtime import cpu_by_default, signature, turn
from .training import History, Request, Trainer, learning
from .training.extending import extension
from .training.launch import Launch
from .training.losses import Penalty
from .training.plain import mean_loss
from .training.request import Curve


class VAE(Model):
    """A variational autoencoder whose prior, encoder and decoder plug in freely.

    Each part is a name, a `(name, options)` pair, a factory or a module. To change the model itself, override
    `model`, `guide` or both in a subclass: every verb follows them.

    Args:
        prior: p(z): `normal`, `maf`, `nsf`, `mixture`, `vamp`, `flow_matching`, `pyramid` or `recurrent`.
        encoder: q(z|x): `diagonal`, `full`, `iaf` or `outlined`.
        decoder: p(x|z): `bernoulli`, `continuous_bernoulli`, `gaussian`, `categorical`, `poisson`,
            `negative_binomial`, `counts`, `table`, `pixels`, `series` or `tokens`.
        shape: The shape of one row.
        latent: The size of z, or `(channels, height, width)` for latents on a grid, `(size, grid)` for such a
            grid and an outline, or `(None, size)` for a z at each step of a series. By default that of a given module,
            or else 32 or the size of a row if less.
        net: The network inside built-in encoders and decoders: `resmlp`, `mlp`, `conv` or `steps`. By default
            `conv` for images of more than 2,048 cells or with a grid, `steps` for rows that have those, and `resmlp`
            otherwise.
        classes: The number of labels, or their names, for a model conditioned on a label `y`. In data, a label of
            −1, None or NaN is unknown.
        context: The width of `y`, for a model conditioned on a real vector. With `classes` too, `y` is the label,
            which the prior sees, and then the vector, which the encoder and the decoder see.
        conditioned: Which of `"prior"`, `"encoder"` and `"decoder"` see `y`. By default all, but for a prior that
            is `normal` or takes no context, and under the decoder `counts`. If some labels are unknown, it is
            the prior alone.
        missing: Leave NaN cells out of the likelihood.
        layout: How the rows are held, such as the kinds of a table's columns: a `Domain` that `from_data` finds.

    Example:
        ```python
        from pyro_vae import VAE

        vae = VAE(prior=("maf", {"transforms": 5}), latent=16)
        z = vae.prior().sample((4,))
        assert vae.decoder(z).mean.shape == (4, 1, 28, 28)
        ```
    """

    @classmethod
    @cpu_by_default
    def from_data(cls, data: Any, *, domain: str | None = None, **arguments: Any) -> Self:
        """An untrained model that suits the data. `vae.schema` shows what was found, and `print(vae)` what was chosen.

        Args:
            data: The training rows, in any container.
            domain: Their kind, where the data does not tell: `array`, `table`, `images`, `counts`, `series`,
                `tokens` or one of yours.
            arguments: Any of `VAE`, which override the choice. The model takes a `y` only with `classes` or `context`.
                Other keywords go to the domain, such as a table's `types`: for single columns, `real`, `integer`,
                `category`, `datetime`, `id` or `ignore`. An AnnData takes `layer`, and `batch` and `label` from `obs`.
                A long series takes `window`, the number of steps in a row.
        """
        ours = {name for base in cls.__mro__ if issubclass(base, Model) for name in signature(base).parameters}
        given = {key: value for key, value in arguments.items() if key in ours}
        chosen, rows = choose(data, domain, {key: arguments[key] for key in arguments.keys() - ours}, given)
        vae = cls(**chosen)
        vae.stated = {key: list(options_of(value)) if key in saving.PLUGS else [] for key, value in given.items()}
        learning.set_provisional_scales(vae, data, rows)
        return vae

    @cached_property
    def history(self) -> History:
        """That of the latest `fit`, even an interrupted one."""
        return History()

    @cpu_by_default
    def fit(
        self,
        data: Any,
        val: Any = None,
        *,
        epochs: int | None = None,
        batch_size: int | None = None,
        lr: float | Curve | None = None,
        optimizer: Callable[[list[nn.Parameter]], torch.optim.Optimizer] | None = None,
        objective: Any = "elbo",
        beta: float | Curve = 1.0,
        free_bits: float = 0.0,
        penalty: Penalty | None = None,
        warmup: float | None = None,
        patience: int | None = None,
        only: str | None = None,
        device: str | torch.device | None = None,
        precision: str = "auto",
        compile: bool | None = None,
        run_dir: PathLike | None = None,
        resume: bool = False,
        callbacks: Iterable[Callable[[VAE, History], Any]] = (),
        progress: bool = True,
    ) -> History:
        """Train, going on from the present weights. `None` means chosen from the data.

        Args:
            data: The training rows, in any container.
            val: Held-out data, or the fraction of `data` to set aside at random.
            epochs: The number of passes over the data.
            batch_size: The rows in a step, over all processes.
            lr: The peak learning rate of the default optimizer, AdamW. Or the rate itself, as a function of the
                fraction of the run that is done.
            optimizer: A function from parameters to a torch optimizer. It is used as given, with no
                schedule, clipping or automatic warm-up.
            objective: `"elbo"`, `("iwae", {"samples": k})` or a Pyro ELBO instance.
            beta: The weight of the KL term, or such a function. Reported losses stay unweighted.
            free_bits: The nats of KL that each latent may use at no cost (Kingma and others, 2016).
            penalty: `f(vae, x, z)` gives one number for a batch, which is added to its mean loss and reported apart.
            warmup: The number of epochs over which the KL term's weight rises from zero.
            patience: Stop after this many epochs with no better loss on `val`, and keep the best weights.
            only: `"prior"` trains just the prior, from posteriors computed once.
            device: Where to train, and leave the model. By default CUDA, if there is one.
            precision: `"auto"` lets the built-in networks use bf16 where it pays; `"float32"` does not.
            compile: Compile the step. By default that is done on a CPU with a C++ compiler, from 30,000 steps on.
            run_dir: A folder in which to record each epoch. If it holds a run, the next free one of
                `run_dir-2`, `run_dir-3`, ... is used; `history.run_dir` tells which.
            resume: Go on with the newest run in `run_dir`'s series, if there is one.
            callbacks: Functions called as `callback(vae, history)` after each epoch.
            progress: Show a progress bar.
        """
        request = Request(
            epochs,
            batch_size,
            lr,
            optimizer,
            objective,
            beta,
            warmup,
            patience,
            only,
            precision,
            free_bits,
            compile,
            penalty,
        )
        if resume and run_dir is None:
            raise ValueError("resume=True needs the run_dir to resume")
        launch = Launch(self, data, val, request, device, callbacks)
        with nullcontext(launch.loop().start()) if run_dir is None else recorded(launch, run_dir, resume) as loop:
            self.history = loop.history
            loop.run(launch.began, launch.callbacks, progress)
        loop.review()
        return self.history

    @cpu_by_default
    def trainer(
        self,
        data: Any,
        *,
        epochs: int | None = None,
        batch_size: int | None = None,
        lr: float | Curve | None = None,
        optimizer: Callable[[list[nn.Parameter]], torch.optim.Optimizer] | None = None,
        objective: Any = "elbo",
        beta: float | Curve = 1.0,
        free_bits: float = 0.0,
        penalty: Penalty | None = None,
        warmup: float = 0.0,
        device: str | torch.device | None = None,
        precision: str = "auto",
        compile: bool | None = None,
    ) -> Trainer:
        """The `SVI` that `fit` would drive, for a loop of your own. The arguments are those of `fit`.

        The model is moved and initialised as by `fit`. With `epochs` the learning rate decays to zero over that
        many passes through `data`; without, it stays constant.
        """
        request = Request(
            epochs,
            batch_size,
            lr,
            optimizer,
            objective,
            beta,
            warmup,
            precision=precision,
            free_bits=free_bits,
            compile=compile,
            penalty=penalty,
            own_loop=True,
        )
        return Launch(self, data, None, request, device).loop().start().trainer

    @cpu_by_default
    def loss(self, x: Any, y: Any = None) -> Tensor:
        """The mean training loss of a batch, with gradients: what `fit` minimises once its warm-up is over.

        With it any torch optimizer, or Lightning, trains the model. Dropout and the encoder's and the decoder's own
        losses apply in train mode. A model that has no scales yet takes them from its first such batch.

        Args:
            x: The rows, as `vae.schema.to_tensor` gives them.
            y: Their labels or contexts, for a conditional model.
        """
        return mean_loss(self, x, y)

    @cpu_by_default
    def initialize(self, data: Any) -> Self:
        """Set the parts' scales and starting values from training rows. A new model's first `fit` does."""
        rows = Tracer(self).open(data).check()
        with turn:
            sample = learning.draw_sample(rows)
            learning.initialize(self, rows, sample, self.parts)
            learning.create_site_parameters(Tracer(self), sample)
        return self

    @cpu_by_default
    def evaluate(self, data: Any, samples: int | None = None) -> Report:
        """The ELBO, its two terms and the log-likelihood, from `samples` posterior draws for each row.

        By default those are 100, or one if the prior only estimates its density, which is slow.
        """
        return verbs.evaluate(self, data, samples)

    @cpu_by_default
    def log_prob(self, data: Any, samples: int | None = None) -> Tensor:
        """The importance-sampled log p(x) of each row, or of its observed cells. `samples` is as in `evaluate`."""
        return verbs.log_prob(self, data, samples)

    @cpu_by_default
    def anomaly(self, data: Any, cells: bool = False) -> Any:
        """How odd each row is, or with `cells` each cell: about 0 for a usual one, and higher for an odder one.

        It is the same at every call, and comparable between rows whatever their holes, units or totals.
        """
        scores = verbs.anomaly(self, data, cells)
        return self.schema.restore(scores, data, self.schema.domain.restore_cells) if cells else scores

    @cpu_by_default
    def embed(self, data: Any, short: bool = False) -> Tensor:
        """The posterior mean of each row, moved onto its support. Several latent sites lie side by side.

        Latents for each step are stretched to the usual number of steps. With `short` it gives only an image's outline,
        or a summary over the steps of a series.
        """
        return verbs.embed(self, data, short)

    @cpu_by_default
    def predict(self, data: Any, probabilities: bool = False) -> Any:
        """Each row's most probable label or, with `probabilities`, a tensor of those of all. A given label is ignored.

        Labels come as a tensor or, if the classes have names, as a NumPy array of those.
        """
        found = verbs.predict(self, data)
        if probabilities:
            return found
        return (
            np.array(self.schema.class_names)[found.argmax(1).numpy()] if self.schema.class_names else found.argmax(1)
        )

    @cpu_by_default
    def reconstruct(self, data: Any, sample: bool = False, *, y: Any = None) -> Any:
        """The decoder's mean at each row's embedding or, with `sample`, at a posterior draw.

        Each row is encoded under its own label or context. With `y`, one for all or for each, it is decoded under that.
        If the prior is conditioned, the latents first move to the like place under that `y`.
        """
        return self.schema.restore(verbs.reconstruct(self, data, sample, y), data)

    @cpu_by_default
    def decode(self, z: Any, y: Any = None) -> Any:
        """The decoder's mean at latents that are laid out as `embed` gives them."""
        return self.schema.restore(verbs.decode_given(self, z, y))

    @cpu_by_default
    def clusters(self, data: Any) -> Tensor:
        """Each row's probabilities over the components of a mixture prior, at its embedding."""
        return verbs.clusters(self, data)

    @cpu_by_default
    def generate(self, n: int, y: Any = None, *, temperature: float = 1.0) -> Any:
        """The decoder's mean at `n` draws from the prior. `y` is one label or context, or one for each.

        A `temperature` below one narrows the noise from which the prior draws: rows get plainer, and more alike.
        """
        n, temperature = integer("n", n, 0), number("temperature", temperature, zero=True)
        return self.schema.restore(verbs.decode(self, n, verbs.chosen_y(self, y, n), temperature=temperature))

    @cpu_by_default
    def sample(
        self,
        n: int,
        y: Any = None,
        *,
        given: Mapping[Hashable, Any] | None = None,
        where: Callable[[Any], Any] | None = None,
        temperature: float = 1.0,
    ) -> Any:
        """`n` draws from the model: as `generate`, with the decoder's noise.

        Args:
            n: How many.
            y: One label or context, or one for each row.
            given: Fixes some columns of a table, each to one value or to one for each row. None is a hole.
            where: Keeps only the rows for which it is true. It gets many rows at once, as this method gives them.
            temperature: As in `generate`. The decoder's noise stays as it is.
        """
        n, temperature = integer("n", n, 0), number("temperature", temperature, zero=True)
        return self.schema.restore(
            verbs.sample(self, n, verbs.chosen_y(self, y, n), {} if given is None else given, where, temperature)
        )

    @cpu_by_default
    def interpolate(self, a: Any, b: Any, steps: int = 10) -> Any:
        """The decoder's mean at `steps` points on the shortest way between two examples' embeddings.

        For latents on a grid, the way goes through the prior's noise.
        """
        return self.schema.restore(verbs.interpolate(self, a, b, steps))

    @cpu_by_default
    def impute(self, data: Any, samples: int = 100, *, draws: int | None = None) -> Any:
        """The data, with each hole filled by its posterior mean or, in a category, its mode. Needs `missing=True`.

        Args:
            data: Rows with holes.
            samples: The posterior draws that are weighed for each row. The `table` decoder needs none.
            draws: Return a list of this many copies instead, whose holes are drawn from the posterior.
        """
        filled = verbs.impute(self, data, samples, draws)
        copies = [self.schema.restore(x, data, self.schema.domain.fill) for x in filled]
        return copies[0] if draws is None else copies

    @cpu_by_default
    def with_prior(self, prior: Spec) -> Self:
        """A copy with a fresh prior, which `fit(data, only="prior")` then trains."""
        if "prior" not in structure_of(self).used:
            raise ValueError(f"{type(self).__name__}.model does not call self.prior, so another would change nothing")
        twin = self._twin()
        twin.replace_prior(prior, self.config.conditioned)
        return twin

    @cpu_by_default
    def extend(self, data: Any, **options: Any) -> Self:
        """A copy that also knows the data's new classes or batches. For the old ones, all that it computes is the same.

        Only weights that the new ones alone use are trained. The `options` are those of `fit`.
        """
        twin = self._twin()
        with extension(twin, data) as chosen:
            twin.fit(data, **chosen | options)
        return twin

    def _twin(self) -> Self:
        with turn:
            twin = copy.deepcopy(self)
        twin.history, twin.stated = History(), None
        return twin

    @cpu_by_default
    def param(self, name: str) -> Tensor:
        """The constrained value of a `pyro.param` site in a subclass's `model` or `guide`."""
        structure_of(self)  # which runs them, and so learns the constraints
        if self.site_parameters.find(name) is None:
            raise KeyError(f"the model has no pyro.param {name!r}, or has not run yet")
        return self.site_parameters.value(name)

    def save(self, path: PathLike) -> Path:
        """Write the model as one safetensors file."""
        return files.write(path, saving.encode(self))

    @classmethod
    @cpu_by_default
    def load(cls, path: PathLike, **parts: Any) -> Self:
        """Read a saved model onto the CPU. Pass again any part, or other argument, that was not a plain value."""
        return saving.load(cls, path, parts)

    @property
    def columns(self) -> list[Hashable] | None:
        """The columns of the DataFrame that the model was fitted on, in the order of its results."""
        return self.schema.columns

    def __repr__(self) -> str:
        arguments = saving.describe(self)["arguments"]
        arguments["conditioned"] = self.schema.y_width and arguments["conditioned"]
        settings = [
            f"{key}={value}" for key, value in arguments.items() if value and key not in (*saving.PLUGS, "layout")
        ]
        lines = [f"{type(self).__name__}({', '.join(settings)})"]
        for kind in saving.PLUGS:
            described = arguments[kind]
            options = ", ".join(f"{key}={value}" for key, value in described.get("options", {}).items())
            text = described.get("name") or described["given"]
            text += f"({options})" if options else ""
            if kind in self.parts:
                text += f", {sum(p.numel() for p in self.parts[kind].parameters()):,} weights"
            lines.append(f"  {kind + ':':<9}{text}")
        return "\n".join(lines)
