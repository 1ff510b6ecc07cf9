# The reduced-width model, with a fifth of each training cloud replaced by outliers (Fig. 4).
_base_ = ["../pointcaps/pointcaps_modelnet10_quick.py"]

train_dataloader = dict(
    dataset=dict(
        pipeline=[
            *_base_.train_dataloader.dataset.pipeline,
            dict(type="AddOutliers", fraction=0.2),
        ]
    )
)
