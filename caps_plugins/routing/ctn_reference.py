"""The unfolded equations of CTN routing, as a reference for tests and benchmarks."""

import torch
from torch.nn import functional

from caps_plugins.capsules import Capsules
from caps_plugins.routing.ctn import CTNRouting


def compute_literal_ctn(routing: CTNRouting, capsules: Capsules) -> Capsules:
    """Compute `routing(capsules)` equation by equation.

    Args:
        routing: The source of the weights, with `vote_first=False`.
        capsules: `[B, *S, in_caps, in_dim]` children.
    """
    pose, activation = capsules
    by_type = pose.movedim(-2, 1)  # Eq. 1
    normalized = functional.layer_norm(by_type, by_type.shape[2:], eps=routing.eps).movedim(1, -2)
    normalized = normalized * (routing.gain * activation)[..., None]  # Eq. 2 to 5
    if routing.mixes:
        mixed = (routing.compute_mix_weights()[:, None] * normalized).sum(
            dim=-2, keepdim=True
        )  # Eq. 7
        normalized = torch.cat([normalized, mixed], dim=-2)  # Eq. 8
    voted = (routing.vote @ normalized).flatten(-2)  # Eq. 9
    new_activation = routing.to_activation(voted).sigmoid()  # Eq. 10
    new_pose = routing.to_pose(torch.cat([voted, new_activation], dim=-1))
    return Capsules(new_pose.unflatten(-1, (routing.out_caps, -1)), new_activation)
