# A reduced-width segmenter that trains on 256 points a cloud, for minutes on a CPU.
_base_ = ["pointcaps_shapenetpart_full.py"]

model = dict(network=dict(num_points=256, parts=32, entity_dim=16, class_dim=16, width=64))
train_dataloader = dict(
    dataset=dict(pipeline=[dict(type="NormalizeSphere"), dict(type="SubsamplePoints", count=256)])
)
optim_wrapper = dict(optimizer=dict(lr=2e-2, betas=(0.9, 0.99)))
train_cfg = dict(max_epochs=8, val_interval=4)
