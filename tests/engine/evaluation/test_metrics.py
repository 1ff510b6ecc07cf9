import pytest
import torch

from caps_plugins.engine.evaluation.metrics import Accuracy
from caps_plugins.engine.tasks.base import make_class_results


def test_topk_accuracy_matches_worked_example():
    scores = torch.tensor(
        [
            [0.7, 0.2, 0.1],  # The target ranks first.
            [0.2, 0.7, 0.1],  # Second.
            [0.4, 0.4, 0.2],  # Second, because a tie goes to the lower index.
            [0.7, 0.2, 0.1],  # Third.
            [torch.nan] * 3,  # Incorrect for every k.
        ]
    )
    metric = Accuracy(topk=(1, 2, 5))
    metric.process(None, make_class_results(scores, torch.tensor([0, 0, 1, 2, 0])))
    assert metric.evaluate(5) == pytest.approx(
        {"accuracy": 20, "accuracy_top2": 60, "accuracy_top5": 80, "class_accuracy": 100 / 9}
    )


def test_topk_must_be_positive():
    with pytest.raises(ValueError, match=r"topk must be .* got 0"):
        Accuracy(topk=0)
