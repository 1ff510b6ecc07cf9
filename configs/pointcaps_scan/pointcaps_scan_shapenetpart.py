_base_ = ["../_base_/pointcaps_scan.py"]

model = dict(
    type="ScanSegmenter",
    network=dict(
        type="PointCapsScanSegmenter",
        parts_per_class=[4, 2, 2, 4, 4, 3, 3, 2, 4, 2, 6, 2, 3, 3, 3, 3],
        samples=(768, 192, 64),
        widths=(64, 128, 192),
        head_width=128,
        drop_path_rate=0.15,
    ),
    class_loss=dict(type="LogLoss", label_smoothing=0.1),
    class_weight=0.1,
    label_smoothing=0.1,
    data_preprocessor=dict(
        type="ScanPreprocessor",
        probabilities=dict(crop=0.05, single_view=0.05, outliers=0.05, jitter=0.05, sparse=0.1),
    ),
)
train_dataloader = dict(
    batch_size=64,
    dataset=dict(
        type="ShapeNetPart",
        root=None,
        pipeline=[
            dict(type="NormalizeSphere"),
            dict(type="SubsamplePoints", count=1024),
            dict(type="RandomStretch", stretch=1.3),
        ],
    ),
)
val_dataloader = dict(
    dataset=dict(
        type="ShapeNetPart",
        root=None,
        # Every point is kept, so that every point gets a label.
        pipeline=[dict(type="RemoveOutliers", snap=True), dict(type="NormalizeSphere")],
    )
)
test_dataloader = val_dataloader
val_evaluator = [dict(type="PartIoU")]
test_evaluator = val_evaluator
train_cfg = dict(by_epoch=True, max_epochs=150, val_interval=50)
