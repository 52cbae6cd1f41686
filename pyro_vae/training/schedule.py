"""The learning rate and the weight of the KL term at each step of a run."""

import math

from .plan import CONSTANT, Plan
from .request import Request, value_at


class Schedule:
    """Steps are counted from 0."""

    def __init__(self, plan: Plan, request: Request):
        self.plan, self.request, self.total = plan, request, plan.epochs * plan.steps
        #: Whether it says nothing of steps after the plan's last.
        self.ends = plan.schedule not in (None, CONSTANT) or callable(request.beta)

    def kl_weight(self, step: int) -> float:
        beta, plan = self.request.beta, self.plan
        if callable(beta):
            return value_at("beta", beta, step / self.total)
        return beta * min(1.0, (step + 1) / (plan.warmup * plan.steps)) if plan.warmup else float(beta)

    def lr(self, step: int) -> float:
        """That of the default optimizer."""
        if callable(self.request.lr):
            return value_at("lr", self.request.lr, step / self.total)
        assert isinstance(self.plan.lr, float)
        rise = (step + 1) / math.ceil(min(100, self.total / 20))
        return self.plan.lr * max(0.0, min(rise, 1 if self.plan.schedule == CONSTANT else 1 - step / self.total))
