# Table 3, "W/o skip connection": the decoder sees the latent alone.
_base_ = ["../pointcaps/pointcaps_modelnet40.py"]

model = dict(network=dict(skip=False))
