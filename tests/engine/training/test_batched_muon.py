import torch
from torch import nn
from torch.testing import assert_close

from caps_plugins.engine.training.batched_muon import BatchedMuon


def make_parameters(*shapes):
    torch.manual_seed(0)
    parameters = [nn.Parameter(torch.randn(shape)) for shape in shapes]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    return parameters


def test_padding_does_not_change_an_update():
    shapes = (12, 40), (50, 20), (16, 16)
    together, alone = make_parameters(*shapes), make_parameters(*shapes)

    BatchedMuon(together, lr=0.1).step()
    for parameter in alone:
        BatchedMuon([parameter], lr=0.1).step()

    assert_close(together, alone)


def test_matrix_update_is_nearly_orthogonal_and_descends():
    (matrix,) = make_parameters((64, 16))
    before = matrix.detach().clone()

    BatchedMuon([matrix], lr=1.0, weight_decay=0).step()

    singular_values = torch.linalg.svdvals((before - matrix) / (0.2 * 64**0.5))
    assert 0.6 < singular_values.min() <= singular_values.max() < 1.25
    assert ((before - matrix) * matrix.grad).sum() > 0


def test_vectors_follow_adam():
    actual, expected = make_parameters((7,), (3, 30)), make_parameters((7,), (3, 30))
    optimizers = BatchedMuon(actual, lr=0.1), torch.optim.Adam(expected, 0.1, betas=(0.9, 0.99))

    for optimizer in 2 * optimizers:
        optimizer.step()

    assert_close(actual, expected)


def test_channels_last_convolution_is_updated_as_its_flattened_matrix():
    kernels = make_parameters((16, 4, 3, 3), (40, 3, 3, 3))
    matrices = make_parameters((16, 36), (40, 27))
    for kernel in kernels:
        kernel.data = kernel.data.contiguous(memory_format=torch.channels_last)

    BatchedMuon(kernels, lr=0.1).step()
    BatchedMuon(matrices, lr=0.1).step()

    assert_close([kernel.flatten(1) for kernel in kernels], matrices)
