# A control: ncaps_affine_mnist's convolutions on the whole image, widened to equal parameters.
_base_ = ["../_base_/affine_mnist.py"]

model = dict(
    type="ImageClassifier",
    network=dict(
        type="NCapsV2",
        in_chans=1,
        num_classes=10,
        blocks=[(2, 1), (4, 1), (14, 1)],
        stem_channels=16,
        stem_stride=2,
        routing=None,
    ),
)
