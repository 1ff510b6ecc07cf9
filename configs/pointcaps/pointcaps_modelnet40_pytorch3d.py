# Trains on PyTorch3D's own Chamfer loss, which has to be installed. The built-in one equals it.
_base_ = ["pointcaps_modelnet40.py"]

model = dict(reconstruction_loss=dict(backend="pytorch3d"))
