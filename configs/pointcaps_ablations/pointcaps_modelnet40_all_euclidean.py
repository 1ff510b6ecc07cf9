# Table 3, "All ER": every layer agrees by Euclidean distance.
_base_ = ["../pointcaps/pointcaps_modelnet40.py"]

model = dict(network=dict(entity_routing="euclidean", class_routing="euclidean"))
