"""The value that capsule layers pass to each other."""

from typing import NamedTuple

import torch
from torch import Tensor


class Capsules(NamedTuple):
    """`N` capsules at each of any number of positions `*S`.

    Attributes:
        pose: `[B, *S, N, D]` instantiation parameters of each capsule.
        activation: `[B, *S, N]` presence of each capsule.
    """

    pose: Tensor
    activation: Tensor

    @staticmethod
    def from_vectors(pose: Tensor) -> "Capsules":
        """Create capsules from `pose`, `[B, *S, N, D]`, with its lengths as activations."""
        return Capsules(pose, torch.linalg.vector_norm(pose, dim=-1))
