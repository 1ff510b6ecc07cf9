"""Transfer of a checkpoint's weights to a task model for other classes."""

from collections.abc import Sequence
from typing import Any
from unicodedata import normalize

from caps_plugins.engine.checkpoint import format as schema
from caps_plugins.engine.checkpoint.format import NETWORK_PREFIX
from caps_plugins.models.class_axes import adapt_state_dict


def match_class_names(source_names: Sequence[str], target_names: Sequence[str]) -> list[str]:
    """Return `target_names`, with each name that matches one of `source_names` spelled like it.

    An exact match takes precedence. Otherwise names match without case, if that is unambiguous.
    """

    def fold(name: str) -> str:
        return normalize("NFC", str(name)).casefold()

    spellings: dict[str, list[str]] = {}
    for name in source_names:
        spellings.setdefault(fold(name), []).append(name)
    candidates = (spellings.get(fold(name), []) for name in target_names)
    return [c[0] if len(c) == 1 else name for name, c in zip(target_names, candidates, strict=True)]


def transfer_weights(
    checkpoint: schema.Checkpoint, task: Any, class_names: Sequence[str]
) -> schema.StateDict:
    """Return the weights of `checkpoint`, rearranged for a `task` that predicts `class_names`.

    A class that the checkpoint lacks keeps its current weights in `task`.

    Raises:
        ValueError: If `task.network` has another number of classes, or no `reset_classifier`.
    """
    network = getattr(task, "network", None)
    if network is None or not hasattr(network, "reset_classifier"):
        raise ValueError(
            "load_from has other classes than the data, or another order. To match them by name,"
            " model.network needs timm's `reset_classifier` method."
        )
    if network.num_classes != len(class_names):
        raise ValueError(
            f"The data has {len(class_names)} classes, but model.network has {network.num_classes}."
            " Set model.network.num_classes=None."
        )
    weights = schema.get_complete_state_dict(checkpoint, task)
    source_names = schema.get_class_names(checkpoint) or []
    adapted = adapt_state_dict(
        network,
        {
            k.removeprefix(NETWORK_PREFIX): weights[k]
            for k in weights
            if k.startswith(NETWORK_PREFIX)
        },
        source_names,
        match_class_names(source_names, class_names),
        schema.get_parts_per_class(checkpoint),
    )
    return weights | {NETWORK_PREFIX + key: value for key, value in adapted.items()}
