_base_ = ["../_base_/loaders.py", "../_base_/v2_optimizer.py"]

model = dict(
    type="PointAutoencoder",
    network=dict(type="PointCapsV2", num_classes=40, drop_path_rate=0.15),
    class_loss=dict(type="LogLoss", label_smoothing=0.2),
    reconstruction_loss=dict(type="ChamferLoss"),
    reconstruction_weight=20.0,
)
train_dataloader = dict(
    batch_size=32,
    collate_fn=dict(type="caps_plugins.collate_clouds"),
    dataset=dict(
        type="ModelNet",
        root=None,
        name="modelnet40",
        val_fraction=0.02,
        pipeline=[
            dict(type="NormalizeSphere"),
            dict(type="SubsamplePoints", count=1024, fewest=512),
            dict(type="RandomTurn", probability=0.4, normals="x"),
            dict(type="RandomStretch", stretch=1.3, shift=0.03, normals="x"),
        ],
    ),
)
val_dataloader = dict(
    batch_size=32,
    collate_fn=dict(type="caps_plugins.collate_clouds"),
    dataset=dict(
        type="ModelNet",
        root=None,
        name="modelnet40",
        val_fraction=0.02,
        pipeline=[dict(type="RemoveOutliers"), dict(type="NormalizeSphere")],
    ),
)
test_dataloader = val_dataloader
val_evaluator = [dict(type="Accuracy"), dict(type="ChamferDistance")]
test_evaluator = val_evaluator
train_cfg = dict(by_epoch=True, max_epochs=140, val_interval=10)
# The validation set is too small to select a checkpoint, so the last one is used.
default_hooks = dict(checkpoint=dict(save_best=None))
