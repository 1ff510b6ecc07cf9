_base_ = ["image_loaders.py"]

optim_wrapper = dict(type="AutocastOptimWrapper", optimizer=dict(type="Adam", lr=1e-3, fused=True))
param_scheduler = [dict(type="CosineAnnealingLR", by_epoch=False)]
