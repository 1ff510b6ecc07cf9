"""Prediction on files, in three stages: preprocess, forward and postprocess."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import torch

from caps_plugins.checks import check_choice
from caps_plugins.data.file_discovery import walk_files
from caps_plugins.devices import resolve_device
from caps_plugins.engine.checkpoint.loading import TrainedModel
from caps_plugins.engine.configs import ConfigSource
from caps_plugins.engine.tasks.base import BaseTask, InferenceResult
from caps_plugins.engine.tasks.input_pipeline import PreparedSample, is_custom_component

# A batch runs once it has this many files, or this many points or pixels.
_MAX_BATCH_FILES, _MAX_BATCH_ELEMENTS = 32, 2**16


class Prediction(NamedTuple):
    """A model's output for one file.

    Attributes:
        file: The input file.
        label: The name of the class with the highest score.
        score: That class's score.
        scores: Every class's score from 0 to 1, in descending order.
        embedding: `[D]`, the features from which the scores are computed.
        parts: `[P]`, the part of each valid point in file order. `None` for an image, or if parts
            were not requested.
        extras: Task-specific outputs by name.
        in_distribution: Whether the embedding is as close to the training data as those of 95% of
            the validation inputs. `None` if the model has no calibration.
    """

    file: Path
    label: str
    score: float
    scores: dict[str, float]
    embedding: np.ndarray
    parts: np.ndarray | None
    extras: Mapping[str, np.ndarray] = MappingProxyType({})
    in_distribution: bool | None = None


class Failure(NamedTuple):
    """A `file` that has no prediction, and the `error`, whose message names the file."""

    file: Path
    error: Exception


class Predictor:
    """A trained model with its input pipeline. `predictor(path)` returns a `Prediction`.

    Args:
        model: A work directory, a checkpoint, an export or a zoo name.
        up: The point files' up axis, `"x"`, `"y"` or `"z"`. By default that of the training files.
        columns: The column names of headerless point tables, such as `"x y z nx ny nz"`.
        config: The training config. Required only if it uses components that this package does
            not register.
        device: The device that runs the model, or `"auto"` for CUDA if it is available.

    Attributes:
        model: The task, in eval mode.
        classes: The class names, in the order of the model's outputs.
        input: The task's `InputPipeline`.
    """

    def __init__(
        self,
        model: str | Path,
        *,
        up: str | None = None,
        columns: str | None = None,
        config: ConfigSource | None = None,
        device: str | torch.device | None = "cpu",
    ) -> None:
        self.device = resolve_device(device)
        self.trained = TrainedModel.open(model, config)
        task = self.trained.build()
        if not isinstance(task, BaseTask):
            raise ValueError(f"model.type must be a BaseTask subclass, got {type(task).__name__}.")
        self.model: BaseTask = task.to(self.device)
        self.classes = task.class_names
        options = {"up": up, "columns": columns}
        self.input = task.build_input_pipeline(
            self.trained.cfg,
            self.trained.dataset_meta,
            {name: value for name, value in options.items() if value is not None},
        )
        self.input.has_custom_task = any(map(is_custom_component, (task, task.data_preprocessor)))

    def __call__(
        self, path: str | Path, *, parts: bool = True, category: str | None = None
    ) -> Prediction:
        """Return the prediction for one file, or raise ValueError or OSError if it is unusable.

        Args:
            path: A point file or an image.
            parts: Compute the part of each point of a cloud.
            category: For a segmenter, the class whose parts replace those of the predicted class.
        """
        (result,) = self.stream([path], parts=parts, category=category)
        if isinstance(result, Failure):
            raise result.error
        return result

    def prepare(self, path: str | Path) -> Any:
        """Return the file at `path` as the model's input: a PyG `Data`, or uint8 `[C, H, W]`."""
        return self.input.export_sample(self.preprocess(Path(path).expanduser()).sample)

    def find_files(self, paths: Iterable[str | Path]) -> list[Path]:
        """Return `paths` with each directory replaced by its supported files, at any depth."""
        files: list[Path] = []
        for path in (Path(path).expanduser() for path in paths):
            candidates = walk_files(path) if path.is_dir() else ()
            matches = [file for file in candidates if file.suffix.lower() in self.input.suffixes]
            files += matches or [path]  # `stream` reports a directory without matches.
        return files

    def stream(
        self, files: Iterable[str | Path], *, parts: bool = False, category: str | None = None
    ) -> Iterator[Prediction | Failure]:
        """Yield one result per file, in order, with one batch in memory at a time.

        Args:
            files: Point files or images.
            parts: Compute the part of each point of a cloud.
            category: For a segmenter, the class whose parts replace those of the predicted class.
        """
        if category is not None:
            if not self.model.accepts_category:
                raise ValueError(f"--category requires a segmenter, got {self.trained.path}.")
            check_choice("category", category, self.classes)
        for batch in self._iterate_batches(files, parts):
            if isinstance(batch, Failure):
                yield batch
            else:
                paths, samples = zip(*batch, strict=True)
                result = self.forward(samples, parts=parts, category=category)
                yield from self.postprocess(paths, samples, result)

    def preprocess(self, path: Path, *, parts: bool = False) -> PreparedSample:
        """Read and transform `path`. With `parts`, also map its points to those of the sample.

        Raises:
            ValueError, OSError: If the file is unusable. The message names it.
        """
        if path.is_dir():
            raise IsADirectoryError(
                f"{path} is a directory. Pass files, or a directory with files of these types:"
                f" {', '.join(sorted(self.input.suffixes))}."
            )
        try:
            return self.input.prepare(path, parts=parts)
        except ValueError as error:  # Unlike a reader, a transform does not know the path.
            if str(path) in str(error):
                raise
            raise ValueError(f"{path}: {error}") from error
        except (RuntimeError, MemoryError) as error:
            raise ValueError(f"{path} cannot be preprocessed ({error!r}).") from error

    @torch.no_grad()
    def forward(
        self, samples: Sequence[PreparedSample], *, parts: bool = False, category: str | None = None
    ) -> InferenceResult:
        """Run the model on one batch and return its outputs on the CPU.

        Args:
            samples: Results of `preprocess` that can be in one batch.
            parts: Compute per-point outputs.
            category: For a segmenter, the class whose parts replace those of the predicted class.
        """
        batch = self.input.collate([prepared.sample for prepared in samples])
        categories = None
        if category is not None:
            class_index = self.classes.index(category)
            categories = torch.full((len(samples),), class_index, device=self.device)
        batch = self.model.data_preprocessor(batch)
        return self.model.infer(batch, parts=parts, category=categories).cpu()

    def postprocess(
        self, files: Sequence[Path], samples: Sequence[PreparedSample], result: InferenceResult
    ) -> Iterator[Prediction | Failure]:
        """Split a batch's `result` into one prediction for each of `files` and its `samples`."""
        point_offset, calibration = 0, self.model.calibration
        for row, (file, prepared) in enumerate(zip(files, samples, strict=True)):
            extras = {name: tensor[row].numpy().copy() for name, tensor in result.extras.items()}
            parts = None
            if prepared.nearest_indices is not None:
                point_rows = point_offset + prepared.nearest_indices
                parts = None if result.parts is None else result.parts.numpy()[point_rows]
                for name, tensor in result.point_extras.items():
                    extras[name] = tensor.numpy()[point_rows]
            point_offset += prepared.element_count
            scores, embedding = result.scores[row], result.embedding[row]
            if not (scores.isfinite().all() and embedding.isfinite().all()):
                message = f"{file} gives scores that are not finite. Check its scale and the model."
                yield Failure(file, ValueError(message))
                continue
            values, indices = scores.sort(descending=True, stable=True)
            names = [self.classes[index] for index in indices.tolist()]
            ranked_scores = dict(zip(names, values.tolist(), strict=True))
            yield Prediction(
                file,
                label=names[0],
                score=values[0].item(),
                scores=ranked_scores,
                embedding=embedding.numpy().copy(),
                parts=parts,
                extras=self.input.postprocess_extras(prepared, extras),
                in_distribution=calibration and bool(calibration.accepts(embedding[None])),
            )

    def _iterate_batches(
        self, files: Iterable[str | Path], parts: bool
    ) -> Iterator[list[tuple[Path, PreparedSample]] | Failure]:
        """Yield batches of preprocessed files, and failures between them, in input order."""
        batch: list[tuple[Path, PreparedSample]] = []
        for path in (Path(file).expanduser() for file in files):
            try:
                prepared = self.preprocess(path, parts=parts)
            except (ValueError, OSError) as error:
                if batch:
                    yield batch
                batch = []
                yield Failure(path, error)
                continue
            if batch and not self.input.can_batch(batch[0][1].sample, prepared.sample):
                yield batch
                batch = []
            batch.append((path, prepared))
            element_count = sum(item.element_count for _, item in batch)
            if len(batch) == _MAX_BATCH_FILES or element_count >= _MAX_BATCH_ELEMENTS:
                yield batch
                batch = []
        if batch:
            yield batch
