# The reduced-width model with its skip connection, for half an hour on one core.
_base_ = ["pointcaps_modelnet40_quick.py"]

model = dict(network=dict(skip=True))
train_dataloader = dict(
    dataset=dict(
        val_fraction=0.02,
        pipeline=[
            dict(type="RandomTurn", probability=0.3, normals="x"),
            dict(type="RandomStretch", stretch=1.2, normals="x"),
            dict(type="NormalizeSphere"),
            dict(type="SubsamplePoints", count=256),
        ],
    )
)
val_dataloader = dict(dataset=dict(val_fraction=0.02))
test_dataloader = val_dataloader
optim_wrapper = dict(optimizer=dict(type="AdamW", lr=5e-3, weight_decay=0.05))
param_scheduler = [
    dict(type="LinearLR", start_factor=0.02, by_epoch=False, end=100),
    dict(type="PolyLR", by_epoch=False, begin=100),
]
train_cfg = dict(max_epochs=55, val_interval=11)
# The validation set is too small to select a checkpoint, so the last one is used.
default_hooks = dict(checkpoint=dict(save_best=None))
