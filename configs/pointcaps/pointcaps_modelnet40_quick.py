# The model of pointcaps_modelnet10_quick without the skip connection: it decodes the latent alone.
_base_ = ["pointcaps_modelnet10_quick.py"]

model = dict(network=dict(num_classes=40, skip=False))
train_dataloader = dict(dataset=dict(name="modelnet40", val_fraction=0.04))
val_dataloader = dict(dataset=dict(name="modelnet40", val_fraction=0.04))
test_dataloader = val_dataloader
train_cfg = dict(max_epochs=40, val_interval=10)
