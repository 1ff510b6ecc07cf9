# Fig. 4: a fifth of each training cloud is replaced by outliers. Test it with `caps robustness`.
_base_ = ["../pointcaps/pointcaps_modelnet10.py"]

train_dataloader = dict(
    dataset=dict(
        pipeline=[
            *_base_.train_dataloader.dataset.pipeline,
            dict(type="AddOutliers", fraction=0.2),
        ]
    )
)
