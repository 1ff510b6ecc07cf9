"""The timm entry of NCapsAffine."""

from typing import Any

from timm.models import generate_default_cfgs, register_model

from caps_plugins import zoo
from caps_plugins.models.ncaps.affine import BLOCKS, NCapsAffine
from caps_plugins.models.timm_entries.ncaps import (
    create_entry,
    make_pretrained_cfg,
    select_zoo_weights,
)

_MNIST_ENTRY = "ncaps_affine_mnist"

default_cfgs = generate_default_cfgs(
    {
        "ncaps_affine.mnist": make_pretrained_cfg(
            40,
            3,
            file=str(zoo.ROOT / _MNIST_ENTRY / "model.safetensors"),
            input_size=(1, 40, 40),
            num_classes=10,
            crop_pct=1.0,
            interpolation="bilinear",
            mean=(0.0,),
            std=(1.0,),
            label_names=tuple("0123456789"),
        ),
        "ncaps_affine.untrained*": make_pretrained_cfg(40, 3, num_classes=10, crop_pct=1.0),
    }
)


@register_model
def ncaps_affine(pretrained: bool = False, **options: Any) -> NCapsAffine:
    """Create an NCapsAffine, for one object on a uniform background at about 40 x 40.

    Args:
        pretrained: Load the weights trained on upright digits. `in_chans` then defaults to 1.
        **options: Arguments of `NCapsAffine` and of timm's `build_model_with_cfg`.
    """
    if pretrained:
        select_zoo_weights(options, "mnist", _MNIST_ENTRY)
    return create_entry(NCapsAffine, "ncaps_affine", pretrained, **{"blocks": BLOCKS, **options})
