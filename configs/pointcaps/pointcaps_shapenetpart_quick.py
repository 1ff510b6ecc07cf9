# A reduced-width autoencoder that trains on 256 points a cloud, for minutes on a CPU.
_base_ = ["pointcaps_shapenetpart.py"]

model = dict(network=dict(num_points=256, parts=32, entity_dim=16, class_dim=16, decoder_width=64))
train_dataloader = dict(
    dataset=dict(pipeline=[dict(type="NormalizeSphere"), dict(type="SubsamplePoints", count=256)])
)
optim_wrapper = dict(optimizer=dict(lr=1e-2, betas=(0.9, 0.99)))
param_scheduler = [dict(type="CosineAnnealingLR", by_epoch=False)]
train_cfg = dict(max_epochs=8, val_interval=4)
