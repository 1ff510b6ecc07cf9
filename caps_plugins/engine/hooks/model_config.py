"""The values of a model config that come from the data and from a timm backbone."""

from collections.abc import Mapping
from copy import deepcopy
from statistics import fmean
from typing import Any

from caps_plugins.registry import is_timm_model


def get_dataset_classes(dataset: Any) -> list[str] | None:
    """Return the class names in `dataset.metainfo`, if it has any."""
    class_names = getattr(dataset, "metainfo", {}).get("classes")
    return None if class_names is None else list(class_names)


def get_timm_data_config(network_cfg: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return the input size, `mean`, `std` and cropping that the config's timm model expects.

    Returns:
        The result of `timm.data.resolve_data_config`, or `None` if neither the `type` nor the
        `backbone` of `network_cfg` is a timm name.
    """
    name = network_cfg.get("backbone", network_cfg.get("type"))
    has_source = isinstance(name, str) and ":" in name and "backbone" in network_cfg
    if not (has_source or is_timm_model(name)):
        return None
    import timm
    from timm.data import resolve_data_config

    if has_source:  # `hf-hub:` and `local-dir:` models keep their config beside their weights.
        pretrained_cfg: Any = timm.create_model(name).pretrained_cfg
    else:
        registered = timm.get_pretrained_cfg(name)
        pretrained_cfg = registered.to_dict() if registered else {}
    return resolve_data_config({}, pretrained_cfg={"input_size": (3, 224, 224), **pretrained_cfg})


def fill_unset_values(cfg: Any, values: Mapping[str, Any]) -> None:
    """Replace each `None` in the nested `cfg` with the entry of `values` at its key, in place."""
    for key in cfg.keys() & values.keys():
        if cfg[key] is None:
            cfg[key] = deepcopy(values[key])
        elif isinstance(cfg[key], Mapping) and isinstance(values[key], Mapping):
            fill_unset_values(cfg[key], values[key])


def resolve_model_config(model_cfg: Any, dataset: Any) -> Any:
    """Return a copy of `model_cfg` with the values that it leaves open.

    `network.num_classes=None` becomes the number of classes of `dataset`, which may be `None`.
    Another `None` takes the value at the same key in the `model_values` of its `metainfo`. An
    image preprocessor without `mean` and `std` gets those of the network's timm model.

    Raises:
        ValueError: If `network.num_classes` is a different number.
    """
    model_cfg, class_names = deepcopy(model_cfg), get_dataset_classes(dataset)
    fill_unset_values(model_cfg, getattr(dataset, "metainfo", {}).get("model_values", {}))
    network = model_cfg.get("network")
    if not isinstance(network, Mapping):
        return model_cfg
    if class_names and "num_classes" in network:
        if network["num_classes"] not in (None, len(class_names)):
            raise ValueError(
                f"The config is for {network['num_classes']} classes, but the data has"
                f" {len(class_names)}. Check --data, or set model.network.num_classes=None."
            )
        model_cfg["network"]["num_classes"] = len(class_names)
    preprocessor = model_cfg.get("data_preprocessor") or {"type": "caps_plugins.ImagePreprocessor"}
    if not {"mean", "std"} & preprocessor.keys() and (data_config := get_timm_data_config(network)):
        statistics = {key: list(data_config[key]) for key in ("mean", "std")}
        if network.get("in_chans", len(statistics["mean"])) != len(statistics["mean"]):
            statistics = {key: [fmean(values)] for key, values in statistics.items()}
        model_cfg["data_preprocessor"] = {**preprocessor, **statistics}
    return model_cfg
