# Table I, column A.
_base_ = ["../_base_/ncaps_column_a.py"]

train_dataloader = dict(
    dataset=dict(type="SVHN", root=None, pipeline=[dict(type="RandomCrop", size=32, padding=4)])
)
val_dataloader = dict(dataset=dict(type="SVHN", root=None, pipeline=[]))
test_dataloader = val_dataloader
