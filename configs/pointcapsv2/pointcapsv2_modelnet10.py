_base_ = ["pointcapsv2_modelnet40.py"]

model = dict(network=dict(num_classes=10))
train_dataloader = dict(
    dataset=dict(
        name="modelnet10",
        # Its shapes are aligned, so they are not rotated.
        pipeline=[
            dict(type="NormalizeSphere"),
            dict(type="SubsamplePoints", count=1024, fewest=512),
            dict(type="RandomStretch", stretch=1.2, shift=0.03, normals="x"),
        ],
    )
)
val_dataloader = dict(dataset=dict(name="modelnet10"))
test_dataloader = val_dataloader
train_cfg = dict(max_epochs=45, val_interval=15)
