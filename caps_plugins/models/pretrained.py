"""The zoo's networks as standalone modules, without mmengine."""

import json
from collections.abc import Sequence
from importlib import import_module

from safetensors.torch import load_file
from torch import nn

from caps_plugins import zoo


def create_model(
    name: str,
    pretrained: bool = False,
    *,
    num_classes: int | None = None,
    parts_per_class: Sequence[int] | None = None,
) -> nn.Module:
    """Create the network of a zoo entry.

    The network expects inputs as the entry's test pipeline produces them.

    Args:
        name: An entry of `zoo.list_models()`.
        pretrained: Load the entry's weights and return the network in eval mode.
        num_classes: For a classifier. As in timm, a count other than the entry's replaces the
            classifier with a newly initialized one.
        parts_per_class: The equivalent for a part segmenter: the part count of each category.

    Returns:
        The network. Its `classes` attribute lists the entry's class names, or is `None` if the
        classifier was replaced.
    """
    directory = zoo.get_directory(name)
    stored = json.loads((directory / "config.json").read_bytes())["caps_plugins"]
    options = stored["config"]["model"]["network"]
    requested = {"num_classes": num_classes, "parts_per_class": parts_per_class}
    argument = "parts_per_class" if "parts_per_class" in options else "num_classes"
    size = requested.pop(argument)
    for unsupported, value in requested.items():
        if value is not None:
            raise ValueError(f"{name} takes {argument}, got {unsupported}={value}.")

    network = getattr(import_module("caps_plugins"), options.pop("type"))(**options)
    if pretrained:
        network.load_state_dict(load_file(directory / "model.safetensors"))
    class_names = stored["dataset_meta"]["classes"]
    size = list(size) if isinstance(size, Sequence) else size
    if size not in (None, options[argument]):
        network.reset_classifier(size)
        class_names = None
    network.classes = class_names
    return network.train(not pretrained)
