_base_ = ["../_base_/ncaps.py"]

model = dict(
    network=dict(
        in_chans=1,
        num_classes=5,
        blocks=[(6, 6, 6), (6, 6, 6), (6, 6, 6)],
        pose_dim=8,
        stem_channels=16,
        stem_stride=1,
        final_caps=6,
        head_hidden_size=None,
    )
)
train_dataloader = dict(batch_size=32, dataset=dict(type="GeneratedImages", size=4000))
val_dataloader = dict(dataset=train_dataloader["dataset"])
test_dataloader = dict(dataset=dict(type="GeneratedImages", size=500))

optim_wrapper = dict(optimizer=dict(lr=3e-3))
train_cfg = dict(by_epoch=True, max_epochs=5)
