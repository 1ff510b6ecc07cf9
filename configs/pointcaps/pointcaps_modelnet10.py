# The paper's model, on positions alone.
_base_ = ["pointcaps_modelnet40.py"]

model = dict(network=dict(num_classes=10))
train_dataloader = dict(dataset=dict(name="modelnet10"))
val_dataloader = dict(dataset=dict(name="modelnet10"))
test_dataloader = val_dataloader
