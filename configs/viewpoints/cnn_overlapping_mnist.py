# A baseline for overlapping digits. Each of the 45 classes is a pair of digits.
_base_ = ["cnn_affine_mnist.py"]

model = dict(network=dict(num_classes=45), data_preprocessor=dict(shift=2))
train_dataloader = dict(dataset=dict(type="OverlappingMNIST"))
val_dataloader = train_dataloader
test_dataloader = train_dataloader
