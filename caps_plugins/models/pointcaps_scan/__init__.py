"""PointCapsScan: capsules with geometric poses, for clouds in any position, rotation and unit."""

from caps_plugins.models.pointcaps_scan.backbone import PointCapsScanBackbone
from caps_plugins.models.pointcaps_scan.classifier import PointCapsScan
from caps_plugins.models.pointcaps_scan.segmenter import PointCapsScanSegmenter

__all__ = ["PointCapsScan", "PointCapsScanBackbone", "PointCapsScanSegmenter"]
