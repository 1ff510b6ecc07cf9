# Table I, column A.
_base_ = ["ncaps_mnist.py"]

model = dict(data_preprocessor=dict(mean=[0.286], std=[0.353]))
train_dataloader = dict(
    dataset=dict(
        type="FashionMNIST",
        pipeline=[dict(type="RandomCrop", size=32, padding=4), dict(type="RandomHorizontalFlip")],
    )
)
val_dataloader = dict(dataset=dict(type="FashionMNIST"))
test_dataloader = val_dataloader
