"""A training step must be replayable as a CUDA graph.

Meta tensors have no values, so a host read or a data-dependent shape raises.
"""

import pytest
import torch
from support.networks import NETWORKS, make_inputs
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

from caps_plugins.losses import ChamferLoss, LogLoss, MarginLoss, SpreadLoss


class RejectHostData(TorchFunctionMode):
    """Fails on any call that copies Python data or a CPU tensor to the device."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function not in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor)
        if function is torch.Tensor.__getitem__ and isinstance(args[1], tuple | list):
            assert not any(isinstance(index, list) for index in (args[1], *args[1]))
        result = function(*args, **(kwargs or {}))
        assert not (isinstance(result, torch.Tensor) and result.is_cpu), function
        return result


@pytest.mark.parametrize("name", NETWORKS)
def test_network_step_uses_no_host_data(name):
    network = NETWORKS[name]().to("meta").train()
    inputs = [x.to("meta") if torch.is_tensor(x) else x for x in make_inputs(network)]
    with RejectHostData():
        outputs = network(*inputs)
        outputs = outputs if isinstance(outputs, tuple) else [outputs]
        sum(output.sum() for output in outputs).backward()
    assert all((p.grad is not None) == p.requires_grad for p in network.parameters())


@pytest.mark.parametrize("loss_class", [MarginLoss, SpreadLoss, LogLoss, ChamferLoss])
@pytest.mark.parametrize("soft", [False, True])
def test_loss_uses_no_host_data(loss_class, soft):
    with torch.device("meta"):
        shape = (4, 9, 3) if loss_class is ChamferLoss else (4, 3)
        loss, output = loss_class(), torch.rand(shape, requires_grad=True)
        target = torch.rand(shape) if soft or len(shape) == 3 else torch.arange(4)
    with RejectHostData():
        loss(output, target).backward()
    assert output.grad.shape == shape


def test_spread_margin_is_updated_in_place():
    loss = SpreadLoss(margin=0.2)
    buffer = loss.margin
    loss.set_margin(0.7)
    assert_close(buffer, torch.tensor(0.7))


def test_host_data_detector_reports_a_new_tensor():
    with pytest.raises(AssertionError), RejectHostData():
        torch.empty(1, device="meta").new_tensor([1.0])
