# Trains on a third of the elevations and tests on the others, as in matrix capsules.
_base_ = ["../ncaps/ncaps_smallnorb.py"]

train_dataloader = dict(dataset=dict(held_out="elevation"))
val_dataloader = train_dataloader
test_dataloader = train_dataloader
