# A smaller network and a shorter schedule, which one CPU core trains in about half an hour.
_base_ = ["pointcaps_scan_modelnet40.py"]

model = dict(
    network=dict(
        samples=(256, 64, 32),
        widths=(48, 96, 160),
        depths=(1, 2, 2),
        neighbor_count=12,
        head_width=160,
        drop_rate=0.2,
        drop_path_rate=0.05,
    )
)
train_dataloader = dict(
    batch_size=64,
    dataset=dict(
        pipeline=[
            dict(type="NormalizeSphere"),
            dict(type="SubsamplePoints", count=1024),
            dict(type="RandomStretch", stretch=1.3),
        ]
    ),
)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.02, by_epoch=False, end=100),
    dict(type="PolyLR", begin=8, convert_to_iter_based=True),
]
train_cfg = dict(max_epochs=19, val_interval=5)
default_hooks = dict(checkpoint=dict(interval=1))
