# The few-label protocol on the reduced-width autoencoder, for under a minute on a CPU.
_base_ = ["pointcaps_shapenetpart_1pct.py"]

load_from = "work_dirs/pointcaps_shapenetpart_quick"
model = dict(network=dict(num_points=256, parts=32, entity_dim=16, class_dim=16))
train_dataloader = dict(
    dataset=dict(pipeline=[dict(type="NormalizeSphere"), dict(type="SubsamplePoints", count=256)])
)
train_cfg = dict(max_epochs=40)
