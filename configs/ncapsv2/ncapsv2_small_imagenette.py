# The ImageNet recipe on Imagenette's 10 classes, at 64 x 64.
_base_ = ["ncapsv2_small_imagenet.py"]

model = dict(network=dict(num_classes=None))
train_dataloader = dict(
    batch_size=128,
    dataset=dict(pipeline=[dict(type="RandomResizedCrop", size=64, scale=(0.35, 1.0))]),
)
val_dataloader = dict(
    dataset=dict(pipeline=[dict(type="Resize", size=64), dict(type="CenterCrop", size=64)])
)
test_dataloader = val_dataloader
train_cfg = dict(max_epochs=10)
