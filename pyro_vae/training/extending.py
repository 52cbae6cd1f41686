"""Teaching a trained model new classes or batches, so that nothing that it knew changes."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from ..data.labels import names_in, text_of
from ..data.opening import is_pair
from ..inference.tracer import Tracer
from ..model import Model
from ..parts.past import is_untrained
from ..runtime import first_tensor

STEPS, BATCH_SIZE, RATE = 300, 64, 0.05


@contextmanager
def extension(model: Model, data: Any) -> Iterator[dict[str, Any]]:
    """Give the model weights for what is new in the data. Inside, only those learn. It yields arguments for `fit`."""
    if any(map(is_untrained, model.parts.values())):
        raise ValueError("extend adds to a trained model: call fit first")
    old, learning = model.schema, [weight for weight in model.parameters() if weight.requires_grad]
    x, y = data if is_pair(data) else (data, None)
    found: dict[str, Any] = {"layout": old.layout, "classes": old.class_names or old.classes, "context": old.context}
    found |= old.domain.extended(x)
    labels = names_in(y) if y is not None and old.classes and not old.context else []
    if old.class_names:
        known = set(map(text_of, found["classes"]))
        found["classes"] = [*found["classes"], *(label for label in labels if text_of(label) not in known)]
    elif labels:
        found["classes"] = max(old.classes, int(old.y_array(labels).max()) + 1)
    count = len(found["classes"]) if old.class_names else found["classes"]
    untrained = [label for label in old.unseen_labels if text_of(old.label(label)) in map(text_of, labels)]
    if not untrained and (count, found["context"]) == (old.classes, old.context):
        raise ValueError(
            "extend found no class or batch in this data that the model lacks. It must have been built with classes "
            "or a batch, and new labels come in a pair (x, y)"
        )
    model.schema = replace(old, layout=found["layout"])
    model.add_conditions(found["classes"], found["context"], [*untrained, *range(old.classes, count)])
    # A new class is taken for as common as any: the new rows do not tell how it stands to the old ones.
    shares = [share or 1 / count for share in old.shares().tolist() + [0] * (count - old.classes)] if count else []
    unseen = tuple(label for label in old.unseen_labels if label not in untrained)
    schema = model.schema = replace(model.schema, label_shares=tuple(shares), unseen_labels=unseen)
    rows = len(Tracer(model).open(data).check())
    for weight in learning:
        weight.requires_grad_(False)
    epochs = math.ceil(STEPS / math.ceil(rows / BATCH_SIZE))
    yield {"epochs": epochs, "batch_size": BATCH_SIZE, "lr": RATE, "warmup": 0, "device": first_tensor(model).device}
    model.schema = schema
    for weight in learning:
        weight.requires_grad_(True)
