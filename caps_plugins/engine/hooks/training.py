"""Hooks that control training: divergence checks, seeding and the spread loss's margin."""

import math
from typing import Any

import numpy as np
import torch
from mmengine.hooks import Hook, RuntimeInfoHook
from mmengine.runner import Runner, set_random_seed

from caps_plugins.losses import SpreadLoss
from caps_plugins.registry import HOOKS


@HOOKS.register_module()
class LossWatchHook(RuntimeInfoHook):
    """Record the losses, and stop the run when one is not finite.

    It replaces `RuntimeInfoHook`, which synchronizes the host with the GPU at every step.

    Args:
        interval: Steps between synchronizations. An epoch's last step always synchronizes.
    """

    def __init__(self, interval: int = 10) -> None:
        self.interval = interval
        self.pending_losses: dict[int, dict[str, torch.Tensor]] = {}

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        self.pending_losses[runner.iter + 1] = {k: value.detach() for k, value in outputs.items()}
        # `LoggerHook` writes at an epoch's last step, before `after_train_epoch`.
        is_last_step = self.end_of_epoch(runner.train_dataloader, batch_idx)
        if is_last_step or len(self.pending_losses) >= self.interval:
            self._flush_losses(runner)

    def after_train_epoch(self, runner: Runner) -> None:
        self._flush_losses(runner)

    def _flush_losses(self, runner: Runner) -> None:
        pending_losses, self.pending_losses = self.pending_losses, {}
        for step, losses in pending_losses.items():
            values = {name: value.item() for name, value in losses.items()}
            if not math.isfinite(values["loss"]):
                cause = f"The loss became {values['loss']} at step {step}"
                raise make_divergence_error(runner, cause)
            super().after_train_iter(runner, step, outputs=values)


def make_divergence_error(runner: Runner, cause: str) -> FloatingPointError:
    """Return the error for a run whose values are not finite. `cause` starts its message."""
    state = f"The last finite checkpoint is in {runner.work_dir}."
    return FloatingPointError(
        f"{cause}, in epoch {runner.epoch + 1}. {state if runner.epoch else 'No epoch completed.'}"
        " Start a run with a lower optim_wrapper.optimizer.lr, or check the data."
    )


@HOOKS.register_module()
class EpochSeedHook(Hook):
    """Reseed from (seed, epoch, rank) before each epoch, so that a resumed run repeats exactly.

    It also passes the epoch and the batch size to a streaming dataset, which has no sampler.
    """

    priority = "HIGH"

    def before_train_epoch(self, runner: Runner) -> None:
        sequence = np.random.SeedSequence([runner.seed, runner.epoch, runner.rank])
        set_random_seed(int(sequence.generate_state(1)[0]))
        loader = runner.train_dataloader
        if hasattr(loader.dataset, "set_epoch"):
            loader.dataset.set_epoch(runner.epoch)
        if hasattr(loader.dataset, "set_batch_size"):
            loader.dataset.set_batch_size(loader.batch_size)


@HOOKS.register_module()
class SpreadMarginHook(Hook):
    """Raise each `SpreadLoss`'s margin linearly over the run.

    Args:
        start: The margin at the first step.
        end: The margin at the last step.
    """

    def __init__(self, start: float = 0.2, end: float = 0.9) -> None:
        self.start, self.end = start, end

    def before_train(self, runner: Runner) -> None:
        self.losses = [m for m in runner.model.modules() if isinstance(m, SpreadLoss)]

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        margin = self.start + (self.end - self.start) * runner.iter / max(1, runner.max_iters - 1)
        for loss in self.losses:
            loss.set_margin(margin)
            runner.message_hub.update_scalar("train/margin", margin)
