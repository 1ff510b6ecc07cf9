# Table VIII: fusion, mix, then normalization, with the counts of its other row.
_base_ = ["ncaps_cifar10_counts5.py"]

model = dict(network=dict(routing=dict(type="ctn", vote_first=True)))
