_base_ = ["../_base_/ncapsv2.py"]

model = dict(
    network=dict(blocks=[(4, 2), (8, 2), (16, 1)]),
    data_preprocessor=dict(mean=[0.286], std=[0.353], shift=1, flip=True, erase=0.5),
)
train_dataloader = dict(dataset=dict(type="FashionMNIST", root=None, val_fraction=0.04))
val_dataloader = dict(dataset=dict(type="FashionMNIST", root=None, val_fraction=0.04))
test_dataloader = val_dataloader
train_cfg = dict(by_epoch=True, max_epochs=45, val_interval=5)
