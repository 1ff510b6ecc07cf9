# Part segmentation on ShapeNetPart. A config adds the network's type, an optimizer and a schedule.
_base_ = ["loaders.py"]

model = dict(
    type="PointSegmenter",
    network=dict(parts_per_class=[4, 2, 2, 4, 4, 3, 3, 2, 4, 2, 6, 2, 3, 3, 3, 3]),
)

train_dataloader = dict(
    batch_size=32,
    collate_fn=dict(type="caps_plugins.collate_clouds"),
    dataset=dict(
        type="ShapeNetPart",
        root=None,
        pipeline=[
            dict(type="NormalizeSphere"),
            dict(type="SubsamplePoints", count=2048),
            dict(type="RandomStretch", stretch=1.2, shift=0.05, normals="x"),
        ],
    ),
)
val_dataloader = dict(
    batch_size=32,
    collate_fn=dict(type="caps_plugins.collate_clouds"),
    # No subsampling, so that every point is evaluated.
    dataset=dict(type="ShapeNetPart", root=None, pipeline=[dict(type="NormalizeSphere")]),
)
test_dataloader = val_dataloader
val_evaluator = [dict(type="PartIoU")]
test_evaluator = val_evaluator
default_hooks = dict(checkpoint=dict(save_best="instance_miou"))
