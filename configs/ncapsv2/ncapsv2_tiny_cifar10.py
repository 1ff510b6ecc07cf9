# For a GPU, where the data stays on the device and each step replays as a CUDA graph.
_base_ = ["../_base_/image_loaders.py", "../_base_/v2_optimizer.py"]

model = dict(
    type="ImageClassifier",
    network=dict(
        type="NCapsV2",
        num_classes=10,
        blocks=[(8, 3), (16, 4), (24, 3)],
        stem_channels=64,
        stem_stride=1,
        drop_path_rate=0.05,
    ),
    loss=dict(type="CrossEntropyLoss", label_smoothing=0.1),
    data_preprocessor=dict(
        type="AugmentingPreprocessor",
        mean=[0.491, 0.482, 0.447],
        std=[0.247, 0.243, 0.262],
        shift=3,
        flip=True,
        erase=0.6,
        operation_count=1,
        magnitude=0.9,
    ),
)
optim_wrapper = dict(optimizer=dict(_delete_=True, type="BatchedMuon", lr=6e-3, weight_decay=0.15))
train_dataloader = dict(batch_size=512, dataset=dict(type="CIFAR10", root=None, val_fraction=0.02))
val_dataloader = dict(dataset=dict(type="CIFAR10", root=None, val_fraction=0.02))
test_dataloader = val_dataloader
train_cfg = dict(by_epoch=True, max_epochs=100, val_interval=10)
# The validation set is too small to select a checkpoint, so the last one is used.
default_hooks = dict(checkpoint=dict(save_best=None, interval=10))
