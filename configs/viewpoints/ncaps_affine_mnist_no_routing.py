# A control: the parts' votes are averaged, without regard to agreement.
_base_ = ["ncaps_affine_mnist.py"]

model = dict(network=dict(iterations=1))
