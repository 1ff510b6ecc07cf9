"""A hook that detects collapsed routing."""

import math
from functools import partial
from typing import Any, NamedTuple

import torch
from mmengine.hooks import Hook
from mmengine.runner import Runner
from torch import Tensor

from caps_plugins.capsules import Capsules
from caps_plugins.registry import HOOKS
from caps_plugins.routing import Routing

_MAX_SAMPLES = 8  # Couplings take up to a tenth of the votes' memory, so few samples are measured.


class RoutingHealth(NamedTuple):
    """Statistics of one routed layer, each from 0 to 1.

    Attributes:
        entropy: The mean normalized entropy of a child's couplings. 1 means uniform.
        in_use: The fraction of the `M` parents whose mean coupling is at least `0.1 / M`.
        saturated: The fraction of parents whose activation is above 0.99.
    """

    entropy: float
    in_use: float
    saturated: float

    @staticmethod
    def from_coupling(coupling: Tensor, activation: Tensor) -> "RoutingHealth":
        """Measure `coupling`, `[..., M]`, and the parents' `activation`, `[..., M]`."""
        rows = coupling.flatten(0, -2).float()
        parent_count = rows.shape[1]
        entropy = torch.special.entr(rows).sum(dim=1).mean() / math.log(max(2, parent_count))
        in_use = (rows.mean(dim=0) >= 0.1 / parent_count).float().mean()
        saturated = (activation > 0.99).float().mean()
        return RoutingHealth(entropy.item(), in_use.item(), saturated.item())

    def describe_collapse(self, parent_count: int) -> str | None:
        """Return how routing among `parent_count` parents has collapsed, or `None`."""
        used_count = round(self.in_use * parent_count)
        if self.saturated > 0.9:
            return f"{self.saturated:.0%} of the parents are saturated"
        if parent_count > 1 and used_count <= max(1, parent_count // 10):
            return f"only {used_count} of {parent_count} parents receive children"
        if self.entropy > 0.9999:
            return "the couplings are uniform, so the layer only averages"
        return None


@HOOKS.register_module()
class RoutingHealthHook(Hook):
    """Log each routed layer's statistics on an epoch's last batch, and warn once of a collapse."""

    def __init__(self) -> None:
        self.handles: list[Any] = []
        self.reported_layers: set[str] = set()

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        if not self.end_of_epoch(runner.train_dataloader, batch_idx):
            return
        for name, layer in runner.model.named_modules():
            if isinstance(getattr(layer, "routing", None), Routing) and hasattr(layer, "coupling"):
                callback = partial(self._log_routing_health, runner, name)
                self.handles.append(layer.register_forward_hook(callback))

    def after_train_iter(self, runner: Runner, *_: Any, **__: Any) -> None:
        while self.handles:
            self.handles.pop().remove()

    @torch.compiler.disable
    @torch.no_grad()
    def _log_routing_health(
        self, runner: Runner, name: str, layer: Any, inputs: tuple, parents: Capsules
    ) -> None:
        if isinstance(inputs[0], Capsules):
            inputs = (Capsules(*(tensor[:_MAX_SAMPLES] for tensor in inputs[0])),)
        try:
            coupling = layer.coupling(*inputs)
        except NotImplementedError:
            return
        health = RoutingHealth.from_coupling(coupling, parents.activation)
        values = health._asdict()
        summary = "  ".join(f"{key} {value:.3f}" for key, value in values.items())
        runner.logger.info(f"Routing in {name}: {summary}")
        runner.visualizer.add_scalars(
            {f"{name}/{k}": v for k, v in values.items()}, runner.iter + 1
        )
        problem = health.describe_collapse(coupling.shape[-1])
        is_uniform_by_design = getattr(layer.routing, "iterations", None) == 1
        if problem and name not in self.reported_layers and not is_uniform_by_design:
            self.reported_layers.add(name)
            runner.logger.warning(f"Routing has collapsed in {name}: {problem}.")
