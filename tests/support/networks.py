"""A small instance of every network, with matching inputs."""

from functools import partial

import torch

import caps_plugins as caps
from caps_plugins.models.cloud_network import CloudNetwork

V1_OPTIONS = dict(num_points=32, parts=4, stem_dim=8, entity_dim=8, class_dim=8)
V2_OPTIONS = dict(samples=(16, 8), widths=(8, 16), depths=(1, 1), neighbours=4, parts=4, part_dim=8)
CAPSNET_OPTIONS = dict(in_chans=3, img_size=20, channels=4, caps=2)
CLASS_ROUTINGS = {
    "em": "em",
    "self": "self",
    "ctn": "ctn",
    "ctn_vote_first": dict(type="ctn", vote_first=True),
    "ctn_no_vote": dict(type="ctn", vote=False),
}

# Each factory takes the class count.
CLASSIFIERS = {
    "pointcaps": partial(caps.PointCaps, decoder_width=8, **V1_OPTIONS),
    "pointcapsv2": partial(caps.PointCapsV2, num_points=32, drop_path_rate=0.1, **V2_OPTIONS),
    "ncaps": partial(caps.NCaps, 3, blocks=[(2, 2, 2)] * 2, head_hidden_size=8, drop_path_rate=0.1),
    "ncapsv2": partial(caps.NCapsV2, 3, blocks=[(2, 1)] * 2, drop_path_rate=0.1),
    "capsule_classifier": partial(caps.CapsuleClassifier, "test_resnet", caps=2, frozen=True),
    "capsnet": partial(caps.CapsNet, **CAPSNET_OPTIONS),
    **{
        f"capsnet_{name}_routing": partial(caps.CapsNet, routing=routing, **CAPSNET_OPTIONS)
        for name, routing in CLASS_ROUTINGS.items()
    },
}
# Each factory takes the part count of each class.
SEGMENTERS = {
    "probe": partial(caps.PointCapsProbe, **V1_OPTIONS),
    "segmenter": partial(caps.PointCapsSegmenter, width=8, **V1_OPTIONS),
    "segmenter_v2": partial(caps.PointCapsV2Segmenter, width=8, **V2_OPTIONS),
}
NETWORKS = {
    **{name: partial(factory, 3) for name, factory in CLASSIFIERS.items()},
    **{name: partial(factory, [3, 2, 2]) for name, factory in SEGMENTERS.items()},
    **{
        f"{name}_{routing}_routing": partial(CLASSIFIERS[name], 3, routing=routing)
        for name in ("pointcaps", "pointcapsv2")
        for routing in ("em", "self")
    },
}


def make_inputs(network, dtype=torch.float32):
    """Return the positional arguments for a batch of three samples."""
    if isinstance(network, CloudNetwork):
        return None, torch.randn(70, 3, dtype=dtype), torch.arange(70) // 25, 3
    return (torch.randn(3, 3, 20, 20, dtype=dtype),)


def compute_scores(network, inputs):
    output = network(*inputs)
    return getattr(output, "scores", output)
