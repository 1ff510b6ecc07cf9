# Table I, column B. Of this recipe the paper gives the size, the batch, SGD and Mixup.
# Its ImageNet losses are those of a cross-entropy.
_base_ = ["../_base_/imagenet.py"]

model = dict(network=dict(type="NCaps", num_classes=1000, drop_rate=0.2))
train_dataloader = dict(
    batch_size=32, dataset=dict(pipeline=[dict(type="RandomResizedCrop", size=300)])
)
val_dataloader = dict(
    dataset=dict(pipeline=[dict(type="Resize", size=342), dict(type="CenterCrop", size=300)])
)
test_dataloader = val_dataloader

optim_wrapper = dict(
    type="AutocastOptimWrapper",
    optimizer=dict(type="SGD", lr=0.1, momentum=0.9, nesterov=True, weight_decay=5e-5),
    paramwise_cfg=dict(norm_decay_mult=0.0, flat_decay_mult=0.0),
    clip_grad=dict(max_norm=5.0),
)
auto_scale_lr = dict(enable=True, base_batch_size=256)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.01, by_epoch=True, end=2, convert_to_iter_based=True),
    dict(type="CosineAnnealingLR", by_epoch=False),
]
custom_hooks = [dict(type="EMAHook", momentum=8e-4, interval=4, update_buffers=True)]
train_cfg = dict(by_epoch=True, max_epochs=120)
