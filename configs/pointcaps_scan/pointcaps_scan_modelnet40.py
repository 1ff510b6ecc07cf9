_base_ = ["../_base_/pointcaps_scan.py"]

model = dict(
    type="ScanClassifier",
    network=dict(type="PointCapsScan", num_classes=40, drop_path_rate=0.15),
    up_weight=0.1,
    data_preprocessor=dict(
        type="ScanPreprocessor",
        probabilities=dict(
            crop=0.15,
            holes=0.1,
            single_view=0.12,
            floor=0.15,
            outliers=0.08,
            clusters=0.08,
            adjacent_object=0.08,
            non_object=0.03,
            jitter=0.2,
            sparse=0.15,
        ),
    ),
)
train_dataloader = dict(
    batch_size=128,
    dataset=dict(
        type="ModelNet",
        root=None,
        name="modelnet40",
        val_fraction=0.04,
        pipeline=[
            dict(type="NormalizeSphere"),
            dict(type="SubsamplePoints", count=1024),
            dict(type="RandomStretch", stretch=1.4),
        ],
    ),
)
val_dataloader = dict(
    dataset=dict(
        type="ModelNet",
        root=None,
        name="modelnet40",
        val_fraction=0.04,
        pipeline=[
            dict(type="SubsamplePoints", count=1024, random=False),
            dict(type="RemoveOutliers"),
            dict(type="NormalizeSphere"),
        ],
    )
)
test_dataloader = val_dataloader
val_evaluator = [dict(type="Accuracy"), dict(type="ChamferDistance")]
test_evaluator = val_evaluator
train_cfg = dict(by_epoch=True, max_epochs=300, val_interval=50)
