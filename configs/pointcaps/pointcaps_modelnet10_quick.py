# A reduced-width PointCaps that trains on 256 points a cloud, for a few minutes on a CPU.
_base_ = ["pointcaps_modelnet10.py"]

model = dict(network=dict(num_points=256, parts=32, entity_dim=16, class_dim=16, decoder_width=64))
train_dataloader = dict(
    dataset=dict(
        pipeline=[
            dict(type="NormalizeSphere"),
            dict(type="SubsamplePoints", count=256),
            dict(type="RandomStretch", stretch=1.1, shift=0.02, normals="x"),
        ]
    )
)
optim_wrapper = dict(optimizer=dict(lr=1e-2, betas=(0.9, 0.99)))
param_scheduler = [dict(type="CosineAnnealingLR", by_epoch=False)]
train_cfg = dict(max_epochs=30, val_interval=3)
