"""`caps predict --out`: copies of scans with a predicted label for each point."""

import traceback
from collections.abc import Callable, Iterable
from itertools import count
from pathlib import Path

import numpy as np
import torch

from caps_plugins.atomic_write import check_output_path
from caps_plugins.data.scenes.class_names import NAMES_FILE
from caps_plugins.engine.configs import ConfigSource
from caps_plugins.engine.inference.predictor import Failure, Predictor
from caps_plugins.engine.tasks.scene import SceneSegmenter
from caps_plugins.io import copy_with_fields


def label_scans(
    model: str | Path,
    files: str | Path | Iterable[str | Path],
    out: str | Path,
    *,
    up: str | None = None,
    columns: str | None = None,
    config: ConfigSource | None = None,
    device: str | torch.device | None = "cpu",
    overwrite: bool = False,
    on_result: Callable[[Path | Failure], None] | None = None,
) -> list[Path | Failure]:
    """Copy each scan with the added fields `prediction` and `confidence`.

    An invalid point gets confidence 0 and the smallest non-negative ID that is not a class.

    Args:
        model: A scene model's work directory, checkpoint or export.
        files: Point files, or directories to search. The inputs are never modified.
        out: The output directory. A copy has the name and format of its input, and the same
            path relative to a searched directory.
        up: The files' up axis, `"x"`, `"y"` or `"z"`. By default that of the training files.
        columns: The column names of headerless point tables, such as `"x y z intensity"`.
        config: The training config, if it uses components that this package does not register.
        device: The device that runs the model, or `"auto"` for CUDA if it is available.
        overwrite: Replace existing output files.
        on_result: Called with each file's result as soon as it is known.

    Returns:
        For each file, the path of its copy, or a `Failure` if it is unusable.
    """
    predictor = Predictor(model, up=up, columns=columns, config=config, device=device)
    if not isinstance(predictor.model, SceneSegmenter):
        raise ValueError(
            f"--out needs a scene model, such as one from `caps train pointcaps_scenes`, got a"
            f" {type(predictor.model).__name__}."
        )
    paths = [files] if isinstance(files, str | Path) else files
    results: list[Path | Failure] = []
    for destination, source in _map_destinations(predictor, paths, Path(out).expanduser()).items():
        try:
            check_output_path(destination, overwrite=overwrite)
            copy_with_fields(
                source,
                destination,
                _predict_fields(predictor, source),
                columns=predictor.input.read_options["columns"],
                overwrite=overwrite,
            )
            results.append(destination)
        except (ValueError, OSError) as error:
            traceback.clear_frames(error.__traceback__)  # They contain the file's arrays.
            results.append(Failure(source, error))
        if on_result is not None:
            on_result(results[-1])
    return results


def _map_destinations(
    predictor: Predictor, paths: Iterable[str | Path], out: Path
) -> dict[Path, Path]:
    """Return the input file of each output path. Raise if two collide or one is an input."""
    sources: dict[Path, Path] = {}
    for path in (Path(path).expanduser() for path in paths):
        # If `out` is inside a searched directory, its files are the results of an earlier run.
        contains_out = path.resolve() in out.resolve().parents
        for file in predictor.find_files([path]):
            if contains_out and file.resolve().is_relative_to(out.resolve()):
                continue
            if file != path and file.name == NAMES_FILE:
                continue
            destination = out / (file.name if file == path else file.relative_to(path))
            if sources.setdefault(destination, file).resolve() != file.resolve():
                raise ValueError(
                    f"{sources[destination]} and {file} would both be written to {destination}."
                    " Pass their common directory, or label them separately."
                )
    inputs = {file.resolve() for file in sources.values()}
    for destination in sources:
        if destination.resolve() in inputs:
            raise ValueError(f"{destination} is an input file. Pass another --out.")
    return sources


def _predict_fields(predictor: Predictor, source: Path) -> dict[str, np.ndarray]:
    """Return `prediction` and `confidence` for every row of `source`."""
    task = predictor.model
    assert isinstance(task, SceneSegmenter)
    if source.is_file() and source.suffix.lower() not in predictor.input.suffixes:
        suffixes = " ".join(predictor.input.suffixes)
        raise ValueError(f"{source}: labels can be added only to {suffixes} files.")
    scan = predictor.preprocess(source).sample
    (indices, probabilities), valid_mask = task.segment(scan), scan.valid_mask
    del scan
    label_ids = task.schema.label_ids
    invalid_id = next(label for label in count() if label not in label_ids)
    dtype = np.uint8 if all(0 <= label < 256 for label in [*label_ids, invalid_id]) else np.int32
    prediction = np.full(len(valid_mask), invalid_id, dtype)
    confidence = np.zeros(len(valid_mask), np.float32)
    prediction[valid_mask] = np.array(label_ids, dtype)[indices]
    confidence[valid_mask] = probabilities
    return {"prediction": prediction, "confidence": confidence}
