# Table 3, "All DR": every layer agrees by the dot product.
_base_ = ["../pointcaps/pointcaps_modelnet40.py"]

model = dict(network=dict(routing=dict(type="dynamic")))
