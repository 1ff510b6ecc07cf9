# Table 4: a linear layer on the frozen autoencoder, from the part labels of 1% of the shapes.
_base_ = ["../_base_/shapenetpart.py"]

load_from = "work_dirs/pointcaps_shapenetpart"
custom_hooks = [dict(type="FrozenEncoderHook")]
model = dict(network=dict(type="PointCapsProbe", num_points=2048))
train_dataloader = dict(dataset=dict(label_fraction=0.01))

# Selecting a checkpoint on validation data would use many more labels, so the last one is used.
default_hooks = dict(checkpoint=dict(save_best=None))
optim_wrapper = dict(optimizer=dict(type="Adam", lr=0.1))
param_scheduler = [dict(type="CosineAnnealingLR", by_epoch=False)]
train_cfg = dict(by_epoch=True, max_epochs=100, val_interval=100)
