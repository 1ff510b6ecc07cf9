from . import data as data
from . import engine as engine
from . import io as io
from . import layers as layers
from . import losses as losses
from . import models as models
from . import ops as ops
from . import routing as routing
from . import viz as viz
from . import zoo as zoo
from .capsules import Capsules as Capsules
from .models.capsnet import CapsNet as CapsNet
from .models.capsule_classifier import CapsuleClassifier as CapsuleClassifier
from .models.ncaps import NCaps as NCaps
from .models.ncaps import NCapsV2 as NCapsV2
from .models.pointcaps import PointCaps as PointCaps
from .models.pointcaps import PointCapsBackbone as PointCapsBackbone
from .models.pointcaps_segmenters import PointCapsProbe as PointCapsProbe
from .models.pointcaps_segmenters import PointCapsSegmenter as PointCapsSegmenter
from .models.pointcaps_v2 import PointCapsV2 as PointCapsV2
from .models.pointcaps_v2 import PointCapsV2Backbone as PointCapsV2Backbone
from .models.pointcaps_v2 import PointCapsV2Segmenter as PointCapsV2Segmenter
from .models.pretrained import create_model as create_model
from .routing import create_routing as create_routing
from .routing import list_routings as list_routings
from .routing import register_routing as register_routing

__version__: str
