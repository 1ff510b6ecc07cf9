# `caps finetune` on images. It sets the pipelines to the model's own.
_base_ = ["image_loaders.py", "finetune.py"]

train_dataloader = dict(batch_size=32, dataset=dict(type="ImageFolder", root=None))
val_dataloader = dict(batch_size=64, dataset=dict(type="ImageFolder", root=None))
test_dataloader = val_dataloader
custom_hooks = [dict(type="FreezeHook", statistics=True), dict(type="SpreadMarginHook")]
train_cfg = dict(by_epoch=True, max_epochs=10, val_interval=2)
default_hooks = dict(checkpoint=dict(interval=2))
