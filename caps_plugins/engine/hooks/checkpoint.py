"""The hook that writes checkpoints."""

import math
from pathlib import Path
from typing import Any

from mmengine.dist import master_only
from mmengine.hooks import Hook
from mmengine.runner import Runner
from torch import Tensor

from caps_plugins.atomic_write import write_atomically
from caps_plugins.checks import check_choice, check_positive
from caps_plugins.data import LabelledDataset
from caps_plugins.engine.checkpoint import format as schema
from caps_plugins.engine.checkpoint.format import (
    BEST_CHECKPOINT,
    BEST_SCORE_KEY,
    LAST_CHECKPOINT_POINTER,
    list_epoch_checkpoints,
)
from caps_plugins.engine.checkpoint.reader import read_checkpoint
from caps_plugins.engine.hooks.training import make_divergence_error
from caps_plugins.engine.hooks.transfer import is_resuming, is_training
from caps_plugins.registry import HOOKS


@HOOKS.register_module()
class SafeCheckpointHook(Hook):
    """Write `epoch_N.pth` and `best.pth` in a form that loads with `weights_only=True`.

    Unlike mmengine's hook, it deletes an old checkpoint only after the new one is on disk, and it
    does not start a run in a directory that contains another run's checkpoints.

    Args:
        interval: Epochs between checkpoints. The first and the last epoch are always saved.
        max_keep_ckpts: The number of epoch checkpoints to keep, or -1 for all.
        save_best: The validation metric that selects `best.pth`. A tie goes to the later epoch.
        rule: `"greater"` or `"less"`, the direction in which `save_best` improves.
    """

    priority = "VERY_LOW"

    def __init__(
        self,
        interval: int = 1,
        max_keep_ckpts: int = 2,
        save_best: str | None = "accuracy",
        rule: str = "greater",
    ) -> None:
        check_choice("rule", rule, ("greater", "less"))
        self.interval = check_positive("interval", interval)
        self.max_keep_ckpts, self.save_best = max_keep_ckpts, save_best
        self.sign = 1 if rule == "greater" else -1
        self.is_training = False  # `runner.val()` on its own saves nothing.
        self.has_resumed = False
        self.image_size: list[int] | None = None
        self.metrics: dict[str, float] = {}  # Of the weights that are being saved.

    def before_run(self, runner: Runner) -> None:
        # mmengine would resume from the initial weights in `load_from`, or from the absolute path
        # in `last_checkpoint`, which a move invalidates. It has no public way to select the file.
        if runner.cfg.get("resume") and is_training(runner):
            if path := schema.find_resume_path(runner.work_dir, runner.cfg.get("load_from")):
                runner._load_from = path
            else:
                runner._resume = False

    @master_only
    def before_train(self, runner: Runner) -> None:
        if not hasattr(runner.train_loop, "run_epoch"):
            raise ValueError("SafeCheckpointHook saves by epoch, so set train_cfg.by_epoch=True.")
        best_path = Path(runner.work_dir, BEST_CHECKPOINT)
        if runner.epoch == 0 and not self.has_resumed:
            pointer_path = best_path.with_name(LAST_CHECKPOINT_POINTER)
            paths = *list_epoch_checkpoints(runner.work_dir).values(), best_path, pointer_path
            for path in filter(Path.exists, paths):
                raise FileExistsError(f"{path} exists. Resume its run, or use another work_dir.")
        elif self.save_best and best_path.exists():
            self._restore_best_score(runner, best_path, self.save_best)
        self.is_training = True
        self.image_size = _detect_image_size(runner.train_dataloader.dataset)

    def _restore_best_score(self, runner: Runner, best_path: Path, metric_name: str) -> None:
        """Read the score from `best.pth`, which may be newer than the resumed checkpoint."""
        value = schema.get_validation_metric(read_checkpoint(best_path), metric_name)
        if value is not None:
            runner.message_hub.update_info(BEST_SCORE_KEY, self.sign * value)

    def after_train(self, runner: Runner) -> None:
        self.is_training = False

    def after_train_epoch(self, runner: Runner) -> None:
        if not self.is_training:
            return
        if not all(tensor.isfinite().all() for tensor in runner.model.state_dict().values()):
            raise make_divergence_error(runner, "The weights are no longer finite")
        is_due = self.every_n_epochs(runner, self.interval) or self.is_last_train_epoch(runner)
        if is_due or runner.epoch == 0:  # So that a run with a `best.pth` is always resumable.
            self._save_epoch(runner, runner.epoch + 1)

    def _save_epoch(self, runner: Runner, epoch: int) -> None:
        path = _save_checkpoint(runner, f"epoch_{epoch}.pth", epoch, is_resumable=True)
        with write_atomically(path.with_name(LAST_CHECKPOINT_POINTER), overwrite=True) as pointer:
            pointer.write_text(str(path), encoding="utf-8")
        if self.max_keep_ckpts > 0:
            paths = [p for n, p in list_epoch_checkpoints(path.parent).items() if n <= epoch]
            for old_path in paths[: -self.max_keep_ckpts]:
                old_path.unlink()

    def after_val_epoch(self, runner: Runner, metrics: Any = None) -> None:
        if self.save_best is None or not self.is_training:
            return
        check_choice("metric for save_best", self.save_best, metrics)
        score = self.sign * metrics[self.save_best]
        if score >= runner.message_hub.get_info(BEST_SCORE_KEY, -math.inf):
            if runner.epoch == 0:  # The initial weights were validated.
                self._save_epoch(runner, 0)
            self.metrics = metrics
            _save_checkpoint(runner, BEST_CHECKPOINT, runner.epoch, is_resumable=False)
            self.metrics = {}
            runner.message_hub.update_info(BEST_SCORE_KEY, score)

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        if self.image_size:
            dataset_meta = schema.get_dataset_meta(checkpoint)
            schema.set_dataset_meta(checkpoint, {**dataset_meta, "image_size": self.image_size})
        schema.finalize_checkpoint(
            checkpoint,
            runner.cfg,
            max_iters=runner.max_iters,
            world_size=runner.world_size,
            metrics=self.metrics,
        )

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        schema.remove_executable_config(checkpoint)
        self.has_resumed = is_resuming(runner, checkpoint)
        if self.has_resumed and (stored := schema.get_dataset_meta(checkpoint)):
            # mmengine compares pickles, and would warn about a key that only one side has.
            current = getattr(runner.train_dataloader.dataset, "metainfo", {})
            values = schema.to_serializable(current)
            if all(stored[k] == values[k] for k in (stored.keys() & values) - {"split_record"}):
                schema.set_dataset_meta(checkpoint, current)


def _detect_image_size(dataset: Any) -> list[int] | None:
    """Return `[height, width]` if 8 evenly spaced stored images of `dataset` have one size."""
    if not isinstance(dataset, LabelledDataset):
        return None
    samples = map(dataset.sample, dataset.indices[:: math.ceil(len(dataset) / 8)].tolist())
    sizes = {sample.shape[-2:] for sample in samples if isinstance(sample, Tensor)}
    return list(sizes.pop()) if len(sizes) == 1 else None


def _save_checkpoint(runner: Runner, name: str, epoch: int, *, is_resumable: bool) -> Path:
    path = Path(runner.work_dir, name)
    with write_atomically(path, overwrite=True) as temporary_path:
        runner.save_checkpoint(
            runner.work_dir,
            temporary_path.name,
            save_optimizer=is_resumable,
            save_param_scheduler=is_resumable and runner.param_schedulers is not None,
            meta={"epoch": epoch, "iter": runner.iter},
        )
    return path
