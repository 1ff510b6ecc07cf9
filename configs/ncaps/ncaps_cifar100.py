# Column A with Section V-B's capsule counts for the A100.
_base_ = ["ncaps_cifar10.py"]

model = dict(
    network=dict(
        num_classes=100, blocks=[(128, 128, 64), (128, 128, 64), (64, 64, 64), (64, 64, 64)]
    )
)
train_dataloader = dict(dataset=dict(type="CIFAR100"))
val_dataloader = dict(dataset=dict(type="CIFAR100"))
test_dataloader = val_dataloader
