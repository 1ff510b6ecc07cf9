# Table VI, row 4.
_base_ = ["../ncaps/ncaps_cifar10.py"]

model = dict(network=dict(blocks=[(128, 128, 64), (128, 128, 64), (128, 128, 64), (64, 64, 64)]))
