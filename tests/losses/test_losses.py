import pytest
import torch
from torch.nn.functional import one_hot
from torch.testing import assert_close

from caps_plugins.losses import ChamferLoss, MarginLoss, SpreadLoss

ACTIVATION, TARGET = torch.tensor([[0.8, 0.5, 0.1]]), torch.tensor([0])


def test_losses_match_manually_computed_values():
    assert_close(SpreadLoss(margin=0.5)(ACTIVATION, TARGET), torch.tensor(0.04))
    assert_close(MarginLoss()(ACTIVATION, TARGET), torch.tensor(0.1**2 + 0.5 * 0.4**2))
    assert ChamferLoss()(torch.zeros(1, 2, 3), torch.ones(1, 1, 3)) == 6


@pytest.mark.parametrize("loss", [MarginLoss(), SpreadLoss(margin=0.4)])
def test_one_hot_weights_equal_class_indices(loss):
    activation, target = torch.rand(9, 6), torch.randint(6, (9,))
    assert_close(loss(activation, one_hot(target, 6)), loss(activation, target))


def test_soft_spread_loss_equals_pairwise_sum():
    activation, weights = torch.rand(5, 7, requires_grad=True), torch.rand(5, 7)
    violations = (0.3 - activation[:, :, None] + activation[:, None]).relu().square() * (
        1 - torch.eye(7)
    )
    expected = (weights[:, :, None] * (1 - weights[:, None]) * violations).sum() / 5
    actual = SpreadLoss(margin=0.3)(activation, weights)
    assert_close(actual, expected)
    assert_close(torch.autograd.grad(actual, activation), torch.autograd.grad(expected, activation))


@pytest.mark.parametrize("loss", [MarginLoss(), SpreadLoss()])
def test_nan_propagates_and_invalid_targets_are_rejected(loss):
    assert loss(torch.tensor([[0.5, torch.nan]]), TARGET).isnan()
    with pytest.raises(ValueError, match="class IDs from 0 to 2, got 3 to 3"):
        loss(ACTIVATION, torch.tensor([3]))


@pytest.mark.parametrize("loss_class", [MarginLoss, SpreadLoss])
def test_loss_accepts_openmmlab_arguments(loss_class):
    logits, target = torch.randn(3, 4), torch.tensor([0, 3, 1])
    loss = loss_class(use_sigmoid=True, loss_weight=2)
    actual = loss(logits, target, weight=torch.tensor([1.0, 0, 1]), avg_factor=5)
    assert_close(actual, 2 * 2 / 5 * loss_class()(logits[::2].sigmoid(), target[::2]))
