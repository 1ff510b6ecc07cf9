# Shared data loader options. A config adds batch sizes, a collate_fn and the dataset type.
_base_ = ["runtime.py"]

train_dataloader = dict(
    drop_last=True,
    sampler=dict(type="DefaultSampler", shuffle=True),
    worker_init_fn=dict(type="caps_plugins.keep_torch_seeding"),
    dataset=dict(split="train"),
)
val_dataloader = dict(sampler=dict(type="DefaultSampler", shuffle=False), dataset=dict(split="val"))
test_dataloader = dict(val_dataloader, dataset=dict(split="test"))
