# Table I, column A, on crops of the images at half size, as in matrix capsules.
_base_ = ["../_base_/ncaps_column_a.py"]

model = dict(network=dict(in_chans=2, num_classes=5))
train_dataloader = dict(
    dataset=dict(
        type="SmallNORB",
        root=None,
        pipeline=[dict(type="Resize", size=48), dict(type="RandomCrop", size=32)],
    )
)
val_dataloader = dict(
    dataset=dict(
        type="SmallNORB",
        root=None,
        pipeline=[dict(type="Resize", size=48), dict(type="CenterCrop", size=32)],
    )
)
test_dataloader = val_dataloader
