# The few-label protocol on pointcaps_shapenetpart_narrow.
_base_ = ["pointcaps_shapenetpart_1pct_quick.py"]

load_from = "work_dirs/pointcaps_shapenetpart_narrow"
model = dict(network=dict(parts=64))
train_dataloader = dict(
    dataset=dict(
        pipeline=[
            dict(type="RandomStretch", stretch=1.25, normals="x"),
            dict(type="NormalizeSphere"),
            dict(type="SubsamplePoints", count=256),
        ]
    )
)
train_cfg = dict(max_epochs=150, val_interval=150)
default_hooks = dict(checkpoint=dict(interval=50))
