# Table VI, row 1.
_base_ = ["../ncaps/ncaps_cifar10.py"]

model = dict(network=dict(blocks=[(64, 64, 64), (48, 48, 48), (48, 48, 48), (32, 32, 32)]))
