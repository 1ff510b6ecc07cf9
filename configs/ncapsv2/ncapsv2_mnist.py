# Half as wide as ncapsv2_nano.
_base_ = ["../_base_/ncapsv2.py"]

model = dict(
    network=dict(blocks=[(2, 2), (4, 2), (8, 1)], stem_channels=16),
    data_preprocessor=dict(mean=[0.131], std=[0.308], shift=2, rotate=15, zoom=1.15, erase=0.1),
)
train_dataloader = dict(dataset=dict(type="MNIST", root=None, val_fraction=0.02))
val_dataloader = dict(dataset=dict(type="MNIST", root=None, val_fraction=0.02))
test_dataloader = val_dataloader
train_cfg = dict(by_epoch=True, max_epochs=18, val_interval=6)
# The validation set is too small to select a checkpoint, so the last one is used.
default_hooks = dict(checkpoint=dict(save_best=None))
