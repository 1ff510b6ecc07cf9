# The control: max pooling replaces routing, so all points of a tile get the same context.
_base_ = ["pointcaps_scenes.py"]

model = dict(network=dict(routing=None))
