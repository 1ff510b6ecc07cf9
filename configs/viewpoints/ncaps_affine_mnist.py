_base_ = ["../_base_/affine_mnist.py"]

model = dict(
    type="AffineClassifier",
    network=dict(type="NCapsAffine", in_chans=1, num_classes=10, iterations=3, upright_prior=4.0),
)
