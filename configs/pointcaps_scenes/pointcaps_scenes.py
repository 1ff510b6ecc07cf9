# Semantic segmentation of your own scans. Training resolves each `None` from the data.
_base_ = ["../_base_/loaders.py"]

model = dict(
    type="SceneSegmenter",
    schema=None,
    network=dict(
        type="PointCapsSceneSegmenter", num_classes=None, in_channels=None, drop_path_rate=0.1
    ),
)

train_dataloader = dict(
    batch_size=4,
    collate_fn=dict(type="caps_plugins.collate_clouds"),
    dataset=dict(type="SceneFolder", root=None, voxel_size=None, tiles_per_epoch=800),
)
val_dataloader = dict(
    batch_size=1,
    collate_fn=dict(type="caps_plugins.collate_scans"),
    dataset=dict(type="SceneFolder", root=None),
)
test_dataloader = val_dataloader
val_evaluator = [dict(type="SceneIoU")]
test_evaluator = val_evaluator
default_hooks = dict(checkpoint=dict(save_best="miou"))

optim_wrapper = dict(
    type="AutocastOptimWrapper",
    optimizer=dict(type="AdamW", lr=6e-3, weight_decay=0.1, fused=True),
    clip_grad=dict(max_norm=1.0),
)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.02, by_epoch=False, end=50),
    dict(type="PolyLR", by_epoch=False, begin=50, eta_min=2e-3),
]
# The weights are averaged over about the last fifth of the steps. Single steps differ by several
# points of mIoU, because a batch has few objects of the rare classes.
custom_hooks = [dict(type="EMAHook", ema_type="MomentumAnnealingEMA", gamma=5, update_buffers=True)]
train_cfg = dict(by_epoch=True, max_epochs=8, val_interval=4)
cuda_graph = False  # Tiles of small scans vary in size.
