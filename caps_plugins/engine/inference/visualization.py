"""`caps show`: figures of a model's output for one file."""

from collections.abc import Sequence
from itertools import count
from os.path import lexists
from pathlib import Path

import torch

from caps_plugins.atomic_write import check_output_path, write_atomically
from caps_plugins.engine.configs import ConfigSource
from caps_plugins.engine.inference.predictor import Failure, Predictor


@torch.no_grad()
def show(
    model: str | Path,
    file: str | Path,
    out: str | Path | None = None,
    *,
    up: str | None = None,
    columns: str | None = None,
    config: ConfigSource | None = None,
    device: str | torch.device | None = "cpu",
    overwrite: bool = False,
) -> list[Path]:
    """Plot a model's output for one file and return the paths of the written files.

    A cloud gets a PNG figure and an HTML page of its parts, reconstruction and latent sweeps, and
    a PLY file colored by part. An image gets a PNG figure of its scores and capsule types,
    and of its reconstruction and pose sweeps if the model has a decoder.

    Args:
        model: A work directory, a checkpoint, an export or a zoo name.
        file: A point file or an image.
        out: One .png, .html or .ply file, or a directory for all types (default:
            `work_dirs/show`). In a directory the names are `<stem>.caps.<type>`, or
            `<stem>_2.caps.<type>` and so on if those exist.
        up: The point file's up axis, `"x"`, `"y"` or `"z"`. By default that of the training files.
        columns: The column names of a headerless point table, such as `"x y z nx ny nz"`.
        config: The training config, if it uses components that this package does not register.
        device: The device that runs the model, or `"auto"` for CUDA if it is available.
        overwrite: Replace existing output files. The input file is never replaced.
    """
    file, out = Path(file).expanduser(), Path(out or "work_dirs/show").expanduser()
    predictor = Predictor(model, up=up, columns=columns, config=config, device=device)
    paths = _choose_output_paths(file, out, predictor.model.figure_suffixes, overwrite)
    for path in paths:
        if path.exists() and file.exists() and path.samefile(file):
            raise ValueError(f"{path} is the input file. Pass another --out.")
        check_output_path(path, overwrite=overwrite)

    prepared = predictor.preprocess(file, parts=True)
    result = predictor.forward([prepared], parts=True)
    (prediction,) = predictor.postprocess([file], [prepared], result)
    if isinstance(prediction, Failure):
        raise prediction.error
    writers = predictor.model.visualize(file, predictor.input, prepared, result)
    for path in paths:
        with write_atomically(path, overwrite=overwrite) as temporary_path:
            writers[path.suffix.lower()](temporary_path)
    return paths


def _choose_output_paths(
    file: Path, out: Path, suffixes: Sequence[str], overwrite: bool
) -> list[Path]:
    if not out.is_dir():
        if out.suffix.lower() in suffixes:
            return [out]
        if out.suffix[1:].isalpha() or out.exists():
            raise ValueError(
                f"--out must be a directory or end in {' or '.join(suffixes)}, got {out}."
            )
    stems = (file.stem if index == 1 else f"{file.stem}_{index}" for index in count(1))
    candidates = ([out / f"{stem}.caps{suffix}" for suffix in suffixes] for stem in stems)
    return next(paths for paths in candidates if overwrite or not any(map(lexists, paths)))
