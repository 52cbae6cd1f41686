"""What is known of how a part came by its scales and weights. Each entry is a fact that was noted when it happened."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from .. import files

PROVISIONAL = -1  #: stands for the rows of scales that `from_data` set, which the first `fit` sets again
TRIAL = 32  #: a fit on no more rows than this may be only a trial
TRAINED = 10**9  #: stands for the rows of a part whose weights came from elsewhere, and suit whatever scales it has


@dataclass
class Past:
    """It lies on the part, so that it goes along into another VAE, and into the part's state dict.

    Attributes:
        rows: How many rows its scales came from, or 0 if it has seen none.
        lent: The checksum of its weights when `model` or `guide` first put them into Pyro's parameter store, since the
            library last trained them. No checksum equals the empty one, which says that they are known to have changed.
        built: The checksum of its first weights, if the library built it.
    """

    rows: int = 0
    lent: str | None = None
    built: str | None = None


def past_of(part: nn.Module) -> Past:
    if "_past" not in vars(part):
        vars(part)["_past"] = Past()
        part.register_state_dict_post_hook(_save)
        part.register_load_state_dict_pre_hook(_load)
    return vars(part)["_past"]


def note_built(part: nn.Module) -> None:
    past_of(part).built = _checksum(part)


def is_as_built(part: nn.Module) -> bool:
    """Whether its weights are still the random ones, which nobody has set, trained or frozen."""
    return past_of(part).built == _checksum(part) and all(weight.requires_grad for weight in part.parameters())


def lend(part: nn.Module) -> None:
    """Note that stock Pyro has the part's weights, and may train them."""
    # Under `torch.func` they are stand-ins, which have no values to read.
    if (past := past_of(part)).lent is None and all(isinstance(weight, nn.Parameter) for weight in part.parameters()):
        past.lent = _checksum(part)


def trained_by_pyro(part: nn.Module) -> bool:
    """Whether its weights have changed in Pyro's hands, which know only its density."""
    return (lent := past_of(part).lent) is not None and lent != _checksum(part)


def is_untrained(part: nn.Module) -> bool:
    """Whether neither the library nor stock Pyro has trained it."""
    return past_of(part).rows <= 0 and not trained_by_pyro(part)


def take_back(part: nn.Module) -> None:
    """Note that the library trains the part again."""
    past = past_of(part)
    if past.rows <= TRIAL and trained_by_pyro(part):
        past.rows = TRAINED
    past.lent = None


def describe(part: nn.Module) -> dict[str, Any]:
    """The part's past as JSON, from which `recall` sets it again."""
    past = past_of(part)
    built = {"built": past.built} if past.built and past.rows <= 0 else {}
    return {"rows": past.rows, "trained_by_pyro": trained_by_pyro(part), **built}


def recall(part: nn.Module, described: dict[str, Any]) -> None:
    past = past_of(part)
    past.rows, past.lent = int(described["rows"]), "" if described["trained_by_pyro"] else None
    past.built = described.get("built")


def _checksum(part: nn.Module) -> str:
    # In float32, so that a cast to float64 changes nothing.
    return files.checksum(
        {name: weight.detach().float() for name, weight in part.named_parameters() if not weight.is_meta}
    )


def _save(part: nn.Module, state: dict, prefix: str, metadata: dict) -> None:
    metadata["_past"] = describe(part)


def _load(part: nn.Module, state: dict, prefix: str, metadata: dict, *_: Any) -> None:
    if any(name.startswith(prefix) for name in state):
        recall(part, metadata.get("_past", {"rows": TRAINED, "trained_by_pyro": False}))
