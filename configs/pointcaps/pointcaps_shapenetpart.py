# The autoencoder that the few-label protocol freezes. It sees categories, and no part labels.
_base_ = ["../_base_/pointcaps.py"]

model = dict(network=dict(num_classes=16, num_points=2048))

train_dataloader = dict(
    dataset=dict(
        type="ShapeNetPart",
        root=None,
        pipeline=[
            dict(type="NormalizeSphere"),
            dict(type="SubsamplePoints", count=2048),
            dict(type="RandomStretch", stretch=1.2, shift=0.05, normals="x"),
        ],
    )
)
val_dataloader = dict(
    dataset=dict(
        train_dataloader["dataset"],
        pipeline=[
            dict(type="NormalizeSphere"),
            dict(type="SubsamplePoints", count=2048, random=False),
        ],
    )
)
test_dataloader = val_dataloader

train_cfg = dict(by_epoch=True, max_epochs=200)
param_scheduler = [dict(type="MultiStepLR", milestones=[120, 170], gamma=0.1)]
