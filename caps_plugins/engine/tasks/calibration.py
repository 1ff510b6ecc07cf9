"""Detection of inputs that are unlike a model's training data."""

import base64
import math
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor
from torch.nn.functional import normalize

ACCEPTED_PERCENT = 95
_ROUNDING_MARGIN = 1e-5  # An embedding varies this much with the batch that contains it.
_MAX_PROTOTYPE_COUNT, _MAX_OUTLIER_PROTOTYPE_COUNT, _MIN_SAMPLES_PER_PROTOTYPE = 64, 16, 4
_OUTLIER_WEIGHT = 0.5


class Calibration(NamedTuple):
    """Accepts an embedding whose direction from the training mean is near that of a prototype.

    Attributes:
        mean: `[D]`, the mean of the training embeddings.
        prototypes: `[M, D]`, unit vectors from k-means on the centered training embeddings.
        threshold: The lowest accepted result of `compute_similarity`.
        outlier_prototypes: `[O, D]`, the same for embeddings of generated outliers, or `None`.
    """

    mean: Tensor
    prototypes: Tensor
    threshold: float
    outlier_prototypes: Tensor | None = None

    @staticmethod
    def fit(training: Tensor, validation: Tensor, outliers: Tensor | None = None) -> "Calibration":
        """Fit the prototypes to `training`, `[N, D]`, and the threshold to `validation`, `[V, D]`.

        The threshold is a conformal quantile: a new input like the validation inputs passes with a
        probability of at least 95%. That needs `V` of 19 or more. With fewer, the threshold is
        the lowest similarity in both splits. `outliers`, `[O, D]`, are embeddings of inputs to
        reject, which a network may map near a class.
        """
        mean = training.float().mean(dim=0)
        calibration = Calibration(mean, _fit_prototypes(training, mean, _MAX_PROTOTYPE_COUNT), 0.0)
        if outliers is not None:
            prototypes = _fit_prototypes(outliers, mean, _MAX_OUTLIER_PROTOTYPE_COUNT)
            calibration = calibration._replace(outlier_prototypes=prototypes)
        rank = (100 - ACCEPTED_PERCENT) * (len(validation) + 1) // 100
        reference = validation if rank else torch.cat([training, validation])
        threshold = calibration.compute_similarity(reference).kthvalue(max(1, rank)).values.item()
        return calibration._replace(threshold=threshold - _ROUNDING_MARGIN)

    def compute_similarity(self, embeddings: Tensor) -> Tensor:
        """Return the `[B]` scores of `[B, D]` CPU embeddings.

        A score is the cosine with the nearest prototype, minus half of the cosine with the nearest
        outlier prototype.
        """
        directions = normalize(embeddings.float() - self.mean, dim=1)
        similarity = (directions @ self.prototypes.T).amax(dim=1)
        if self.outlier_prototypes is None:
            return similarity
        return similarity - _OUTLIER_WEIGHT * (directions @ self.outlier_prototypes.T).amax(dim=1)

    def accepts(self, embeddings: Tensor) -> Tensor:
        """Return a `[B]` mask of the `[B, D]` CPU embeddings that are in distribution."""
        return self.compute_similarity(embeddings) >= self.threshold

    def serialize(self) -> dict[str, Any]:
        """Return JSON values: `threshold`, and `tensors` as base64-encoded safetensors."""
        tensors = {"mean": self.mean, "prototypes": self.prototypes.half()}
        if self.outlier_prototypes is not None:
            tensors["outlier_prototypes"] = self.outlier_prototypes.half()
        content = safetensors.torch.save(tensors)
        return {"threshold": self.threshold, "tensors": base64.b64encode(content).decode()}

    @staticmethod
    def deserialize(stored: Mapping[str, Any]) -> "Calibration":
        """Invert `serialize`, or raise ValueError if `stored` is not its output."""
        try:
            tensors = safetensors.torch.load(base64.b64decode(stored["tensors"]))
            upcast = {name: tensor.float() for name, tensor in tensors.items()}
            return Calibration(threshold=float(stored["threshold"]), **upcast)
        except (KeyError, TypeError, ValueError, safetensors.SafetensorError) as error:
            raise ValueError(f"The model's calibration is corrupt ({error!r}).") from error


def _fit_prototypes(embeddings: Tensor, mean: Tensor, max_count: int) -> Tensor:
    """Return at most `max_count` unit vectors, by k-means on the directions from `mean`."""
    from scipy.cluster.vq import kmeans2

    directions = normalize(embeddings.double() - mean, dim=1).unique(dim=0)
    count = min(max_count, math.ceil(len(directions) / _MIN_SAMPLES_PER_PROTOTYPE))
    with warnings.catch_warnings(action="ignore"):  # An empty cluster keeps its last center.
        centers = kmeans2(directions.numpy(), count, minit="++", rng=0)[0]
    return normalize(torch.from_numpy(centers), dim=1).half().float()  # As stored.
