# Fig. 4: Gaussian noise moves each training point. Test it with `caps robustness`.
_base_ = ["../pointcaps/pointcaps_modelnet10.py"]

train_dataloader = dict(
    dataset=dict(
        pipeline=[
            *_base_.train_dataloader.dataset.pipeline,
            dict(type="AddNoise", std=0.05),
        ]
    )
)
