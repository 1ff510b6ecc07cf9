import pytest
import torch
from support.training import TINY_POINTCAPS
from torch.testing import assert_close

from caps_plugins.engine.checkpoint.transfer import match_class_names, transfer_weights
from caps_plugins.registry import MODELS

TINY_V2 = dict(samples=[16], widths=[8], depths=[0], neighbours=8, parts=4)


def build_task(cfg):
    task = torch.nn.ModuleDict({"network": MODELS.build(cfg)})
    for parameter in task.parameters():  # Many weights start equal for all classes.
        parameter.data += 0.1 * torch.randn_like(parameter)
    return task.eval()


def transfer_network(source_cfg, target_cfg, source_names, target_names):
    source, target = build_task(source_cfg), build_task(target_cfg)
    dataset_meta = {"classes": source_names, "parts_per_class": source_cfg.get("parts_per_class")}
    checkpoint = {"state_dict": source.state_dict(), "meta": {"dataset_meta": dataset_meta}}
    target.load_state_dict(transfer_weights(checkpoint, target, target_names))
    return source.network, target.network


@pytest.mark.parametrize(
    "cfg",
    [
        *(
            dict(type="PointCaps", class_routing=r, **TINY_POINTCAPS)
            for r in ("dynamic", "em", "ctn")
        ),
        dict(type="PointCapsV2", **TINY_V2),
    ],
)
def test_permuted_classes_keep_their_scores(cfg):
    cfg = {**cfg, "num_classes": 3}
    source, target = transfer_network(cfg, cfg, "abc", "CAB")
    pos = torch.randn(40, 3)
    assert_close(target(None, pos).scores, source(None, pos).scores[:, [2, 0, 1]])


def test_known_classes_keep_their_logits_among_new_ones():
    cfg = dict(type="NCaps", blocks=[(2, 2, 2)], stem_channels=4, num_classes=3)
    source, target = transfer_network(cfg, {**cfg, "num_classes": 4}, "abc", "xcya")
    images = torch.randn(2, 3, 16, 16)
    assert_close(target(images)[:, [1, 3]], source(images)[:, [2, 0]])
    with pytest.raises(ValueError, match="num_classes=None"):
        transfer_network(cfg, cfg, "abc", "xcya")


def test_parts_move_with_their_class():
    cfgs = (
        dict(type="PointCapsV2Segmenter", parts_per_class=p, **TINY_V2) for p in ([2, 3], [3, 1, 2])
    )
    source, target = transfer_network(*cfgs, "ab", "bxa")
    pos = torch.randn(40, 3)
    expected = source(None, pos, category=torch.tensor([1])).logits[:, 2:]
    assert_close(target(None, pos, category=torch.tensor([0])).logits[:, :3], expected)


def test_names_match_without_case_unless_ambiguous():
    source = ["Chair", "cafe\u0301", "AB", "ab"]
    actual = match_class_names(source, ["caf\u00e9", "chair", "Ab", "ab"])
    assert actual == ["cafe\u0301", "Chair", "Ab", "ab"]
