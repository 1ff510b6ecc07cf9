_base_ = ["ncaps.py"]

model = dict(
    network=dict(
        num_classes=10,
        blocks=[(64, 64, 64), (48, 48, 48), (48, 48, 48), (48, 48, 48)],
        stem_channels=64,
        final_caps=48,
        head_hidden_size=None,
    )
)
train_cfg = dict(by_epoch=True, max_epochs=100)
