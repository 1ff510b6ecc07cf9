# A reduced-width PointCaps on a directory of scans or meshes, with a subdirectory per class.
_base_ = ["../_base_/pointcaps.py"]

model = dict(
    network=dict(
        num_classes=None, num_points=512, parts=32, entity_dim=16, class_dim=16, decoder_width=64
    )
)
train_dataloader = dict(
    batch_size=8,  # So that a small dataset gets enough steps.
    dataset=dict(
        type="PointFolder",
        root=None,
        pipeline=[
            dict(type="NormalizeSphere"),
            dict(type="SubsamplePoints", count=512),
            dict(type="RandomStretch", stretch=1.2, shift=0.02, normals="x"),
        ],
    ),
)
val_dataloader = dict(
    dataset=dict(
        type="PointFolder",
        root=None,
        pipeline=[
            dict(type="NormalizeSphere"),
            dict(type="SubsamplePoints", count=1024, random=False),
        ],
    )
)
test_dataloader = val_dataloader

optim_wrapper = dict(optimizer=dict(lr=1e-2, betas=(0.9, 0.99)))
param_scheduler = [dict(type="CosineAnnealingLR", by_epoch=False)]
train_cfg = dict(by_epoch=True, max_epochs=60, val_interval=3)
default_hooks = dict(checkpoint=dict(interval=3))
