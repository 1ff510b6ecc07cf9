"""The OpenMMLab adapters in mmpretrain configs, on mmengine's stock Runner."""

import pytest
import timm
import torch
from mmengine.runner import Runner
from torch.testing import assert_close

from caps_plugins.engine.openmmlab.backbones import NCapsBackbone, NCapsV2Backbone
from caps_plugins.engine.openmmlab.heads import CapsuleClsHead
from caps_plugins.losses import MarginLoss

SMALL_V1 = dict(type="caps_plugins.NCapsBackbone", blocks=[(2, 2, 2)] * 2, stem_channels=8)
SMALL_V2 = dict(type="caps_plugins.NCapsV2Backbone", blocks=[(2, 1)] * 2, stem_channels=8)
CAPSULE_HEAD = dict(type="caps_plugins.CapsuleClsHead", caps=4)
SPREAD_LOSS = dict(type="caps_plugins.SpreadLoss", margin=0.5)
MARGIN_LOSS_OF_LOGITS = dict(type="caps_plugins.MarginLoss", use_sigmoid=True)


@pytest.fixture
def make_sample():
    structures = pytest.importorskip("mmpretrain.structures")
    return lambda label: structures.DataSample().set_gt_label(label)


def make_runner(work_dir, make_sample, in_channels=3, epochs=12, **model):
    images = torch.randn(3, in_channels, 16, 16)
    dataset = [
        dict(inputs=images[index % 3], data_samples=make_sample(index % 3)) for index in range(12)
    ]
    loader = dict(
        dataset=dataset,
        batch_size=6,
        sampler=dict(type="DefaultSampler", shuffle=False),
        collate_fn=dict(type="default_collate"),
    )
    return Runner(
        model=dict(type="ImageClassifier", **model),
        work_dir=str(work_dir),
        train_dataloader=loader,
        train_cfg=dict(by_epoch=True, max_epochs=epochs, val_interval=epochs + 1),
        optim_wrapper=dict(optimizer=dict(type="Adam", lr=1e-2)),
        test_dataloader=loader,
        test_cfg={},
        test_evaluator=dict(type="Accuracy"),
        default_hooks=dict(checkpoint=None),
        default_scope="mmpretrain",
        randomness=dict(seed=0),
        log_level="ERROR",
        experiment_name=work_dir.name,
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        dict(backbone=SMALL_V1, head=dict(CAPSULE_HEAD, in_channels=34)),
        dict(backbone=SMALL_V2, head=dict(CAPSULE_HEAD, in_channels=32, loss=SPREAD_LOSS)),
        dict(
            backbone=SMALL_V2,
            neck=dict(type="GlobalAveragePooling"),
            head=dict(
                CAPSULE_HEAD,
                in_channels=32,
                loss=dict(type="CrossEntropyLoss", _scope_="mmpretrain"),
            ),
        ),
        dict(
            backbone=SMALL_V2,
            neck=dict(type="GlobalAveragePooling"),
            head=dict(type="LinearClsHead", in_channels=32, loss=MARGIN_LOSS_OF_LOGITS),
        ),
    ],
    ids=["margin", "spread", "cross_entropy", "linear_head"],
)
def test_stock_runner_fits_three_images(model, tmp_path, make_sample):
    model = {**model, "head": dict(model["head"], num_classes=3)}
    runner = make_runner(tmp_path, make_sample, **model)
    runner.train()
    assert runner.test()["accuracy/top1"] == 100


@pytest.mark.slow
def test_init_cfg_loads_zoo_weights_and_frozen_stages_keep_them(tmp_path, make_sample):
    pretrained = timm.create_model("ncapsv2_nano", pretrained=True).state_dict()
    backbone = dict(
        type="caps_plugins.NCapsV2Backbone",
        arch="ncapsv2_nano",
        in_channels=1,
        frozen_stages=1,
        init_cfg=dict(type="Pretrained", checkpoint="ncapsv2_nano_fashion_mnist", prefix="network"),
    )
    head = dict(CAPSULE_HEAD, in_channels=256, num_classes=3)
    model = make_runner(tmp_path, make_sample, 1, epochs=1, backbone=backbone, head=head).train()
    for key, value in model.backbone.state_dict().items():
        assert torch.equal(value, pretrained[key]) == key.startswith(("stem.", "blocks.0.")), key


def test_backbone_returns_the_timm_entrys_maps_and_drops_later_blocks():
    network, images = timm.create_model("ncapsv2_nano").eval(), torch.randn(2, 3, 16, 16)
    backbone = NCapsV2Backbone("ncapsv2_nano", out_indices=(0, -2)).eval()
    assert not backbone.load_state_dict(network.state_dict(), strict=False).missing_keys
    expected = network.forward_intermediates(images, [0, 2], intermediates_only=True)
    assert_close(backbone(images), tuple(expected))
    assert backbone.out_channels == [32, 128]
    assert len(backbone.blocks) == 2


def test_norm_eval_keeps_running_statistics():
    backbone = NCapsBackbone(blocks=[(2, 2, 2)], norm_eval=True).train()
    backbone(torch.randn(2, 3, 8, 8) + 5)
    assert not backbone.stem.norm.running_mean.any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(arch="ncaps"), "Unknown arch 'ncaps'"),
        (dict(out_indices=(2,)), r"among 2 feature levels, got \(2,\)"),
        (dict(frozen_stages=2), "from -1 to 1, got 2"),
    ],
)
def test_backbone_rejects_invalid_options(options, message):
    with pytest.raises(ValueError, match=message):
        NCapsV2Backbone(blocks=[(2, 1)], **options)


@pytest.mark.slow
def test_head_uses_soft_targets_and_predicts_without_samples(make_sample):
    head, feats, target = CapsuleClsHead(3, 8), (torch.randn(2, 8, 4, 4),), torch.rand(2, 3)
    activation = head.capsules(feats[0]).activation
    samples = [make_sample(0).set_gt_score(row) for row in target]
    assert_close(head.loss(feats, samples)["loss"], MarginLoss()(activation, target))
    assert_close(torch.stack([sample.pred_score for sample in head.predict(feats)]), activation)
