# Table VII: normalization and mix.
_base_ = ["../ncaps/ncaps_cifar10.py"]

model = dict(network=dict(routing=dict(type="ctn", vote=False)))
