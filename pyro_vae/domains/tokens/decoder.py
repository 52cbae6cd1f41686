"""The decoder for rows of tokens."""

import math
from typing import Any

import pyro.distributions as dist
import torch
import torch.nn.functional as F
from torch import Size, Tensor, nn
from torch.distributions import constraints

from ...distributions import Incomplete
from ...limits import MAX_STEPS, integer, number, reserve
from ...nets import MLP, Net
from ...nets.base import dropped
from ...nets.dense import Linear
from ...nets.steps import LSTM
from ...parts.network import ContextPart, Shape
from ...registry import register_decoder
from ...runtime import uses_bf16
from .codes import END, FIRST, UNSEEN, codes_of

SURPRISE = 30  #: how many nats a token that training never saw lies below the likeliest


@register_decoder("tokens")
class Tokens(ContextPart):
    """An LSTM that hears z at every step, and gives the next token or the row's end.

    Such a decoder can do without z, and would. So its own `loss` weighs the density more than the KL term, and also has
    z foretell how often each token comes in the row (Zhao, Zhao and Eskenazi, 2017).

    Args:
        width: The LSTM's width.
        layers: Its layers.
        dropout: The chance that `fit` drops one of its outputs.
        emphasis: The weight of the density in the loss.
        counting: The weight of the foretold counts.
    """

    def __init__(
        self,
        latent: int,
        shape: Shape,
        vocabulary: int = 0,
        context: int = 0,
        width: int = 256,
        layers: int = 1,
        dropout: float = 0.0,
        emphasis: float = 1.25,
        counting: float = 2.5,
    ):
        if not vocabulary:
            raise ValueError("the tokens decoder needs to know its tokens: use VAE.from_data(data, domain='tokens')")
        super().__init__(context)
        self.shape, self.vocabulary = shape, vocabulary
        self.emphasis, self.counting = number("emphasis", emphasis), number("counting", counting, zero=True)
        self.writer = Writer(latent + context, vocabulary, width, layers, number("dropout", dropout, zero=True))
        self.counter = MLP((latent + context,), (vocabulary,), hidden=(128,))

    def training_defaults(self, rows: int) -> dict[str, Any]:
        batch_size = max(8, min(32 if rows < 20_000 else 128, 8192 // self.shape[0]))
        steps = max(1200, min(15_000, 25 * rows // batch_size))
        rates = {"lr": 0.006, "weight_decay": min(1.0, max(0.02, 2000 / rows)), "warmup": 300 * batch_size / rows}
        return {"steps": steps, "batch_size": batch_size, **rates}

    @torch.no_grad()
    def initialize(self, x: Tensor, y: Tensor | None = None) -> None:
        super().initialize(x, y)
        codes, counted = codes_of(x, self.vocabulary)
        log_counts = ((codes[counted].bincount(minlength=self.vocabulary) + 0.5) / len(x)).log()
        for layer in (self.writer.last, self.counter.layers[-1]):
            layer.get_parameter("bias").copy_(log_counts)

    def forward(self, z: Tensor, y: Tensor | None = None) -> Sequences:
        z, y = z.to(self.writer.vectors.dtype), self.scaled(y)
        return Sequences(self, z if y is None else torch.cat([z, y.expand(*z.shape[:-1], -1)], -1))

    def loss(self, likelihood: Sequences, x: Tensor) -> Tensor:
        surprise = likelihood.surprise(x)
        likelihood.scored = x, surprise.detach()
        codes, counted = codes_of(x, self.vocabulary)
        counts = surprise.new_zeros(*x.shape[:-1], self.vocabulary).scatter_add(-1, codes, counted.to(surprise.dtype))
        foretold = self.counter(likelihood.told).clamp(max=math.log(MAX_STEPS))
        deviance = foretold.exp() - counts * (foretold + 1) + torch.xlogy(counts, counts)  # half a Poisson's
        return self.emphasis * surprise.sum(-1) + self.counting * deviance.sum(-1)


class Writer(Net):
    """Gives the log-probabilities of the token after each one that it reads."""

    def __init__(self, told: int, vocabulary: int, width: int, layers: int, dropout: float):
        super().__init__((told,), (vocabulary,))
        size = min(64, integer("width", width))
        reserve(vocabulary * size)
        self.vectors, self.dropout = nn.Parameter(torch.randn(vocabulary, size)), dropout
        self.hear, self.lstm, self.last = (
            Linear(told, size // 2 + 1),
            LSTM(size + size // 2 + 1, width, layers),
            Linear(width, vocabulary),
        )
        self.begin = Linear(told, layers * width)

    def forward(self, before: Tensor, told: Tensor, state: Any) -> tuple[Tensor, Any]:  # type: ignore[override]
        """`before` has the axes `(rows, steps)`, and `told` one vector for each row."""
        dtype = torch.bfloat16 if uses_bf16.get() else told.dtype
        heard = self.hear(told.to(dtype))[:, None].expand(*before.shape, -1)
        if state is None:
            cells = self.begin(told.to(dtype)).unflatten(1, (self.lstm.num_layers, -1)).transpose(0, 1).contiguous()
            state = [torch.zeros_like(cells), cells]
        h, state = self.lstm(torch.cat([F.embedding(before, self.vectors.to(dtype)), heard], -1), state)
        logits = self.last(dropped(h, self.dropout, self)).to(told.dtype)
        end, _, seen = logits.split([1, 1, logits.shape[-1] - FIRST], -1)
        unseen = torch.cat([end, seen], -1).detach().amax(-1, keepdim=True) - SURPRISE
        return torch.cat([end, unseen, seen], -1).log_softmax(-1), state


class Sequences(Incomplete, dist.TorchDistribution):
    """The rows of `Tokens`, which have any length. Its event shape tells only the usual one."""

    arg_constraints: dict = {}  # noqa: RUF012

    def __init__(self, decoder: Tokens, told: Tensor, lengths: Tensor | None = None):
        super().__init__(told.shape[:-1], Size(decoder.shape), validate_args=False)
        self.decoder, self.told, self.lengths = decoder, told, lengths
        self.scored: tuple[Any, Any] = None, None  # what the loss has found, so that a report need not find it again

    @property
    def support(self) -> constraints.Constraint:
        return constraints.independent(constraints.integer_interval(0, self.decoder.vocabulary - 1), 1)

    def expand(self, batch_shape: Any, _instance: Any = None) -> Sequences:  # type: ignore[override]
        return Sequences(self.decoder, self.told.expand(*batch_shape, -1), self.lengths)

    def given_holes(self, holes: Tensor, left_out: Tensor | None) -> Sequences:
        return Sequences(self.decoder, self.told, (~holes).sum(-1))

    def surprise(self, x: Tensor) -> Tensor:
        if x is self.scored[0] and not torch.is_grad_enabled():
            return self.scored[1]
        shape = torch.broadcast_shapes(self.batch_shape, x.shape[:-1])
        codes, counted = (v.expand(*shape, -1).reshape(-1, x.shape[-1]) for v in codes_of(x, self.decoder.vocabulary))
        told = self.told.expand(*shape, -1).reshape(len(codes), -1)
        log_probs, _ = self.decoder.writer(F.pad(codes, (1, -1), value=END), told, None)
        return (-log_probs.gather(-1, codes[..., None])[..., 0] * counted).reshape(*shape, -1)

    def log_prob(self, value: Tensor) -> Tensor:
        return -self.surprise(value).sum(-1)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        told = self.told.expand(*sample_shape, *self.told.shape)
        return self._write(told, torch.full(told.shape[:-1], MAX_STEPS, device=told.device), draws=True)

    @property
    def mode(self) -> Tensor:
        """The likeliest token at each step. That can go round in circles, so it ends at four times a row's length."""
        lengths = self.told.new_full(self.batch_shape, self.event_shape[0]).long()
        return self._write(self.told, 4 * (lengths if self.lengths is None else lengths.maximum(self.lengths)))

    @torch.no_grad()
    def _write(self, told: Tensor, most: Tensor, *, draws: bool = False) -> Tensor:
        """Rows of at most so many tokens. One that has ended takes no more time."""
        shape, told, most = told.shape[:-1], told.reshape(-1, told.shape[-1]), most.flatten()
        if told.is_meta:
            return told.new_zeros(*shape, *self.event_shape)
        rows, last = torch.arange(len(told), device=told.device), torch.full_like(most, END)
        written: list[tuple[Tensor, Tensor]] = []
        state = None
        while len(rows):
            log_probs, state = self.decoder.writer(last[:, None], told, state)
            log_probs = log_probs[:, 0].index_fill(1, last.new_tensor([UNSEEN]), -math.inf)
            last = torch.multinomial(log_probs.exp(), 1)[:, 0] if draws else log_probs.argmax(1)
            last = last.masked_fill(most[rows] <= len(written), END)
            written.append((rows, last))
            if not (going := last != END).all():
                rows, last, told, state = rows[going], last[going], told[going], [part[:, going] for part in state]
        x = told.new_full((len(written), len(most)), math.nan)
        for step, (rows, codes) in zip(x, written, strict=True):
            step[rows] = codes.to(x.dtype)
        return x.T.reshape(*shape, -1)
