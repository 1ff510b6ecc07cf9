_base_ = ["../_base_/shapenetpart.py", "../_base_/v2_optimizer.py"]

model = dict(
    network=dict(type="PointCapsV2Segmenter", head_width=64, drop_path_rate=0.15),
    class_loss=dict(type="LogLoss", label_smoothing=0.1),
    class_weight=0.1,
    label_smoothing=0.1,
)
train_dataloader = dict(
    batch_size=16,
    dataset=dict(
        pipeline=[
            dict(type="NormalizeSphere"),
            dict(type="SubsamplePoints", count=1024, fewest=640),
            dict(type="RandomStretch", stretch=1.25, shift=0.03, normals="x"),
        ]
    ),
)
val_dataloader = dict(
    dataset=dict(pipeline=[dict(type="RemoveOutliers", snap=True), dict(type="NormalizeSphere")])
)
test_dataloader = val_dataloader
train_cfg = dict(by_epoch=True, max_epochs=60, val_interval=5)
