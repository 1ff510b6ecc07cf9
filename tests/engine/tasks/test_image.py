import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from caps_plugins import engine, registry
from caps_plugins.engine.tasks.batch_augmentation import AugmentingPreprocessor
from caps_plugins.engine.tasks.image import ImageClassifier
from caps_plugins.losses import MarginLoss, SpreadLoss


@pytest.mark.parametrize(
    ("config", "options", "size"),
    [
        ("capsnet_mnist", {"channels": 4, "caps": 1}, 10 * 16),
        ("capsule_head_folder", {"backbone": "test_resnet", "pretrained": False}, 10 * 16),
        ("ncaps_imagenet", {"blocks": [(2, 2, 2)], "head_hidden_size": 7}, 7),
    ],
)
def test_inferred_scores_match_the_loss_input(config, options, size):
    cfg = engine.load_config(config, options={"model.network": {**options, "num_classes": 10}})
    model = registry.MODELS.build(cfg.model).eval()
    images = torch.rand(2, 1 if "mnist" in config else 3, 28, 28)
    output, result = model(images), model.infer({"images": images})
    if "mnist" not in config:
        output = output.softmax(dim=1) if "imagenet" in config else output.sigmoid()
    assert_close(result.scores, getattr(output, "scores", output))
    assert result.embedding.shape == (2, size)
    if size == 160:  # A class capsule's length is its score.
        assert_close(result.embedding.view(2, 10, 16).norm(dim=2), result.scores)


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.operators.add(operator.overloadpacket)
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize("loss", [nn.CrossEntropyLoss, MarginLoss, SpreadLoss])
def test_augmented_loss_step_transfers_nothing_between_host_and_device(loss):
    network = nn.Sequential(nn.Flatten(), nn.Linear(64, 3))
    network.num_classes = 3
    preprocessor = AugmentingPreprocessor(
        2, True, erase=0.5, rotate=10, zoom=1.2, warp=0.5, operation_count=2
    )
    task = ImageClassifier(network, loss(), preprocessor, mixup_alpha=0.2)
    images = torch.randint(256, (4, 1, 8, 8), dtype=torch.uint8)
    target = torch.eye(3)[[0, 1, 2, 0]]  # On a CPU, class indices would be range-checked.
    with OperatorRecorder() as recorder:
        batch = task.data_preprocessor({"images": images, "target": target}, training=True)
        task(**batch, mode="loss")["loss_class"].backward()
    aten = torch.ops.aten
    assert aten._sample_dirichlet in recorder.operators
    assert not recorder.operators & {aten._local_scalar_dense, aten.lift_fresh, aten.nonzero}
