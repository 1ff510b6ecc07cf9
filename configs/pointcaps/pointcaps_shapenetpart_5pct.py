# Table 4, from the part labels of 5% of the shapes.
_base_ = ["pointcaps_shapenetpart_1pct.py"]

train_dataloader = dict(dataset=dict(label_fraction=0.05))
