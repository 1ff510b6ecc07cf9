# A directory of images, cropped to 224 x 224.
_base_ = ["images.py"]

train_dataloader = dict(
    batch_size=32,
    dataset=dict(
        type="ImageFolder",
        root=None,
        pipeline=[
            dict(type="RandomResizedCrop", size=224, scale=(0.5, 1.0)),
            dict(type="RandomHorizontalFlip"),
        ],
    ),
)
val_dataloader = dict(
    batch_size=64,
    dataset=dict(
        type="ImageFolder",
        root=None,
        pipeline=[dict(type="Resize", size=236), dict(type="CenterCrop", size=224)],
    ),
)
test_dataloader = val_dataloader
