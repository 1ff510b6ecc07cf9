# A control: the parts' agreement has no effect on their couplings.
_base_ = ["pointcaps_scan_modelnet40.py"]

model = dict(network=dict(iterations=1))
