# Table VII: normalization alone.
_base_ = ["../ncaps/ncaps_cifar10.py"]

model = dict(network=dict(routing=dict(type="ctn", mix=False, vote=False)))
