from .aggregation import CapsuleAggregation as CapsuleAggregation
from .conv import CapsuleConv2d as CapsuleConv2d
from .dense import CapsuleLinear as CapsuleLinear
from .dense import ClassCapsules as ClassCapsules
from .head import CapsuleHead as CapsuleHead
from .norm import CapsuleBatchNorm as CapsuleBatchNorm
from .point import PointCapA as PointCapA
from .point import PointCapB as PointCapB
from .point import PointCapC as PointCapC
from .primary import PrimaryCapsules as PrimaryCapsules

__all__: list[str]
