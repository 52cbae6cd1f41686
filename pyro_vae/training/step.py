"""One step of stochastic variational inference, which never waits for the device."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import torch
from pyro.infer import ELBO, SVI
from torch import Tensor

from ..backends.cuda import Graph, Recording
from ..backends.replay import Replay
from ..data import Batch, Selection
from ..runtime import first_tensor, mode
from .objectives import Objective, PriorObjective, StockObjective
from .optimizer import AdamW, UserOptimizer
from .plan import Plan, Request
from .processes import Processes

if TYPE_CHECKING:
    from ..vae import VAE


class Step(SVI):
    """An `SVI` whose gradients and figures lie in one buffer, so that one call sums, checks or shares them.

    Attributes:
        totals: The −ELBO, the KL term and the rows of the steps taken since it was last zeroed, and the
            number of steps skipped.
        streak: How many steps in a row have been skipped.
    """

    def __init__(self, vae: "VAE", plan: Plan, request: Request, processes: Processes):
        self.vae, self.plan, self.processes = vae, plan, processes
        self.weights = self._trainable()
        if not self.weights:
            raise ValueError(f"the {plan.only or 'model'} has no weights to train")
        anchor = first_tensor(vae)
        self.kl_weight = anchor.new_ones(())
        self.objective = (
            PriorObjective(vae, self.kl_weight)
            if plan.only
            else StockObjective(request.objective, vae, self.kl_weight)
            if isinstance(request.objective, ELBO)
            else Objective(plan.draws, self.kl_weight)
        )

        counts = [p.numel() for p in self.weights]
        self.buffer = anchor.new_zeros(sum(counts) + 4)
        self.gradient, self.figures = self.buffer[:-4], self.buffer[-4:]
        # A fused optimizer takes it for granted that a gradient is laid out like its parameter.
        self.grads = [
            flat.as_strided(p.shape, torch.empty_like(p, device="meta").stride())
            for p, flat in zip(self.weights, self.gradient.split(counts), strict=True)
        ]
        given = request.optimizer
        optimizer = AdamW(vae, self.weights, self.grads, plan) if given is None else UserOptimizer(given, self.weights)
        super().__init__(vae.model, vae.guide, optimizer, self.objective)

        self.totals = torch.zeros(4, device=anchor.device, dtype=torch.float32 if anchor.is_mps else torch.float64)
        self.skip = self.totals.new_tensor([0, 0, 0, 1])
        self.streak = anchor.new_zeros(())
        # A batch norm learns in the forward pass, before anyone knows whether that was finite.
        self.norms = torch.nn.ModuleList(m for m in vae.modules() if getattr(m, "track_running_stats", False))
        self.statistics = [(tensor, tensor.clone()) for tensor in self.norms.buffers()]
        # A graph leaves out an exchange between processes, and a caller's optimizer, which is Python.
        self.whole = processes.size == 1 and given is None
        self.sizes = {len(range(size)[processes.share]) for size in plan.captured_sizes()}
        self.recordings: dict[Any, Replay | Recording] = {}
        self.graphs: dict[Any, Graph] = {}
        self.frozen: list[Any] = []  # what the recordings take for granted

    def attach(self) -> None:
        """Begin an epoch: point each `grad` at the buffer, and catch up with what a callback changed."""
        if list(map(id, self._trainable())) != list(map(id, self.weights)):
            raise ValueError("a callback froze, added or replaced weights: do that between two calls of fit")
        for weight, grad in zip(self.weights, self.grads, strict=True):
            weight.grad = grad
        for tensor, kept in self.statistics:
            kept.copy_(tensor)
        if self.plan.captured:
            found: list[Any] = [tensor.data_ptr() for tensor in (*self.vae.parameters(), *self.vae.buffers())]
            found += [v for m in self.vae.modules() for v in vars(m).values() if isinstance(v, (int, float, str))]
            if found != self.frozen:
                self.frozen = found
                self.forget()

    def forget(self) -> None:
        """Drop the recordings and graphs. Left to the garbage collector, a graph could break a later capture."""
        self.recordings, self.graphs = {}, {}

    def _trainable(self) -> list[torch.nn.Parameter]:
        return [p for p in (self.vae.prior if self.plan.only else self.vae).parameters() if p.requires_grad]

    def differentiate(self, x: Tensor, y: Tensor | None = None) -> None:
        """Fill the buffer. Every row weighs the same, also in a short last batch."""
        if isinstance(self.objective, StockObjective):
            self.gradient.zero_()
            loss = self.objective.measure(self.model, self.guide, x, y)
            self.gradient /= self.plan.batch_size
        else:
            loss = self.objective.measure(self.model, self.guide, x, y)
            grads = torch.autograd.grad(loss.surrogate / self.plan.batch_size, self.weights, materialize_grads=True)
            with torch.no_grad():  # in torch 2.9 the zeros of an unused weight require a gradient
                if x.is_cuda:  # one launch for all
                    torch._foreach_copy_(self.grads, [grad.contiguous() for grad in grads])
                else:  # one by one, so that a replay can merge each copy with the cast before it
                    for slot, grad in zip(self.grads, grads, strict=True):
                        slot.copy_(grad)
        count = torch.full_like(loss.kl, x.shape[0])
        self.figures.copy_(torch.stack([loss.negative_elbo, loss.kl, count, loss.surrogate.detach()]))

    def step(self, batch: Batch | Selection | None, number: int) -> None:
        """Take the run's step of this number. With several processes, one's share can be empty."""
        self.kl_weight.fill_(self.plan.kl_weight(number))
        self.optim.schedule(number)
        if batch is None:
            self.buffer.zero_()
        elif isinstance(batch, Selection):
            self._launch(batch.read, (batch.positions,))
        else:
            self._launch(Batch, batch.to(self.buffer.device).tensors())
        if batch is None or not self.whole:
            self._update()

    def _launch(self, read: Callable[..., Batch], inputs: tuple[Tensor, ...]) -> None:
        """Work on the batch `read(*inputs)`: on a GPU by one CUDA graph, once that has proved possible."""

        def work(*inputs: Tensor) -> Callable:
            tensors = read(*inputs).tensors()
            # One row has no batch statistics, so a batch norm uses its running ones.
            with mode(self.norms, False) if len(tensors[0]) == 1 else nullcontext():
                route = self._route(tensors)
                route(*tensors)
            if self.whole:
                self._update()
            return route

        key = (read, *_signature(inputs))
        if key in self.graphs:
            self.graphs[key](work, inputs)
        elif isinstance(route := work(*inputs), Recording) and route.self_contained:
            self.graphs[key] = Graph(beside=self.graphs.values())

    def _route(self, tensors: tuple[Tensor, ...]) -> Callable:
        """The recorded `differentiate` for a batch of a common size, and the plain one for any other."""
        if len(tensors[0]) not in self.sizes:
            return self.differentiate
        key = _signature(tensors)
        if key not in self.recordings:
            kind = Recording if self.buffer.is_cuda else Replay
            self.recordings[key] = kind(self.differentiate, tensors, self.vae.buffers())
        return self.recordings[key]

    def _update(self) -> None:
        """Apply the buffer to the weights and the totals, unless something in it is not finite."""
        self.processes.add(self.buffer)
        norm = torch.dot(self.gradient, self.gradient).sqrt_()
        finite = (norm + self.figures.sum()).abs_() < torch.inf
        self.optim(norm, finite)
        self.figures[3].zero_()
        self.totals += torch.where(finite, self.figures, self.skip)
        self.streak.add_(1).masked_fill_(finite, 0)
        for tensor, kept in self.statistics:
            tensor.copy_(torch.where(finite, tensor, kept, out=kept))


def _signature(tensors: tuple[Tensor, ...]) -> tuple[Any, ...]:
    return tuple((len(tensor), tensor.dtype) for tensor in tensors)
