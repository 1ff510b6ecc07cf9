# Table I, column A.
_base_ = ["../_base_/ncaps_column_a.py"]

model = dict(
    network=dict(in_chans=1),
    data_preprocessor=dict(type="ImagePreprocessor", mean=[0.131], std=[0.308]),
)
train_dataloader = dict(
    dataset=dict(type="MNIST", root=None, pipeline=[dict(type="RandomCrop", size=32, padding=4)])
)
val_dataloader = dict(dataset=dict(type="MNIST", root=None, pipeline=[dict(type="Pad", padding=2)]))
test_dataloader = val_dataloader
