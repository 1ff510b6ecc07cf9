# At ncapsv2_nano's full width.
_base_ = ["ncapsv2_mnist.py"]

model = dict(
    network=dict(blocks=[(4, 2), (8, 2), (16, 1)], stem_channels=32),
    data_preprocessor=dict(warp=0.6),
)
train_cfg = dict(max_epochs=16, val_interval=4)
