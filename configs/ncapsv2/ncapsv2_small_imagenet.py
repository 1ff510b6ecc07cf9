# For 8 GPUs, which make a batch of 1024.
_base_ = ["../_base_/imagenet.py"]

model = dict(network=dict(type="NCapsV2", num_classes=1000, drop_path_rate=0.1))
train_dataloader = dict(dataset=dict(pipeline=[dict(type="RandomResizedCrop", size=224)]))
val_dataloader = dict(
    dataset=dict(pipeline=[dict(type="Resize", size=256), dict(type="CenterCrop", size=224)])
)
test_dataloader = val_dataloader

optim_wrapper = dict(
    type="AutocastOptimWrapper", optimizer=dict(type="BatchedMuon", lr=3e-3, weight_decay=0.05)
)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.01, by_epoch=True, end=2, convert_to_iter_based=True),
    dict(type="PolyLR", by_epoch=False),
]
train_cfg = dict(by_epoch=True, max_epochs=120)
