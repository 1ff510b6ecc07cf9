# Table IX: one block, with CTN routing. The paper gives no counts, so these are those of Eq. 13.
_base_ = ["../ncaps/ncaps_cifar10.py"]

model = dict(network=dict(blocks=[(32, 32, 32)], final_caps=32))
