# A control: the frame comes from the image's moments alone.
_base_ = ["ncaps_affine_mnist.py"]

model = dict(network=dict(iterations=0))
