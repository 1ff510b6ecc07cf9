# The reduced-width model of ncaps_fashion_mnist_quick.
_base_ = ["ncaps_fashion_mnist_quick.py"]

model = dict(
    data_preprocessor=dict(
        type="AugmentingPreprocessor", mean=[0.131], std=[0.308], shift=2, rotate=10, zoom=1.1
    )
)
train_dataloader = dict(dataset=dict(type="MNIST", val_fraction=0.04, pipeline=[]))
val_dataloader = dict(dataset=dict(type="MNIST", val_fraction=0.04))
test_dataloader = val_dataloader
