"""One step of stochastic variational inference, which need not wait for the device."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from pyro.infer import ELBO, SVI
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from .. import backends
from ..backends.kernels import fast_products
from ..data import Batch, Selection
from ..inference.tracer import Tracer
from ..limits import integer
from ..parts.past import take_back
from ..runtime import cpu_by_default, first_tensor, keeps_statistics, mode, on_its_device, running, turn
from .objectives import Objective, PriorObjective, StockObjective
from .optimizer import AdamW, UserOptimizer
from .plan import Plan, may_record
from .processes import Processes
from .request import Request
from .schedule import Schedule

#: What each step measures, after the gradients in the same buffer. The objective's named losses come before the last.
FIGURES = ("negative_elbo", "kl", "measured", "objective", "rows", "skipped")


class Trainer(SVI):
    """The `SVI` that `fit` drives, and that [`VAE.trainer`][pyro_vae.VAE.trainer] gives for a loop of your own.

    Its gradients and figures lie in one buffer, so that one call sums, checks or shares them.
    """

    def __init__(self, tracer: Tracer, plan: Plan, request: Request, processes: Processes):
        self.tracer, self.plan, self.processes = tracer, plan, processes
        self.vae = vae = tracer.model
        self.weights = self._trainable()
        if not self.weights:
            raise ValueError(f"the {plan.only or 'model'} has no weights to train")
        anchor = first_tensor(vae)
        self.number = 0  # of the next step in the run
        self.schedule = Schedule(plan, request)
        self.kl_weight = anchor.new_full((), self.schedule.kl_weight(0))
        self.objective: Objective
        if plan.only and not (vae.overrides_statement() or vae.config.stepwise):
            self.objective = PriorObjective(tracer, self.kl_weight)
        elif isinstance(request.objective, ELBO):
            self.objective = StockObjective(tracer, self.kl_weight, request.objective)
        else:
            self.objective = Objective(
                tracer,
                self.kl_weight,
                plan.draws,
                plan.objective == "iwae",
                plan.free_bits,
                plan.hiding,
                request.penalty,
            )

        self.losses = [name for name in self.objective.names() if plan.only in (None, name)]
        self.names = (*FIGURES[:-1], *self.losses, FIGURES[-1])

        counts = [weight.numel() for weight in self.weights]
        self.buffer = anchor.new_zeros(sum(counts) + len(self.names))
        self.gradient, self.figures = self.buffer.split([sum(counts), len(self.names)])
        # A fused optimizer takes it for granted that a gradient is laid out like its parameter.
        self.grads = [
            flat.as_strided(weight.shape, torch.empty_like(weight, device="meta").stride())
            for weight, flat in zip(self.weights, self.gradient.split(counts), strict=True)
        ]
        given = request.optimizer
        optimizer = AdamW(vae, self.weights, self.grads, plan) if given is None else UserOptimizer(given, self.weights)
        super().__init__(vae.model, vae.guide, optimizer, self.objective)

        self.totals = torch.zeros_like(self.figures, dtype=torch.float32 if anchor.is_mps else torch.float64)
        self.one_skip = self.totals.new_tensor([name == "skipped" for name in self.names])
        self.before_skip = self.totals.new_zeros(())  # how many steps in `totals` came before the first skipped one
        self.streak = anchor.new_zeros(())  # how many steps in a row have been skipped
        # A batch norm learns in the forward pass, before anyone knows whether that was finite.
        self.norms = nn.ModuleList()
        self.statistics: list[tuple[Tensor, Tensor]] = []
        # An exchange between processes and a caller's optimizer are Python, so a back end cannot launch them.
        self.launches_update = processes.size == 1 and given is None
        self.backend = backends.choose(anchor.device, self._state, plan.compiled)
        self.readers: dict[Callable, Callable[[Tensor], None]] = {}
        self.snapshot: list[Any] = []  # what the back end's recordings take for granted
        self.snapshot_step = -2
        self.prepared = False

    @cpu_by_default
    def step(self, x: Any, y: Any = None, *, wait: bool = True) -> float | None:
        """Take a gradient step on a batch, and return the objective's loss before it, summed over the rows.

        Args:
            x: The rows.
            y: Their labels or contexts, for a conditional model.
            wait: If false, return None, and so spare a GPU the wait for the number.
        """
        with turn:
            if self.prepared:
                self._step(x, y)
            else:
                batch = self._checked(x, y)
                if self.schedule.ends and self.number >= self.schedule.total:
                    raise ValueError(
                        f"the {self.plan.epochs} epochs of {self.plan.steps} steps are over, and so is the schedule: "
                        "give the trainer your loop's epochs and batch_size, or leave epochs out"
                    )
                with self.stepping():
                    self._step(*batch)
            return float(self.figures[FIGURES.index("objective")]) if wait else None

    @cpu_by_default
    def evaluate_loss(self, x: Any, y: Any = None, *, elbo_draws: int | None = None) -> float:
        """The loss of a batch as `step` would return it, in eval mode and with no change to the weights.

        Args:
            x: The rows.
            y: Their labels or contexts, for a conditional model.
            elbo_draws: Give the loss that a `History` reports instead, from this many draws, whatever the objective.
        """
        batch = self._checked(x, y).to(self.buffer.device)
        with running(self.vae), on_its_device(self.vae), fast_products():
            if elbo_draws is None:
                return super().evaluate_loss(*batch)
            plain = Objective(self.tracer, self.kl_weight, integer("elbo_draws", elbo_draws))
            return float(plain.measure(self.model, self.guide, *batch).negative_elbo)

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """Prepare once for many steps. Inside, `step` takes batches that are checked already, as `Rows` give them."""
        vae = self.vae
        with running(vae, training=True, bf16=self.plan.bf16), mode(nn.ModuleList(self._resting()), False):
            self._catch_up()
            for kind, part in vae.parts.items():
                if self.plan.only in (None, kind):
                    take_back(part)
            self.prepared = True
            try:
                yield
            finally:
                self.prepared = False

    def renewed(self) -> Trainer:
        """This trainer or, if the model now has other weights, a new one for those."""
        if self._has_same_weights():
            return self
        return Trainer(Tracer(self.vae), self.plan, self.schedule.request, self.processes)

    def read_totals(self) -> dict[str, float]:
        """The sums of the figures over the steps since `reset_totals`."""
        return dict(zip(self.names, self.totals.tolist(), strict=True))

    def reset_totals(self) -> None:
        self.totals.zero_()
        self.before_skip.zero_()

    def _checked(self, x: Any, y: Any) -> Batch:
        rows = self.tracer.open(x if y is None else (x, y))
        batch = rows.head(len(rows))
        if batch.y is not None:
            rows.schema.check_conditions(batch.y)
        return batch

    def _trainable(self) -> list[nn.Parameter]:
        return [
            weight for weight in (self.vae.prior if self.plan.only else self.vae).parameters() if weight.requires_grad
        ]

    def _has_same_weights(self) -> bool:
        return list(map(id, self._trainable())) == list(map(id, self.weights))

    def _state(self) -> list[Tensor]:
        """What a recorded function changes, beside the buffer."""
        if not self.plan.compiled or not self.launches_update:
            return list(self.vae.buffers())
        counts = [self.totals, self.before_skip, self.streak, *(kept for _, kept in self.statistics)]
        return [*self.vae.buffers(), *self.weights, *tree_leaves(self.optim.get_state()), *counts]

    def _resting(self) -> list[nn.Module]:
        return [module for module in self.vae.children() if self.plan.only and module is not self.vae.prior]

    def _catch_up(self) -> None:
        """Point each `grad` at the buffer, and notice what was changed between steps."""
        if not self._has_same_weights():
            raise ValueError("a callback froze, added or replaced weights: do that between two calls of fit")
        for weight, grad in zip(self.weights, self.grads, strict=True):
            weight.grad = grad
        snapshot, records = self.vae.snapshot(), may_record(self.vae, self.schedule.request)
        if snapshot != self.snapshot:
            records &= self.number != self.snapshot_step + 1  # or a model that keeps changing is recorded each time
            self.snapshot, self.snapshot_step = snapshot, self.number
            self.backend.forget()
            self.norms = nn.ModuleList(filter(keeps_statistics, self.vae.modules()))
            self.statistics = [(tensor, tensor.clone()) for tensor in self.norms.buffers()]
        if not records:
            self.backend.forget()
        sizes = self.plan.captured_sizes() if records else []
        self.backend.sizes = {len(range(size)[self.processes.share]) for size in sizes}
        for tensor, kept in self.statistics:
            kept.copy_(tensor)

    def _step(self, x: Tensor | Selection | None, y: Tensor | None) -> None:
        """`x` is None where this process has no share of the batch."""
        self.kl_weight.fill_(self.schedule.kl_weight(self.number))
        if isinstance(self.optim, AdamW):
            self.optim.set_lr(self.schedule.lr(self.number))
        self.number += 1
        if x is None:
            self.buffer.zero_()
        elif isinstance(x, Selection) and self._compiles_reading(x.positions):
            with on_its_device(self.vae):
                self.backend.compute(self._step_at(x.read), x.positions)
        elif isinstance(x, Selection):
            self.backend.launch(partial(self._work, x.read), x.positions, key=x.read)
        else:
            self.backend.launch(partial(self._work, Batch), *Batch(x, y).to(self.buffer.device).tensors(), key=Batch)
        if x is None or not self.launches_update:
            self._update()

    def _is_fused(self, rows: int) -> bool:
        """Whether the step on so many rows is compiled whole, with its update."""
        return self.launches_update and self.backend.fuses(rows)

    def _compiles_reading(self, positions: Tensor) -> bool:
        """A prior that trains alone has other rows in each epoch, and would be compiled for each."""
        return self._is_fused(len(positions)) and positions.is_cpu and len(positions) > 1 and not self.plan.only

    def _step_at(self, read: Callable[[Tensor], Batch]) -> Callable[[Tensor], None]:
        """`_whole_step` on the rows at some positions. It is the same function each time, as a back end needs."""
        return self.readers.setdefault(read, lambda positions: self._whole_step(*read(positions).tensors()))

    def _work(self, read: Callable[..., Batch], *inputs: Tensor) -> None:
        tensors = read(*inputs).tensors()
        whole = self._is_fused(len(tensors[0]))
        # One row has no batch statistics, so a batch norm uses its running ones.
        with mode(self.norms, False) if len(tensors[0]) == 1 else nullcontext(), on_its_device(self.vae):
            self.backend.compute(self._whole_step if whole else self._differentiate, *tensors)
        if self.launches_update and not whole:
            self._update()

    def _gradients(self, x: Tensor, y: Tensor | None) -> Sequence[Tensor]:
        """Fill in the figures, and give the gradients. Every row weighs the same, also in a short last batch."""
        grads: Sequence[Tensor] = self.grads
        if isinstance(self.objective, StockObjective):
            self.gradient.zero_()
            loss = self.objective.measure(self.model, self.guide, x, y)
            self.gradient /= self.plan.batch_size
        else:
            loss = self.objective.measure(self.model, self.guide, x, y)
            grads = torch.autograd.grad(loss.surrogate / self.plan.batch_size, self.weights, materialize_grads=True)
        rows, zero = (torch.full_like(loss.kl, count) for count in (x.shape[0], 0))
        figures = loss.negative_elbo, loss.kl, loss.measured, loss.surrogate.detach(), rows
        self.figures.copy_(torch.stack([*figures, *(loss.named.get(name, zero) for name in self.losses), zero]))
        return grads

    def _differentiate(self, x: Tensor, y: Tensor | None = None) -> None:
        """Fill the buffer."""
        grads = self._gradients(x, y)
        if grads is self.grads:
            return
        with torch.no_grad():  # the zeros of an unused weight may require a gradient
            if x.is_cuda:  # one launch for all
                torch._foreach_copy_(self.grads, [grad.contiguous() for grad in grads])
            else:  # one by one, so that a replay can merge each copy with the cast before it
                for slot, grad in zip(self.grads, grads, strict=True):
                    slot.copy_(grad)

    def _update(self) -> None:
        """Apply the buffer."""
        self.processes.add(self.buffer)
        self._apply(self.optim, torch.dot(self.gradient, self.gradient))

    def _whole_step(self, x: Tensor, y: Tensor | None = None) -> None:
        """`_differentiate` and `_update` for a compiler, which is faster without the detour through the buffer."""
        grads = [grad.detach() for grad in self._gradients(x, y)]
        squares = torch.stack([grad.square().sum() for grad in grads]).sum()
        self._apply(partial(self.optim.spelled_out, grads), squares)

    def _apply(self, optimize: Callable[[Tensor, Tensor], None], squared_norm: Tensor) -> None:
        """Change the weights and the totals, unless the gradient or a figure is not finite."""
        norm = squared_norm.sqrt_()
        finite = (norm + self.figures.sum()).abs_() < torch.inf
        optimize(norm, finite)
        self.totals += torch.where(finite, self.figures, self.one_skip)
        self.before_skip += self.totals[-1] == 0
        self.streak.add_(1).masked_fill_(finite, 0)
        for tensor, kept in self.statistics:
            tensor.copy_(kept.copy_(torch.where(finite, tensor, kept)))
