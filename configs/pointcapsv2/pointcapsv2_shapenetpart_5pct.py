# From scratch, on 607 labeled shapes and nothing else.
_base_ = ["pointcapsv2_shapenetpart_1pct.py"]

train_dataloader = dict(batch_size=16, dataset=dict(label_fraction=0.05))
train_cfg = dict(max_epochs=60)
