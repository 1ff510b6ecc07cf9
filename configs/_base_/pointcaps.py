_base_ = ["loaders.py"]

model = dict(
    type="PointAutoencoder",
    network=dict(type="PointCaps", routing=dict(type="euclidean", iterations=3)),
    class_loss=dict(type="MarginLoss"),
    reconstruction_loss=dict(type="ChamferLoss"),
    reconstruction_weight=0.5,  # Eq. 6
)
custom_hooks = [dict(type="RoutingHealthHook")]
optim_wrapper = dict(
    type="AutocastOptimWrapper",
    precision="gpu",  # The CPU routing kernels work in float32.
    optimizer=dict(type="RAdam", lr=1e-3, foreach=True),
)

train_dataloader = dict(batch_size=32, collate_fn=dict(type="caps_plugins.collate_clouds"))
val_dataloader = train_dataloader
test_dataloader = val_dataloader
val_evaluator = [dict(type="Accuracy"), dict(type="ChamferDistance")]
test_evaluator = val_evaluator
