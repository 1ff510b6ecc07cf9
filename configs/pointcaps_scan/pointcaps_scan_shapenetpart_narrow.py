# Fine-tunes the narrow classifier's encoder, in minutes on one CPU core.
_base_ = ["pointcaps_scan_shapenetpart.py"]

model = dict(
    network=dict(
        samples=(384, 96, 32),
        widths=(48, 96, 160),
        depths=(1, 2, 2),
        neighbor_count=12,
        head_width=160,
        width=64,
        drop_path_rate=0.05,
    )
)
load_from = "work_dirs/pointcaps_scan_modelnet40_narrow"
default_hooks = dict(class_matching=dict(strict=False), checkpoint=dict(interval=1))
train_dataloader = dict(batch_size=32)
train_cfg = dict(max_epochs=6, val_interval=6)
