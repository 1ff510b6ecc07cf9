"""The timm entries of NCaps and NCapsV2."""

from typing import Any

from timm.models import build_model_with_cfg, generate_default_cfgs, register_model
from torch import Tensor

from caps_plugins import zoo
from caps_plugins.models.ncaps.network import COLUMN_A, COLUMN_B, NCaps
from caps_plugins.models.ncaps.v2 import SMALL, NCapsV2

_FASHION_MNIST_ENTRY = "ncapsv2_nano_fashion_mnist"
_FASHION_MNIST_CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)


def make_pretrained_cfg(size: int, pool_size: int, **overrides: Any) -> dict[str, Any]:
    """Return timm's config for images of `size` and a last map of `pool_size`, with `overrides`."""
    return {
        "url": "",
        "num_classes": 1000,
        "input_size": (3, size, size),
        "pool_size": (pool_size, pool_size),
        "crop_pct": 0.875,
        "interpolation": "bicubic",
        "mean": (0.485, 0.456, 0.406),
        "std": (0.229, 0.224, 0.225),
        "first_conv": "stem.conv",
        "classifier": "head.fc",
        "license": "apache-2.0",
        **overrides,
    }


# Only these configs set num_classes: an entry's default argument would override a saved model's.
default_cfgs = generate_default_cfgs(
    {
        "ncaps.untrained": make_pretrained_cfg(300, 10),
        "ncaps_cifar.untrained": make_pretrained_cfg(32, 1, num_classes=10, crop_pct=1.0),
        "ncapsv2_nano.fashion_mnist": make_pretrained_cfg(
            28,
            4,
            file=str(zoo.ROOT / _FASHION_MNIST_ENTRY / "model.safetensors"),
            input_size=(1, 28, 28),
            num_classes=10,
            crop_pct=1.0,
            interpolation="bilinear",
            mean=(0.286,),
            std=(0.353,),
            label_names=_FASHION_MNIST_CLASSES,
        ),
        # The asterisk makes this the default tag, so the entry has timm's usual 3 channels.
        "ncapsv2_nano.untrained*": make_pretrained_cfg(32, 4, num_classes=10, crop_pct=1.0),
        "ncapsv2_tiny.untrained": make_pretrained_cfg(32, 4, num_classes=10, crop_pct=1.0),
        "ncapsv2_small.untrained": make_pretrained_cfg(224, 7),
    }
)


def create_entry(network: type, variant: str, pretrained: bool, **options: Any) -> Any:
    """Create the class `network` with `options` as timm's `variant`, optionally `pretrained`."""
    levels = tuple(range(len(options["blocks"]) + 1))
    feature_cfg = dict(flatten_sequential=True, out_indices=levels)
    model: Any = build_model_with_cfg(
        network, variant, pretrained, feature_cfg=feature_cfg, **options
    )
    for cfg in (model.pretrained_cfg, model.default_cfg):
        _update_cfg(cfg, options.get("in_chans"), options.get("num_classes"))
    return model


def select_zoo_weights(options: dict[str, Any], tag: str, zoo_entry: str) -> None:
    """Make an entry's `options` load `zoo_entry`, the weights of `tag`, unless they name others."""
    if options.get("pretrained_cfg") in (None, tag):
        zoo.get_directory(zoo_entry)  # timm does not verify a local file's checksum.
        options["pretrained_cfg"] = tag
        options.setdefault("pretrained_filter_fn", _upcast_weights)


def _upcast_weights(state_dict: dict[str, Tensor], model: Any) -> dict[str, Tensor]:
    """Convert stored float16 weights, which timm would round again when it adapts the stem."""
    return {key: t.float() if t.is_floating_point() else t for key, t in state_dict.items()}


def _update_cfg(cfg: dict[str, Any], in_chans: int | None, num_classes: int | None) -> None:
    """Make `cfg` describe the created model, since timm's scripts derive their inputs from it.

    The scripts create a 3-channel model by default, also from grayscale weights.
    """
    if in_chans and cfg["input_size"][0] == 1:
        cfg["input_size"] = (in_chans, *cfg["input_size"][1:])
        for key in ("mean", "std"):
            cfg[key] = tuple(cfg[key][:1]) * in_chans
    if num_classes is not None and num_classes != len(cfg.get("label_names") or ()):
        cfg.pop("label_names", None)


@register_model
def ncaps(pretrained: bool = False, **options: Any) -> NCaps:
    """Create column B of Table I, for large images such as ImageNet's at 300 x 300.

    Args:
        pretrained: Must be `False`, since no weights are published.
        **options: Arguments of `NCaps` and of timm's `build_model_with_cfg`.
    """
    return create_entry(NCaps, "ncaps", pretrained, **{"blocks": COLUMN_B, **options})


@register_model
def ncaps_cifar(pretrained: bool = False, **options: Any) -> NCaps:
    """Create column A of Table I, for 32 x 32 images.

    Args:
        pretrained: Must be `False`, since no weights are published.
        **options: Arguments of `NCaps` and of timm's `build_model_with_cfg`.
    """
    column = dict(blocks=COLUMN_A, stem_channels=64, final_caps=48, head_hidden_size=None)
    return create_entry(NCaps, "ncaps_cifar", pretrained, **{**column, **options})


@register_model
def ncapsv2_nano(pretrained: bool = False, **options: Any) -> NCapsV2:
    """Create an NCapsV2 for images of about 32 x 32 and training on a CPU.

    Args:
        pretrained: Load the Fashion-MNIST weights. `in_chans` then defaults to 1.
        **options: Arguments of `NCapsV2` and of timm's `build_model_with_cfg`.
    """
    if pretrained:
        select_zoo_weights(options, "fashion_mnist", _FASHION_MNIST_ENTRY)
    sizes = dict(blocks=((4, 2), (8, 2), (16, 1)), stem_stride=1)
    return create_entry(NCapsV2, "ncapsv2_nano", pretrained, **{**sizes, **options})


@register_model
def ncapsv2_tiny(pretrained: bool = False, **options: Any) -> NCapsV2:
    """Create an NCapsV2 for CIFAR and training on a GPU.

    Args:
        pretrained: Must be `False`, since no weights are published.
        **options: Arguments of `NCapsV2` and of timm's `build_model_with_cfg`.
    """
    sizes = dict(blocks=((8, 3), (16, 4), (24, 3)), stem_channels=64, stem_stride=1)
    return create_entry(NCapsV2, "ncapsv2_tiny", pretrained, **{**sizes, **options})


@register_model
def ncapsv2_small(pretrained: bool = False, **options: Any) -> NCapsV2:
    """Create an NCapsV2 for ImageNet at 224 x 224.

    Args:
        pretrained: Must be `False`, since no weights are published.
        **options: Arguments of `NCapsV2` and of timm's `build_model_with_cfg`.
    """
    return create_entry(NCapsV2, "ncapsv2_small", pretrained, **{"blocks": SMALL, **options})
