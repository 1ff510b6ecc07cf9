# `caps finetune` on point files. It puts the model's own test pipeline before these steps.
_base_ = ["loaders.py", "finetune.py"]

train_dataloader = dict(
    batch_size=16,
    collate_fn=dict(type="caps_plugins.collate_clouds"),
    dataset=dict(
        type="PointFolder",
        root=None,
        pipeline=[dict(type="RandomStretch", stretch=1.2, shift=0.02, normals="x")],
    ),
)
val_dataloader = dict(train_dataloader, batch_size=32)
test_dataloader = val_dataloader
val_evaluator = [dict(type="Accuracy"), dict(type="ChamferDistance")]
test_evaluator = val_evaluator
custom_hooks = [dict(type="FreezeHook", statistics=True)]
train_cfg = dict(by_epoch=True, max_epochs=15, val_interval=5)
default_hooks = dict(checkpoint=dict(interval=5))
