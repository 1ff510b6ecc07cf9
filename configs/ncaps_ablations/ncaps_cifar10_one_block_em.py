# Table IX: the same block with EM routing.
_base_ = ["ncaps_cifar10_one_block.py"]

model = dict(network=dict(routing=dict(type="em")))
