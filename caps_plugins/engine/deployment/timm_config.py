"""The keys of `config.json` through which timm loads an export."""

import inspect
import math
import warnings
from typing import Any

from PIL import Image
from timm.models import get_pretrained_cfg
from torchvision.transforms import v2

from caps_plugins.engine.checkpoint.format import to_serializable
from caps_plugins.engine.inference.predictor import Predictor

_EXCLUDED_ARGUMENTS = ("type", "device", "dtype")


def build_timm_config(predictor: Predictor) -> dict[str, Any]:
    """Return the keys that timm's `save_for_hf` writes, or `{}` if timm lacks the network."""
    network = predictor.model.network
    architecture = getattr(network, "timm_architecture", None)
    if architecture is None:
        return {}
    # Include the constructor's defaults, because a timm pretrained_cfg may override them.
    parameters = inspect.signature(type(network)).parameters.values()
    arguments = {p.name: p.default for p in parameters if p.default is not p.empty}
    arguments |= predictor.trained.cfg.model.network
    pretrained_cfg: Any = get_pretrained_cfg(architecture)
    pipeline: Any = predictor.input
    preprocessor, channels = predictor.model.data_preprocessor, pipeline.channels
    size = pipeline.compute_output_size()
    return {
        "architecture": architecture,
        "num_classes": network.num_classes,
        "num_features": network.num_features,
        "label_names": predictor.classes,
        "model_args": to_serializable(
            {k: v for k, v in arguments.items() if k not in _EXCLUDED_ARGUMENTS}
        ),
        "pretrained_cfg": {
            "num_classes": network.num_classes,
            "first_conv": pretrained_cfg.first_conv,
            "classifier": pretrained_cfg.classifier,
            "input_size": [channels, *size],
            "mean": _expand_to_channels(preprocessor.mean, channels),
            "std": _expand_to_channels(preprocessor.std, channels),
            **_describe_resize_and_crop(pipeline.transforms, size),
        },
    }


def _expand_to_channels(values: Any, channels: int) -> list[float]:
    return [round(value / 255, 6) for value in values.flatten().expand(channels).tolist()]


def _describe_resize_and_crop(transforms: list[Any], size: tuple[int, int]) -> dict[str, Any]:
    """timm resizes to `floor(size / crop_pct)`, then crops the center or pads with black."""
    resizes = [transform for transform in transforms if isinstance(transform, v2.Resize)]
    resized_size = resizes[-1].size if resizes else size
    crop_pct = size[0] / resized_size[0]
    if math.floor(size[0] / crop_pct) < resized_size[0]:  # Rounding lost a pixel.
        crop_pct = math.nextafter(crop_pct, 0)
    is_supported = all(
        isinstance(transform, v2.Resize | v2.CenterCrop | v2.Pad) for transform in transforms
    )
    if not (is_supported and resizes) or math.floor(size[1] / crop_pct) != resized_size[-1]:
        warnings.warn(
            "timm can only resize and crop, which does not reproduce this model's test pipeline."
            " Its transform for this export will differ from `caps predict`'s.",
            stacklevel=2,
        )
    mode = resizes[-1].interpolation if resizes else "bilinear"
    mode = Image.Resampling(mode).name.lower() if isinstance(mode, int) else mode
    return {
        "crop_pct": crop_pct,
        "crop_mode": "squash" if resizes and len(resized_size) == 2 else "center",
        "interpolation": getattr(mode, "value", mode),
    }
