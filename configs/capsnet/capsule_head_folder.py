# A capsule head on a frozen, pretrained timm backbone, for a directory of images.
# To fine-tune the backbone too, set model.network.frozen=False.
_base_ = ["../_base_/image_folder.py"]

model = dict(
    type="ImageClassifier",
    network=dict(
        type="CapsuleClassifier",
        backbone="resnet18.a1_in1k",
        pretrained=True,
        frozen=True,
        num_classes=None,
        routing=dict(type="dynamic"),
    ),
    loss=dict(type="MarginLoss"),
    data_preprocessor=dict(type="ImagePreprocessor"),  # `mean` and `std` come from the backbone.
)
optim_wrapper = dict(paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=0.1))))
custom_hooks = [dict(type="RoutingHealthHook")]
train_cfg = dict(by_epoch=True, max_epochs=10)
