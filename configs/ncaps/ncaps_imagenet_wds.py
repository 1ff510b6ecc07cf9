# From WebDataset shards with timm's _info.json.
_base_ = ["ncaps_imagenet.py"]

train_dataloader = dict(
    sampler=None,
    dataset=dict(
        _delete_=True,
        type="WebDatasetImages",
        root=None,
        split="train",
        val_shards=0,
        pipeline=_base_.train_dataloader.dataset.pipeline,
    ),
)
val_dataloader = dict(
    sampler=None,
    dataset=dict(
        _delete_=True,
        type="WebDatasetImages",
        root=None,
        split="test",
        pipeline=_base_.val_dataloader.dataset.pipeline,
    ),
)
test_dataloader = val_dataloader
