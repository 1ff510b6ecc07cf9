# The quick autoencoder with the paper's number of parts, for twice as long.
_base_ = ["pointcaps_shapenetpart_quick.py"]

model = dict(network=dict(parts=64))
train_cfg = dict(max_epochs=16)
