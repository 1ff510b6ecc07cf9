# The optimizer and batch size are those of Section V-B. The paper gives no schedule or epochs.
_base_ = ["images.py", "ncaps_model.py"]
