# ImageNet-1k without a network, an image size or an optimizer. Batch sizes are per process.
_base_ = ["image_loaders.py"]

model = dict(
    type="ImageClassifier",
    loss=dict(type="CrossEntropyLoss", label_smoothing=0.1),
    mixup_alpha=0.2,
    data_preprocessor=dict(
        type="AugmentingPreprocessor",
        mean=[0.485, 0.456, 0.406],
        std=[0.229, 0.224, 0.225],
        flip=True,
        operation_count=2,
        magnitude=0.6,
    ),
)
# Data of exactly `published_counts` is not searched for copies.
train_dataloader = dict(
    dataset=dict(type="ImageFolder", root=None, val_fraction=0, published_counts=(1281167, 50000))
)
# The official validation set is the test split, so it must not select a checkpoint.
val_dataloader = dict(batch_size=64, dataset=dict(train_dataloader["dataset"], split="test"))
test_dataloader = val_dataloader
default_hooks = dict(checkpoint=dict(save_best=None))
val_evaluator = [dict(type="Accuracy", topk=5)]
test_evaluator = val_evaluator
