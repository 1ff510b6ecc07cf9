"""`caps export`: a trained model as safetensors or ONNX."""

from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from torch import Tensor, nn

from caps_plugins.atomic_write import (
    check_output_directory,
    check_output_path,
    write_atomically,
    write_directory_atomically,
)
from caps_plugins.engine.checkpoint.export_format import EXPORT_CONFIG, EXPORT_WEIGHTS, write_export
from caps_plugins.engine.checkpoint.format import PACKAGE_KEY, make_export_metadata
from caps_plugins.engine.configs import ConfigSource
from caps_plugins.engine.deployment.timm_config import build_timm_config
from caps_plugins.engine.inference.predictor import Predictor

_EXPORT_FILES = (EXPORT_WEIGHTS, EXPORT_CONFIG)


def export(
    model: str | Path,
    out: str | Path,
    *,
    half: bool = False,
    config: ConfigSource | None = None,
    overwrite: bool = False,
) -> Path:
    """Export a trained model atomically and return the absolute output path.

    Args:
        model: A work directory, a checkpoint, an export or a zoo name.
        out: A new or empty directory for safetensors and their config, or a .onnx file.
        half: Store safetensors parameters as float16. Loading upcasts them to float32.
        config: The training config, if it uses components that this package does not register.
        overwrite: Replace an ONNX file, or a directory that contains only an earlier export.
    """
    path = Path(out).expanduser().absolute()
    if path.suffix.lower() in (".safetensors", ".json", ".pt", ".pth"):
        raise ValueError(
            f"{out} names a file, but an export is a directory with {EXPORT_WEIGHTS} and"
            f" {EXPORT_CONFIG}. Pass a directory, or a path that ends in .onnx."
        )
    if path.suffix.lower() == ".onnx":
        if half:
            raise ValueError("--half applies to safetensors only. ONNX files are float32.")
        check_output_path(path, overwrite=overwrite)
        from caps_plugins.engine.deployment.onnx_export import write_onnx

        predictor = Predictor(model, config=config)
        metadata = _build_metadata(predictor)
        metadata["dataset_meta"].pop("split_record", None)  # Only `caps test` reads it.
        with write_atomically(path, overwrite=overwrite) as temporary_path:
            write_onnx(predictor, metadata, temporary_path)
        return path

    check_output_directory(path, _EXPORT_FILES, overwrite=overwrite)
    predictor = Predictor(model, config=config)
    if path.exists() and path.samefile(predictor.trained.path):
        raise ValueError(f"{path} is the input model. Pass another output directory.")
    export_config = {**build_timm_config(predictor), PACKAGE_KEY: _build_metadata(predictor)}
    with write_directory_atomically(path, _EXPORT_FILES, overwrite=overwrite) as temporary_path:
        write_export(temporary_path, export_config, _copy_weights(predictor.model.network, half))
    return path


def _build_metadata(predictor: Predictor) -> dict[str, Any]:
    metadata = make_export_metadata(predictor.trained.cfg, predictor.trained.dataset_meta)
    if predictor.model.calibration is not None:
        metadata["calibration"] = predictor.model.calibration.serialize()
    dataset = metadata["config"]["test_dataloader"]["dataset"]
    if "root" in dataset:
        dataset["root"] = None
    return {**metadata, "config": _remove_absolute_paths(metadata["config"])}


def _remove_absolute_paths(value: Any) -> Any:
    """Replace absolute paths in `value` with `None`, so that an export does not disclose them."""
    if isinstance(value, dict):
        return {key: _remove_absolute_paths(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_remove_absolute_paths(item) for item in value]
    is_path = isinstance(value, str) and (
        PurePosixPath(value).is_absolute() or PureWindowsPath(value).is_absolute()
    )
    return None if is_path else value


def _copy_weights(network: nn.Module, half: bool) -> dict[str, Tensor]:
    weights = {name: tensor.clone().contiguous() for name, tensor in network.state_dict().items()}
    # Buffers stay float32, because a running variance can overflow or underflow float16.
    for name, tensor in network.state_dict(keep_vars=True).items() if half else ():
        if isinstance(tensor, nn.Parameter) and weights[name].half().isfinite().all():
            weights[name] = weights[name].half()
    return weights
