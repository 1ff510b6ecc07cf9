# From train.tar and val.tar.
_base_ = ["ncaps_imagenet.py"]

train_dataloader = dict(dataset=dict(type="ImageTar"))
val_dataloader = dict(dataset=dict(type="ImageTar"))
test_dataloader = val_dataloader
