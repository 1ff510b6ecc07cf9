# Sabour et al. 2017: shifts of up to 2 pixels, and Adam at a decaying rate.
_base_ = ["../_base_/images.py"]

model = dict(
    type="ImageAutoencoder",
    network=dict(type="CapsNet", num_classes=10, routing=dict(type="dynamic", iterations=3)),
    class_loss=dict(type="MarginLoss"),
    reconstruction_weight=5e-4,
)
train_dataloader = dict(
    dataset=dict(type="MNIST", root=None, pipeline=[dict(type="RandomCrop", size=28, padding=2)])
)
val_dataloader = dict(dataset=dict(type="MNIST", root=None, pipeline=[]))
test_dataloader = val_dataloader
param_scheduler = [dict(type="ExponentialLR", gamma=0.96)]
custom_hooks = [dict(type="RoutingHealthHook")]
train_cfg = dict(by_epoch=True, max_epochs=100)
