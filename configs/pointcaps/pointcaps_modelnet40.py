# The paper's model, on positions alone.
_base_ = ["../_base_/pointcaps.py"]

model = dict(network=dict(num_classes=40, num_points=1024))

train_dataloader = dict(
    dataset=dict(
        type="ModelNet",
        root=None,
        name="modelnet40",
        pipeline=[
            dict(type="NormalizeSphere"),
            dict(type="SubsamplePoints", count=1024),
            dict(type="RandomStretch", stretch=1.2, shift=0.05, normals="x"),
        ],
    )
)
val_dataloader = dict(
    dataset=dict(
        type="ModelNet",
        root=None,
        name="modelnet40",
        pipeline=[
            dict(type="NormalizeSphere"),
            dict(type="SubsamplePoints", count=1024, random=False),
        ],
    )
)
test_dataloader = val_dataloader

# The paper divides the rate by 10 "over several steps". The epochs are our choice.
train_cfg = dict(by_epoch=True, max_epochs=200)
param_scheduler = [dict(type="MultiStepLR", milestones=[120, 170], gamma=0.1)]
