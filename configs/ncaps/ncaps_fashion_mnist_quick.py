# A reduced-width column A with three blocks, for a few minutes on a CPU.
_base_ = ["ncaps_fashion_mnist.py"]

model = dict(
    network=dict(
        blocks=[(3, 3, 3), (8, 8, 8), (12, 12, 12)], stem_channels=16, stem_stride=1, final_caps=12
    )
)
train_dataloader = dict(dataset=dict(pipeline=[dict(type="RandomHorizontalFlip")]))
val_dataloader = dict(dataset=dict(pipeline=[]))
test_dataloader = val_dataloader
optim_wrapper = dict(optimizer=dict(type="AdamW", lr=2e-3, weight_decay=0.2))
train_cfg = dict(max_epochs=12)
