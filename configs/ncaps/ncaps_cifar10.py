# Table I, column A, which is also the second row of Table VI and the last of Table VII.
_base_ = ["../_base_/ncaps_column_a.py"]

model = dict(
    data_preprocessor=dict(
        type="ImagePreprocessor", mean=[0.491, 0.482, 0.447], std=[0.247, 0.243, 0.262]
    )
)
train_dataloader = dict(
    dataset=dict(
        type="CIFAR10",
        root=None,
        pipeline=[dict(type="RandomCrop", size=32, padding=4), dict(type="RandomHorizontalFlip")],
    )
)
val_dataloader = dict(dataset=dict(type="CIFAR10", root=None, pipeline=[]))
test_dataloader = val_dataloader
train_cfg = dict(max_epochs=200)
