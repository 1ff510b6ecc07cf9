# The paper's model on ShapeNet Core13, where the paper measures reconstruction.
_base_ = ["pointcaps_modelnet40.py"]

model = dict(network=dict(num_classes=13, num_points=2048))

train_dataloader = dict(
    dataset=dict(
        _delete_=True,
        type="ShapeNetCore13",
        root=None,
        split="train",
        pipeline=[dict(type="NormalizeSphere")],
    )
)
val_dataloader = dict(dataset=dict(train_dataloader["dataset"], split="val"))
test_dataloader = dict(dataset=dict(train_dataloader["dataset"], split="test"))
default_hooks = dict(checkpoint=dict(save_best="chamfer_x1000", rule="less"))
