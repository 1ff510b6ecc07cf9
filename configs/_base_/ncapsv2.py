_base_ = ["image_loaders.py", "v2_optimizer.py"]

model = dict(
    type="ImageClassifier",
    network=dict(type="NCapsV2", in_chans=1, num_classes=10, stem_stride=1),
    loss=dict(type="CrossEntropyLoss", label_smoothing=0.1),
    data_preprocessor=dict(type="AugmentingPreprocessor"),
)
optim_wrapper = dict(
    optimizer=dict(
        _delete_=True, type="Muon", lr=4e-3, weight_decay=0.1, momentum=0.9, nesterov=True
    ),
    paramwise_cfg=dict(norm_decay_mult=0, bias_decay_mult=0, flat_decay_mult=0),
)
