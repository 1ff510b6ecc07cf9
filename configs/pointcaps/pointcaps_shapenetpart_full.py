# Part segmentation with all labels, from scratch. The paper has no such run.
_base_ = ["../_base_/shapenetpart.py"]

model = dict(
    network=dict(type="PointCapsSegmenter", num_points=2048),
    class_loss=dict(type="MarginLoss"),  # So that it can predict the category of a new file.
)
custom_hooks = [dict(type="RoutingHealthHook")]
optim_wrapper = dict(
    type="AutocastOptimWrapper",
    precision="gpu",
    optimizer=dict(type="RAdam", lr=3e-3, foreach=True),
)
param_scheduler = [dict(type="CosineAnnealingLR", by_epoch=False)]
train_cfg = dict(by_epoch=True, max_epochs=200, val_interval=5)
