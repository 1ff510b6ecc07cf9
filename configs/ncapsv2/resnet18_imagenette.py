# The baseline for ncapsv2_small_imagenette, with the same recipe.
_base_ = ["ncapsv2_small_imagenette.py"]

model = dict(network=dict(type="resnet18"))
