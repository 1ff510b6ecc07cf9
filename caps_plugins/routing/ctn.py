"""Capsule-type normalization routing (NCaps, Section III)."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from caps_plugins.capsules import Capsules
from caps_plugins.ops.gate.api import apply_gate
from caps_plugins.ops.projection import project_capsules
from caps_plugins.routing.base import Routing, check_children
from caps_plugins.routing.factory import register_routing

torch.fx.wrap("check_children")
torch.fx.wrap("apply_gate")
torch.fx.wrap("project_capsules")


@register_routing("ctn")
class CTNRouting(Routing):
    """Normalizes each capsule type over all positions, mixes the types, and votes once.

    The parameters are the paper's. Gain, mix and vote (Eq. 5 to 9) are linear, so each call folds
    them into the weights of Eq. 10, and no votes are materialized. Eq. 6 divides by the sum of the
    gains' magnitudes here, since the sum of the gains can be 0.

    Args:
        in_caps: Number of children.
        in_dim: Pose size of a child.
        out_caps: Number of parents.
        out_dim: Pose size of a parent.
        mix: Append the mixed capsule of Eq. 7 and 8 (Table VII).
        vote: Apply Eq. 9, which Table VII calls fusion.
        vote_first: Vote, mix and then normalize (Table VIII). This order is not folded.
        eps: Added to the variance, and the minimum denominator of Eq. 6.
    """

    def __init__(
        self,
        in_caps: int | None,
        in_dim: int,
        out_caps: int,
        out_dim: int,
        *,
        mix: bool = True,
        vote: bool = True,
        vote_first: bool = False,
        eps: float = 1e-5,
    ) -> None:
        super().__init__(in_caps, in_dim, out_caps, out_dim)
        if in_caps is None:
            raise ValueError(
                "CTNRouting learns a weight per capsule type, so in_caps cannot be None."
                " For a point set use 'euclidean'."
            )
        if vote_first and not (mix and vote):
            raise ValueError("vote_first=True requires mix=True and vote=True.")
        self.mixes, self.vote_first, self.eps = mix, vote_first, eps
        self.in_features = in_caps * in_dim
        voter_count = in_caps + (mix and not vote_first)
        self.voted_caps = out_caps + vote_first if vote else voter_count
        self.gain = nn.Parameter(torch.empty(out_caps if vote_first else in_caps))  # Eq. 5
        if vote:
            self.vote = nn.Parameter(torch.empty(out_caps, voter_count))  # Eq. 9
        else:
            self.register_buffer("vote", torch.empty(voter_count, voter_count), persistent=False)
        self.to_activation = nn.Linear(self.voted_caps * in_dim, out_caps)  # Eq. 10
        self.to_pose = nn.Linear(self.voted_caps * in_dim + out_caps, out_caps * out_dim)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialize the weights to preserve pose variance, with activations near 0.5."""
        nn.init.ones_(self.gain)
        if isinstance(self.vote, nn.Parameter):
            nn.init.normal_(self.vote, std=1 / math.sqrt(self.vote.shape[1]))
        else:
            nn.init.eye_(self.vote)
        for layer, gain in ((self.to_activation, 0.5), (self.to_pose, 1.0)):
            nn.init.normal_(layer.weight, std=gain / math.sqrt(layer.in_features))
            nn.init.zeros_(layer.bias)

    def forward(self, capsules: Capsules) -> Capsules:
        """Route `capsules`, `[B, *S, N, in_dim]`, to `[B, *S, out_caps, out_dim]` parents."""
        pose, activation = capsules
        check_children(pose, activation, self.in_caps, self.in_dim)
        if self.vote_first:
            return self._vote_then_normalize(pose, activation)
        gated = apply_gate(pose, activation, self.eps)  # Eq. 4

        sizes = [self.voted_caps * self.in_dim, self.out_caps]
        weights = self.to_pose.weight.split(sizes, dim=1)  # Of the votes, and of the activations.
        weight = torch.cat([weights[0], self.to_activation.weight])
        folded = self._fold_mixing_matrix().T @ weight.unflatten(1, (self.voted_caps, self.in_dim))
        bias = torch.cat([self.to_pose.bias, self.to_activation.bias])
        parents = project_capsules(
            gated.reshape(-1, self.in_features), folded.flatten(1), bias, weights[1]
        )

        shape = pose.shape[:-2] + (self.out_caps,)  # noqa: RUF005 (FX cannot unpack a shape.)
        return Capsules(
            parents[0].reshape(shape + (self.out_dim,)),  # noqa: RUF005
            parents[1].reshape(shape),
        )

    def coupling(self, capsules: Capsules) -> Tensor:
        """Return `[B, *S, N, M]` normalized weight magnitudes, equal for all `capsules`."""
        if self.vote_first or isinstance(self.vote, nn.Parameter):
            weights = self.vote if self.vote_first else self._fold_mixing_matrix()
            fractions = functional.normalize(weights.detach().abs().T, p=1, dim=1)
            return fractions.expand(*capsules.pose.shape[:-1], -1)
        raise NotImplementedError("CTNRouting with vote=False has no couplings.")

    def compute_mix_weights(self) -> Tensor:
        """Return the weight of each capsule type in the mixed capsule (Eq. 6)."""
        return self.gain / self.gain.abs().sum().clamp_min(self.eps)

    def _fold_mixing_matrix(self) -> Tensor:
        """Fold gain, mix and vote into one matrix: `W [P; m.P] = (W[:, :N] + W[:, N] m) P`."""
        if not self.mixes:
            return self.vote * self.gain
        return (self.vote[:, :-1] + self.vote[:, -1:] * self.compute_mix_weights()) * self.gain

    def _vote_then_normalize(self, pose: Tensor, activation: Tensor) -> Capsules:
        mix = self.compute_mix_weights()
        voted = torch.cat([self.vote, mix[None] @ self.vote]) @ apply_gate(pose, activation)
        new_activation = self.to_activation(voted.flatten(-2)).sigmoid()
        gates = new_activation * self.gain
        gates = torch.cat([gates, (gates * mix).sum(dim=-1, keepdim=True)], dim=-1)
        normalized = apply_gate(voted, gates, self.eps).flatten(-2)
        new_pose = self.to_pose(torch.cat([normalized, new_activation], dim=-1))
        return Capsules(new_pose.unflatten(-1, (self.out_caps, self.out_dim)), new_activation)
