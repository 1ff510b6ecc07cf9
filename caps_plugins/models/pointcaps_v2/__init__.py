"""PointCapsV2: a hierarchical local stem followed by routing."""

from caps_plugins.models.pointcaps_v2.autoencoder import PointCapsV2
from caps_plugins.models.pointcaps_v2.backbone import PointCapsV2Backbone
from caps_plugins.models.pointcaps_v2.scene_segmenter import PointCapsSceneSegmenter
from caps_plugins.models.pointcaps_v2.segmenter import PointCapsV2Segmenter

__all__ = ["PointCapsSceneSegmenter", "PointCapsV2", "PointCapsV2Backbone", "PointCapsV2Segmenter"]
