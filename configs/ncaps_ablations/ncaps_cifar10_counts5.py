# Table VI, row 5, the best.
_base_ = ["../ncaps/ncaps_cifar10.py"]

model = dict(network=dict(blocks=[(64, 64, 128), (64, 64, 128), (64, 64, 64), (64, 64, 64)]))
