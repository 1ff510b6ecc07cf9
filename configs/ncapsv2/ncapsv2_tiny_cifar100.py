_base_ = ["ncapsv2_tiny_cifar10.py"]

model = dict(network=dict(num_classes=100))
train_dataloader = dict(dataset=dict(type="CIFAR100"))
val_dataloader = dict(dataset=dict(type="CIFAR100"))
test_dataloader = val_dataloader
