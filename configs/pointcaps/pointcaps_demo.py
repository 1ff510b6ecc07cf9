_base_ = ["../_base_/pointcaps.py"]

model = dict(
    network=dict(
        num_classes=6,
        num_points=256,
        stem_dim=32,
        parts=16,
        entity_dim=16,
        class_dim=16,
        decoder_width=64,
        skip=False,  # So that the reconstruction depends on the class capsule alone.
    ),
    reconstruction_weight=5.0,
)
train_dataloader = dict(
    batch_size=16,
    dataset=dict(type="GeneratedClouds", size=1200, pipeline=[dict(type="NormalizeSphere")]),
)
val_dataloader = dict(dataset=train_dataloader["dataset"])
test_dataloader = dict(dataset=dict(train_dataloader["dataset"], size=300))

optim_wrapper = dict(optimizer=dict(lr=2e-2, betas=(0.9, 0.99)))
param_scheduler = [dict(type="CosineAnnealingLR", by_epoch=False)]
train_cfg = dict(by_epoch=True, max_epochs=12, val_interval=3)
