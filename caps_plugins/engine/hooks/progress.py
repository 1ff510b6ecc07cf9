"""Hooks that report the progress of a run."""

import time
from datetime import timedelta
from pathlib import Path
from typing import Any

from mmengine.dist import master_only
from mmengine.hooks import Hook
from mmengine.runner import Runner

from caps_plugins.atomic_write import write_atomically
from caps_plugins.engine.checkpoint.format import HISTORY_KEY
from caps_plugins.registry import HOOKS
from caps_plugins.viz.curves import plot_curves

CURVES_FILE = "curves.png"


def _format_duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


@HOOKS.register_module()
class ProgressHook(Hook):
    """Print the loss and the remaining time periodically, and the metrics after each validation.

    Args:
        seconds: The interval between progress lines.
    """

    def __init__(self, seconds: float = 15.0) -> None:
        self.seconds = seconds
        self.start_time: float | None = None
        self.start_iteration = self.step_count = 0

    @master_only
    def before_train(self, runner: Runner) -> None:
        parameters = list(runner.model.parameters())
        print(
            f"Training {sum(p.numel() for p in parameters) / 1e6:.2f} M parameters on"
            f" {parameters[0].device}, with {len(runner.train_dataloader.dataset)} samples, from"
            f" epoch {runner.epoch} to {runner.max_epochs}, in {runner.work_dir}",
            flush=True,
        )
        self.start_time = self.last_print_time = self.first_step_time = time.monotonic()
        self.start_iteration = runner.iter

    @master_only
    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        self.step_count += 1
        if self.step_count == 1:  # The first step compiles, so the estimate excludes it.
            self.first_step_time = self.last_print_time = time.monotonic()
        elif time.monotonic() - self.last_print_time >= self.seconds:
            status = f"step {batch_idx + 1}/{len(runner.train_dataloader)}"
            self._print_status(runner, runner.epoch + 1, status)

    @master_only
    def after_val_epoch(self, runner: Runner, metrics: Any = None) -> None:
        if self.start_time is not None:
            values = "  ".join(f"{name} {value:.2f}" for name, value in metrics.items())
            self._print_status(runner, runner.epoch, f"validation: {values}")

    @master_only
    def after_train(self, runner: Runner) -> None:
        if runner.val_loop is None:
            status = "no validation data, so the last checkpoint is used"
            self._print_status(runner, runner.epoch, status)

    def _print_status(self, runner: Runner, epoch: int, status: str) -> None:
        assert self.start_time is not None
        self.last_print_time = now = time.monotonic()
        fields = [f"epoch {epoch}/{runner.max_epochs}"]
        if "train/loss" in runner.message_hub.log_scalars:
            losses = runner.message_hub.get_scalar("train/loss")
            fields.append(f"loss {losses.mean(min(50, self.step_count)):.4f}")
        fields.append(status)
        if self.step_count > 1:
            remaining_steps = runner.max_iters - self.start_iteration - self.step_count
            step_seconds = (now - self.first_step_time) / (self.step_count - 1)
            elapsed = _format_duration(now - self.start_time)
            fields.append(
                f"[{elapsed} elapsed, {_format_duration(step_seconds * remaining_steps)} remaining]"
            )
        print("  ".join(fields), flush=True)


@HOOKS.register_module()
class CurvesHook(Hook):
    """Plot each epoch's losses and validation metrics into `curves.png`.

    Checkpoints store the values, so a resumed run plots them from the first epoch.

    Args:
        seconds: The minimum interval between plots. The final plot is always written.
    """

    def __init__(self, seconds: float = 30.0) -> None:
        self.seconds = seconds
        self.last_plot_time: float | None = None
        self.is_training = self.owns_file = False

    def before_train(self, runner: Runner) -> None:
        self.is_training = True
        self.owns_file = HISTORY_KEY in runner.message_hub.runtime_info  # True after resuming.

    def after_train_epoch(self, runner: Runner) -> None:
        scalars, step_count = runner.message_hub.log_scalars, len(runner.train_dataloader)
        losses = {
            k: float(values.mean(step_count)) for k, values in scalars.items() if "/loss" in k
        }
        self._record_values(runner, runner.epoch + 1, losses)

    def after_val_epoch(self, runner: Runner, metrics: Any = None) -> None:
        if self.is_training:
            self._record_values(runner, runner.epoch, {f"val/{k}": v for k, v in metrics.items()})

    def before_train_epoch(self, runner: Runner) -> None:
        is_due = (
            self.last_plot_time is None or time.monotonic() > self.last_plot_time + self.seconds
        )
        if is_due and runner.epoch > 0:
            self._plot_history(runner)

    def after_train(self, runner: Runner) -> None:
        self.is_training = False
        self._plot_history(runner)

    def _record_values(self, runner: Runner, epoch: int, values: dict[str, float]) -> None:
        history = runner.message_hub.get_info(HISTORY_KEY, {})
        for name, value in values.items():
            history.setdefault(name, {})[epoch] = value
        runner.message_hub.update_info(HISTORY_KEY, history)

    @master_only
    def _plot_history(self, runner: Runner) -> None:
        path, history = Path(runner.work_dir, CURVES_FILE), runner.message_hub.get_info(HISTORY_KEY)
        if history and (self.owns_file or not path.exists()):
            with write_atomically(path, overwrite=self.owns_file) as temporary_path:
                plot_curves(history, temporary_path)
            self.owns_file, self.last_plot_time = True, time.monotonic()
