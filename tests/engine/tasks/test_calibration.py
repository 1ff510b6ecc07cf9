import json

import pytest
import torch

from caps_plugins import engine
from caps_plugins.engine.tasks.calibration import Calibration


def sample_clusters(count):
    return 10 + 5 * torch.eye(16)[torch.randint(4, (count,))] + 0.5 * torch.randn(count, 16)


def test_accepts_95_percent_of_ordinary_embeddings_and_rejects_others():
    torch.manual_seed(0)
    calibration = Calibration.fit(sample_clusters(500), sample_clusters(999))
    restored = Calibration.deserialize(json.loads(json.dumps(calibration.serialize())))
    ordinary, other = sample_clusters(4000), sample_clusters(200).roll(6, dims=1)

    assert calibration.accepts(ordinary).float().mean() == pytest.approx(0.95, abs=0.02)
    assert not calibration.accepts(other).any()
    assert torch.equal(restored.accepts(ordinary), calibration.accepts(ordinary))


def test_outlier_prototypes_reject_embeddings_near_a_class():
    torch.manual_seed(0)
    center = 10 + 5 * torch.eye(16)[0] + 1.5 * torch.eye(16)[9]
    known, unseen = center + 0.1 * torch.randn(2, 100, 16)
    splits = sample_clusters(500), sample_clusters(999)

    calibration = Calibration.deserialize(Calibration.fit(*splits, known).serialize())

    assert Calibration.fit(*splits).accepts(unseen).all()
    assert not calibration.accepts(unseen).any()
    accepted_fraction = calibration.accepts(sample_clusters(4000)).float().mean()
    assert accepted_fraction == pytest.approx(0.95, abs=0.02)


def test_two_validation_samples_do_not_make_the_threshold_strict():
    torch.manual_seed(0)
    training = sample_clusters(100)

    assert Calibration.fit(training, training[:2]).accepts(training).all()


def test_equal_embeddings_can_be_calibrated():
    embeddings = torch.ones(3, 4)

    assert Calibration.fit(embeddings, embeddings[:1]).accepts(embeddings).all()


def test_corrupt_calibration_is_rejected():
    with pytest.raises(ValueError, match="calibration is corrupt"):
        Calibration.deserialize({"threshold": 0.5, "tensors": "AAAA"})


@pytest.mark.slow
def test_training_calibrates_and_export_preserves_it(image_run, tmp_path):
    export = engine.export(image_run, tmp_path / "export")
    files = sorted((image_run.parent / "data" / "train").rglob("*.png"))

    trained, exported = (
        [prediction.in_distribution for prediction in engine.Predictor(model).stream(files)]
        for model in (image_run, export)
    )

    assert trained == exported
    assert set(trained) <= {True, False}
    assert sum(trained) > len(files) / 2
