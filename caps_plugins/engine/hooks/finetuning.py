"""Hooks for fine-tuning: freezing modules, and initializing the classifier by a linear probe."""

from collections.abc import Sequence
from typing import Any

import torch
from mmengine.dist import all_gather_object
from mmengine.hooks import Hook
from mmengine.runner import Runner
from torch import Tensor, nn
from torch.nn import functional

from caps_plugins.engine.hooks.transfer import get_unwrapped_model, is_resuming
from caps_plugins.registry import HOOKS


@HOOKS.register_module()
class FreezeHook(Hook):
    """Freeze part of a task model's network. Under DDP, set `find_unused_parameters=True`.

    Args:
        trainable: Dotted names of the network's modules that train. The others keep their
            weights and run in eval mode. `None` freezes no weights.
        statistics: Keep every batch normalization layer's loaded running statistics.
    """

    def __init__(self, trainable: Sequence[str] | None = None, statistics: bool = False) -> None:
        self.trainable, self.statistics = trainable, statistics
        self.normalization_layers: list[nn.Module] = []

    def before_train(self, runner: Runner) -> None:
        network = get_unwrapped_model(runner).network
        if self.trainable is not None:
            prefixes = tuple(f"{name}." for name in self.trainable)
            for name, parameter in network.named_parameters():
                parameter.requires_grad_(parameter.requires_grad and name.startswith(prefixes))
        if self.statistics:  # A new layer, which has tracked no batch, still needs statistics.
            modules = network.modules()
            self.normalization_layers = [m for m in modules if getattr(m, "num_batches_tracked", 0)]

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        if batch_idx > 0:  # The loop calls `model.train()` only at the start of an epoch.
            return
        network = get_unwrapped_model(runner).network
        if self.trainable is not None:
            for child in network.children():
                child.eval()
            for name in self.trainable:
                network.get_submodule(name).train()
        for layer in self.normalization_layers:
            layer.eval()


@HOOKS.register_module()
class LinearProbeHook(Hook):
    """Fit the last linear layer to frozen features before training, and validate the result.

    Training then starts from a linear probe, whose small gradients preserve the pretrained
    features, and `best.pth` is never worse than that probe on validation data.

    Args:
        layer: The name, within the network, of the `nn.Linear` that outputs class logits.
        weight_decay: The L2 penalty on the weights of standardized features.
        max_samples: The number of training samples after which feature extraction stops.
    """

    priority = "HIGHEST"  # Before `EpochSeedHook`, so that resuming from epoch 0 repeats exactly.

    def __init__(self, layer: str, weight_decay: float = 1e-2, max_samples: int = 16384) -> None:
        self.layer, self.weight_decay, self.max_samples = layer, weight_decay, max_samples
        self.is_fitted = False

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        self.is_fitted = is_resuming(runner, checkpoint)

    def before_train_epoch(self, runner: Runner) -> None:
        if self.is_fitted:
            return
        task = get_unwrapped_model(runner)
        layer = task.network.get_submodule(self.layer)
        shards = all_gather_object(self._extract_features(runner, task, layer))
        features, labels = (torch.cat(tensors) for tensors in zip(*shards, strict=True))
        fit_linear_layer(layer, features, labels, self.weight_decay)
        self.is_fitted = True
        if runner.val_loop is not None:
            runner.val_loop.run()

    @torch.no_grad()
    def _extract_features(self, runner: Runner, task: Any, layer: nn.Module) -> list[Tensor]:
        """Return the inputs of `layer`, `[S, C]`, and the labels, `[S]`, of this rank's samples."""
        features: list[Tensor] = []
        labels: list[int] = []
        task.eval()
        with layer.register_forward_pre_hook(
            lambda _, args: features.append(args[0].float().cpu())
        ):
            for batch in runner.train_dataloader:
                labels += [result["target"] for result in task.val_step(batch)]
                if len(labels) * runner.world_size >= self.max_samples:
                    break
        return [torch.cat(features), torch.tensor(labels)]


def fit_linear_layer(layer: Any, features: Tensor, labels: Tensor, weight_decay: float) -> None:
    """Set `layer` to the L2-regularized softmax regression of `labels` on `features`.

    Args:
        layer: An `nn.Linear` with `K` outputs and a bias.
        features: `[S, C]`, on the CPU.
        labels: `[S]` class indices.
        weight_decay: The penalty's factor, on the weights of standardized features.
    """
    mean, std = features.mean(dim=0), features.std(dim=0, correction=0)
    std = std + 0.1 * std.mean() + 1e-6  # A nearly constant feature must not get a huge weight.
    standardized = (features - mean) / std
    weight = torch.zeros(layer.weight.shape, requires_grad=True)
    bias = torch.zeros(len(weight), requires_grad=True)
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=100, line_search_fn="strong_wolfe")

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        logits = functional.linear(standardized, weight, bias)
        loss = functional.cross_entropy(logits, labels, label_smoothing=0.01)
        loss = loss + weight_decay * weight.square().sum()
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    with torch.no_grad():
        layer.weight.copy_(weight / std)
        layer.bias.copy_(bias - (weight / std) @ mean)
