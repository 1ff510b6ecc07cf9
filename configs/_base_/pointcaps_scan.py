# The optimizer and loaders of PointCapsScan. A config adds the model and the datasets.
_base_ = ["loaders.py"]

optim_wrapper = dict(
    type="AutocastOptimWrapper",
    optimizer=dict(type="BatchedMuon", lr=4e-3, weight_decay=0.1),
    clip_grad=dict(max_norm=5.0),
)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.02, by_epoch=False, end=100),
    dict(type="PolyLR", by_epoch=False, begin=100),
]
train_dataloader = dict(collate_fn=dict(type="caps_plugins.collate_clouds"))
val_dataloader = dict(batch_size=64, collate_fn=dict(type="caps_plugins.collate_clouds"))
test_dataloader = val_dataloader
# The last checkpoint is used: the validation splits are too small to select one.
default_hooks = dict(checkpoint=dict(interval=50, save_best=None))
