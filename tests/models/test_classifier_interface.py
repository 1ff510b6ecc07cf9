"""`reset_classifier`, class transfer and SyncBatchNorm conversion, on every network."""

from copy import deepcopy

import pytest
import torch
from mmengine.model import convert_sync_batchnorm, revert_sync_batchnorm
from mmengine.runner.checkpoint import get_state_dict, load_state_dict
from support.networks import CLASSIFIERS, NETWORKS, SEGMENTERS, compute_scores, make_inputs
from torch import nn
from torch.testing import assert_close

from caps_plugins import create_model
from caps_plugins.models.class_axes import ClassAxis, adapt_state_dict, find_class_axes


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_reset_classifier_replaces_only_class_dependent_weights(name):
    network = CLASSIFIERS[name](3).double().eval()
    before, classifier = deepcopy(network.state_dict()), network.get_classifier()
    class_axes = find_class_axes(network)
    assert network.get_classifier() is classifier

    network.reset_classifier(5)

    assert network.num_classes == 5
    assert not any(module.training for module in network.modules())
    assert compute_scores(network, make_inputs(network, torch.float64)).shape == (3, 5)
    CLASSIFIERS[name](5).load_state_dict(network.state_dict())
    if "ctn" not in name:  # CTN routing also has weights of its children, which are replaced.
        after = network.state_dict()
        assert {key for key in before if not torch.equal(before[key], after[key])} == {*class_axes}


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_reordered_classes_keep_their_scores(name):
    source, target = (CLASSIFIERS[name](3).double().eval() for _ in range(2))
    target.load_state_dict(adapt_state_dict(target, source.state_dict(), "abc", "cab"))
    inputs = make_inputs(source, torch.float64)
    assert_close(compute_scores(target, inputs), compute_scores(source, inputs)[:, [2, 0, 1]])


def test_unmatched_classes_keep_their_initial_weights():
    source, target = CLASSIFIERS["capsnet"](3), CLASSIFIERS["capsnet"](2)
    key = "decoder.0.weight"
    assert find_class_axes(source)[key] == [ClassAxis(1, 16)]
    adapted = adapt_state_dict(target, source.state_dict(), "abc", "xb")
    assert_close(adapted[key][:, :16], target.state_dict()[key][:, :16])
    assert_close(adapted[key][:, 16:], source.state_dict()[key][:, 16:32])
    disjoint = adapt_state_dict(target, source.state_dict(), "abc", "xy")
    assert_close(disjoint[key], target.state_dict()[key])
    with pytest.raises(ValueError, match="for 4 source classes, got"):
        adapt_state_dict(target, source.state_dict(), "abcd", "xb")


@pytest.mark.parametrize("name", SEGMENTERS)
def test_reset_classifier_of_segmenter(name):
    network = SEGMENTERS[name]([3, 2]).eval()
    network.reset_classifier([1, 2, 4])
    SEGMENTERS[name]([1, 2, 4]).load_state_dict(network.state_dict())
    logits = network(*make_inputs(network), category=torch.tensor([2, 2, 2])).logits
    assert logits.isfinite().all(dim=0).tolist() == [False] * 3 + [True] * 4


@pytest.mark.parametrize("name", SEGMENTERS)
def test_parts_move_with_their_class(name):
    source, target = (SEGMENTERS[name](parts).double().eval() for parts in ([3, 2], [2, 1, 3]))
    for parameter in source.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)  # The probe starts at 0.
    target.load_state_dict(adapt_state_dict(target, source.state_dict(), "ab", "bxa", [3, 2]))
    inputs = make_inputs(source, torch.float64)
    expected = source(*inputs, category=torch.tensor([0, 1, 0])).logits
    actual = target(*inputs, category=torch.tensor([2, 0, 2])).logits
    assert_close(actual[:, [3, 4, 5, 0, 1]], expected)
    assert adapt_state_dict(target, {}, "ab", "bxa") == {}
    with pytest.raises(ValueError, match="requires source_parts_per_class"):
        adapt_state_dict(target, source.state_dict(), "ab", "bxa")


def test_create_model_with_new_class_count_keeps_pretrained_features():
    name, pos = "pointcapsv2_modelnet40", torch.randn(600, 3)
    original, six, headless = (create_model(name, True, num_classes=n) for n in (40, 6, 0))
    assert (len(original.classes), six.classes) == (40, None)
    assert_close(six.encode(None, pos), original.encode(None, pos))
    features = headless(None, pos).scores
    for network in (original, six):
        assert_close(network(None, pos).scores, network.get_classifier()(features).softmax(dim=1))
    with pytest.raises(ValueError, match="takes parts_per_class, got num_classes=6"):
        create_model("pointcapsv2_shapenetpart", num_classes=6)


CONVERSIONS = {
    "torch": nn.SyncBatchNorm.convert_sync_batchnorm,
    "mmengine": convert_sync_batchnorm,
    "reverted": lambda network: revert_sync_batchnorm(convert_sync_batchnorm(network)),
}


@pytest.mark.parametrize("conversion", CONVERSIONS)
@pytest.mark.parametrize("name", [name for name in NETWORKS if "routing" not in name])
def test_sync_batch_norm_conversion_preserves_outputs_and_keys(name, conversion):
    network = NETWORKS[name]()
    converted, inputs = CONVERSIONS[conversion](deepcopy(network)), make_inputs(network)
    assert not any(isinstance(m, nn.BatchNorm1d | nn.BatchNorm2d) for m in converted.modules())
    for training in (True, False):
        outputs = []
        for model in (converted, network):
            torch.manual_seed(0)
            outputs.append(model.train(training)(*inputs))
        assert_close(*outputs)
    assert_close(converted.state_dict(), network.state_dict())
    converted.load_state_dict(network.state_dict())


def test_mmengine_saves_and_loads_row_norm_under_batch_norm_keys():
    source, target = NETWORKS["pointcapsv2"](), NETWORKS["pointcapsv2"]()
    source(*make_inputs(source))
    state_dict = get_state_dict(source)
    assert {"part_norm.weight", "part_norm.running_mean"} < state_dict.keys()
    load_state_dict(target, state_dict, strict=True)
    assert_close(target.state_dict(), source.state_dict())
