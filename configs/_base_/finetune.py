# The schedule of `caps finetune`, which adds the model and the learning rate of each module.
optim_wrapper = dict(
    type="AutocastOptimWrapper",
    optimizer=dict(type="AdamW", lr=2e-3, weight_decay=0.01, fused=True),
    paramwise_cfg=dict(),
)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.1, by_epoch=False, end=10),
    dict(type="PolyLR", by_epoch=False, begin=10),
]
