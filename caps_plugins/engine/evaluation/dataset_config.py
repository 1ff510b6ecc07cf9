"""The config of a trained model's test dataset."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from caps_plugins.data import add_dataset_meta
from caps_plugins.engine.checkpoint.loading import TrainedModel
from caps_plugins.engine.configs import apply_overrides
from caps_plugins.registry import DATASETS


def configure_test_dataset(
    trained: TrainedModel, data: str | Path | None, options: Mapping[str, Any] | None = None
) -> None:
    """Update `trained.cfg` in place, so that its test dataset follows the run's recorded split.

    Args:
        trained: The model, whose `dataset_meta` has the split record and the images' bit depth.
        data: The dataset's directory, or `None` for the one used in training.
        options: Config overrides by dotted key.
    """
    apply_overrides(trained.cfg, data=data, options=options)
    dataloader = trained.cfg.get("test_dataloader")
    if not (dataloader and trained.cfg.get("test_evaluator")):
        raise ValueError(
            f"The config of {trained.path} needs test_dataloader and test_evaluator. Pass a config"
            " that has both with --config."
        )
    dataset = dataloader["dataset"]
    DATASETS.check_type(dataset)
    name = dataset["type"]
    dataset_type = DATASETS.get(name) if isinstance(name, str) else name
    if dataset_type is not None:  # Otherwise mmengine reports the unknown type.
        dataloader["dataset"] = add_dataset_meta(dataset, dataset_type, trained.dataset_meta)
