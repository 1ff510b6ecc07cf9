"""The interface through which training, evaluation, prediction and export use a model."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple

import torch
from mmengine.config import Config
from mmengine.model import BaseModel
from torch import Tensor, nn

from caps_plugins.engine.tasks.calibration import Calibration
from caps_plugins.engine.tasks.input_pipeline import InputPipeline, PreparedSample
from caps_plugins.engine.tasks.onnx_graphs import OnnxGraph
from caps_plugins.registry import MODELS

ModuleSource = dict | nn.Module
FileWriter = Callable[[Path], None]
MODES = ("tensor", "loss", "predict")


class InferenceResult(NamedTuple):
    """The output of `BaseTask.infer` for `B` samples that have `T` points in total.

    Attributes:
        scores: `[B, K]` class scores from 0 to 1.
        embedding: `[B, D]`, the features from which the scores are computed.
        parts: `[T]`, the part index of each point, or `None`.
        extras: Task-specific `[B, ...]` outputs by name. They reach `Prediction.extras` and every
            output format of `caps predict`.
        point_extras: Task-specific `[T, ...]` outputs by name. Like `parts`, they are mapped to
            the points of the file and reported only when parts are requested.
    """

    scores: Tensor
    embedding: Tensor
    parts: Tensor | None = None
    extras: Mapping[str, Tensor] = MappingProxyType({})
    point_extras: Mapping[str, Tensor] = MappingProxyType({})

    def cpu(self) -> "InferenceResult":
        """Return the result with every tensor on the CPU."""
        return InferenceResult(
            self.scores.cpu(),
            self.embedding.cpu(),
            None if self.parts is None else self.parts.cpu(),
            {name: tensor.cpu() for name, tensor in self.extras.items()},
            {name: tensor.cpu() for name, tensor in self.point_extras.items()},
        )


class BaseTask(BaseModel):
    """A network with everything that the commands need to train and use it.

    A subclass of `ImageTask` or `PointCloudTask` implements only `forward` and `infer`. `forward`
    takes the preprocessor's output as keyword arguments, and a `mode`:

    - `"loss"` returns a dict of scalar losses. It can be captured in a CUDA graph, so it must
      not read a tensor's value on the host or create a tensor from host data.
    - `"predict"` returns one dict per sample for the metrics (see `make_class_results`).
    - `"tensor"` returns the network's output.

    Args:
        network: The network or its config. It must have a `num_classes` attribute.
        data_preprocessor: The module that moves a batch to the device, or its config.
        init_cfg: mmengine's weight initialization config.

    Attributes:
        modality: The input type, such as `"image"` or `"point_cloud"`.
        figure_suffixes: The file types that `visualize` writes.
        accepts_category: Whether `infer` uses its `category` argument.
        has_embedding: Whether `infer` returns a nonempty embedding, which calibration needs.
        classes: The class names from the checkpoint, or `None` if they are unknown.
        calibration: The checkpoint's test for `in_distribution`, or `None` if it has none.
    """

    modality: ClassVar[str]
    figure_suffixes: ClassVar[tuple[str, ...]]
    accepts_category: ClassVar[bool] = False
    has_embedding: ClassVar[bool] = True

    def __init__(
        self, network: ModuleSource, data_preprocessor: ModuleSource, init_cfg: dict | None = None
    ) -> None:
        super().__init__(build_module(data_preprocessor), init_cfg)
        self.network = build_module(network)
        self.classes: list[str] | None = None
        self.calibration: Calibration | None = None

    @property
    def class_names(self) -> list[str]:
        """`classes`, or the class indices as strings if the names are unknown."""
        return self.classes or [str(index) for index in range(self.network.num_classes)]

    @abstractmethod
    def build_input_pipeline(
        self, config: Config, dataset_meta: Mapping[str, Any], read_options: Mapping[str, Any]
    ) -> InputPipeline:
        """Return the pipeline that converts a file to a sample.

        Args:
            config: The model's config, with `model` and `test_dataloader`.
            dataset_meta: The training dataset's `metainfo`, as stored in the checkpoint.
            read_options: The reader options that the user set, such as `up` and `columns`.
        """

    @abstractmethod
    def infer(
        self, batch: Mapping[str, Any], *, parts: bool = False, category: Tensor | None = None
    ) -> InferenceResult:
        """Run the network on unlabeled samples.

        Args:
            batch: The output of `data_preprocessor`.
            parts: Whether per-point outputs are required. Tasks without points ignore it.
            category: `[B]` class indices that replace the predicted ones when selecting parts.
        """

    @abstractmethod
    def visualize(
        self, file: Path, pipeline: Any, prepared: PreparedSample, result: InferenceResult
    ) -> dict[str, FileWriter]:
        """Return a function that writes each file type in `figure_suffixes`, by suffix.

        Args:
            file: The input file.
            pipeline: The result of `build_input_pipeline`.
            prepared: The file's sample, prepared with `parts=True`.
            result: The output of `infer` for that one sample, on the CPU.
        """

    @abstractmethod
    def build_onnx_graph(self, pipeline: Any) -> OnnxGraph:
        """Return the module to export as ONNX, given the result of `build_input_pipeline`."""

    def count_confusions(self, result: Mapping[str, Any]) -> Counter[tuple[int, int]]:
        """Count the (target, predicted) pairs in one sample's `"predict"` result."""
        return Counter([(result["target"], result["predicted"])])

    def get_confusion_names(self, dataset_meta: Mapping[str, Any]) -> list[str]:
        """Return the names of the indices in `count_confusions`, given the dataset's `metainfo`."""
        return self.class_names


def build_module(source: ModuleSource) -> Any:
    """Return `source` if it is a module, and otherwise build it from the `MODELS` registry."""
    return source if isinstance(source, nn.Module) else MODELS.build(source)


def select_top_class(scores: Tensor) -> Tensor:
    """Return the argmax of `[B, K]` scores, or -1 for a row with NaN."""
    return torch.where(scores.isnan().any(dim=1), -1, scores.argmax(dim=1))


def make_class_results(scores: Tensor, target: Tensor, **columns: Tensor) -> list[dict[str, Any]]:
    """Return one dict per sample, because mmengine truncates results to the dataset's length.

    Args:
        scores: `[B, K]` scores or logits.
        target: `[B]` class indices.
        **columns: Further `[B]` values to include.

    Returns:
        Dicts with `predicted`, `target`, `target_rank` (0 if the target has the top score) and
        the keys of `columns`.
    """
    ranking = scores.argsort(dim=1, descending=True, stable=True)
    columns |= {
        "predicted": select_top_class(scores),
        "target": target,
        "target_rank": (ranking != target[:, None]).cumprod(dim=1).sum(dim=1),
    }
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in rows]
