# A control: max pooling of the parts' features, in place of routing.
_base_ = ["pointcaps_scan_modelnet40.py"]

model = dict(network=dict(iterations=1, pooling="max"))
