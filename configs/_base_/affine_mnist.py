# affNIST's protocol: training digits are only shifted, and the other splits are transformed.
_base_ = ["image_loaders.py", "v2_optimizer.py"]

model = dict(
    loss=dict(type="CrossEntropyLoss", label_smoothing=0.1),
    data_preprocessor=dict(type="AugmentingPreprocessor", mean=[0.0], std=[1.0], shift=6),
)
optim_wrapper = dict(optimizer=dict(lr=5e-3))
train_dataloader = dict(
    batch_size=64, dataset=dict(type="AffineMNIST", root=None, val_fraction=0.05)
)
val_dataloader = dict(dataset=dict(type="AffineMNIST", root=None, val_fraction=0.05))
test_dataloader = val_dataloader
train_cfg = dict(by_epoch=True, max_epochs=3, val_interval=3)
# The last checkpoint is used, so no transformed digit influences the weights.
default_hooks = dict(checkpoint=dict(save_best=None))
