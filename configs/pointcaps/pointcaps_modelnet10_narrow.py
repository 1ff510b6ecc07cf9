# The recipe of pointcaps_modelnet40_narrow, for a quarter of an hour on one core.
_base_ = ["pointcaps_modelnet40_narrow.py"]

model = dict(network=dict(num_classes=10))
train_dataloader = dict(
    dataset=dict(
        name="modelnet10",
        # Its shapes are aligned, so they are not rotated.
        pipeline=[
            dict(type="RandomStretch", stretch=1.2, mirror=True, normals="x"),
            dict(type="NormalizeSphere"),
            dict(type="SubsamplePoints", count=256),
        ],
    )
)
val_dataloader = dict(dataset=dict(name="modelnet10"))
test_dataloader = val_dataloader
