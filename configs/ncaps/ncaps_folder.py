# Column B on a directory of images. The classes come from its subdirectories.
_base_ = ["../_base_/image_folder.py", "../_base_/ncaps_model.py"]

model = dict(
    network=dict(num_classes=None),
    data_preprocessor=dict(
        type="ImagePreprocessor", mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225]
    ),
)
train_dataloader = dict(
    dataset=dict(
        pipeline=[
            dict(type="RandomResizedCrop", size=128, scale=(0.5, 1.0)),
            dict(type="RandomHorizontalFlip"),
        ]
    )
)
val_dataloader = dict(
    dataset=dict(pipeline=[dict(type="Resize", size=136), dict(type="CenterCrop", size=128)])
)
test_dataloader = val_dataloader
train_cfg = dict(by_epoch=True, max_epochs=30)
