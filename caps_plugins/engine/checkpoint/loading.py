"""Loading of a trained model from a checkpoint, a work directory, an export or the zoo."""

from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

from mmengine.config import Config
from torch import nn

from caps_plugins import zoo
from caps_plugins.engine.checkpoint.embedded_config import load_embedded_config
from caps_plugins.engine.checkpoint.export_format import EXPORT_CONFIG, EXPORT_WEIGHTS, read_export
from caps_plugins.engine.checkpoint.format import (
    BEST_CHECKPOINT,
    Checkpoint,
    get_calibration,
    get_class_names,
    get_dataset_meta,
    list_epoch_checkpoints,
    load_weights,
)
from caps_plugins.engine.checkpoint.reader import read_checkpoint
from caps_plugins.engine.configs import ConfigSource
from caps_plugins.engine.tasks.calibration import Calibration
from caps_plugins.registry import MODELS


class TrainedModel(NamedTuple):
    """A checkpoint or an export that has been read.

    Attributes:
        path: The checkpoint file or the export directory.
        checkpoint: Its contents. Read them with the accessors in `checkpoint.format`.
        cfg: A config with `model`, `test_dataloader` and `test_evaluator` that is safe to build.
    """

    path: Path
    checkpoint: Checkpoint
    cfg: Config

    @staticmethod
    def open(model: str | Path, config: ConfigSource | None = None) -> "TrainedModel":
        """Read `model`: a checkpoint, a work directory, an export or a zoo name.

        `config` replaces the embedded config, for a run that used unregistered components.
        """
        path = find_model(model)
        checkpoint = read_model(path)
        return TrainedModel(path, checkpoint, load_embedded_config(checkpoint, path, config))

    @property
    def dataset_meta(self) -> dict[str, Any]:
        """The training dataset's `metainfo`: its classes and its read options."""
        return get_dataset_meta(self.checkpoint)

    def build(self) -> Any:
        """Build the task model with the stored weights, on the CPU and in eval mode."""
        model = MODELS.build(self.cfg.model)
        load_weights(model, self.checkpoint, self.path)
        model.classes = get_class_names(self.checkpoint)
        if (stored := get_calibration(self.checkpoint)) is not None:
            model.calibration = Calibration.deserialize(stored)
        return model.eval()


def find_model(model: str | Path) -> Path:
    """Return the checkpoint file or export directory that `model` names.

    A work directory resolves to its best checkpoint, or else its last. A path that contains a
    model takes precedence over a zoo entry with the same name.

    Raises:
        FileNotFoundError: If `model` is neither.
    """
    path = Path(model).expanduser()
    if path.name in (EXPORT_CONFIG, EXPORT_WEIGHTS) and path.is_file():
        return path.parent
    newest_first = reversed(list_epoch_checkpoints(path).values())
    for candidate in (path, path / BEST_CHECKPOINT, *newest_first):
        if candidate.is_file():
            return candidate
    if (path / EXPORT_CONFIG).is_file() or (path / EXPORT_WEIGHTS).is_file():
        return path
    if str(model) in zoo.list_models():
        return zoo.get_directory(str(model))
    problem = "contains no checkpoint" if path.is_dir() else "does not exist"
    close_matches = get_close_matches(str(model), zoo.list_models(), n=1)
    hint = "".join(f" Did you mean {name!r}?" for name in close_matches)
    raise FileNotFoundError(
        f"{path} {problem}. Pass a work directory of `caps train`, a .pth file, an export, or a"
        f" zoo name from `caps list`.{hint}"
    )


def read_model(path: Path) -> Checkpoint:
    """Read the checkpoint file or export directory `path` as a checkpoint."""
    return read_export(path) if path.is_dir() else read_checkpoint(path)


def load_model(model: str | Path, *, config: ConfigSource | None = None) -> nn.Module:
    """Load a trained task model onto the CPU, in eval mode.

    Args:
        model: A checkpoint, an export, a zoo name, or a work directory, which resolves to its
            best checkpoint on validation data.
        config: The training config. Needed only if the run used unregistered components.

    Returns:
        The task model. Its `network` is the plain module, and `classes` has the class names.
    """
    return TrainedModel.open(model, config).build()
