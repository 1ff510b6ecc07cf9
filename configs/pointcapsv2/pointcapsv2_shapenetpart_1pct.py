# From scratch, on 121 labeled shapes and nothing else.
_base_ = ["pointcapsv2_shapenetpart.py"]

train_dataloader = dict(batch_size=8, dataset=dict(label_fraction=0.01))
train_cfg = dict(max_epochs=150, val_interval=150)
# The last checkpoint is used, because selecting one would use the validation set's labels.
default_hooks = dict(checkpoint=dict(interval=10, save_best=None))
