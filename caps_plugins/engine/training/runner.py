"""A subclass of mmengine's Runner, for the behavior that a hook cannot change."""

import logging
import os
import sys
import warnings
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch
from mmengine.dist import all_gather_object, broadcast
from mmengine.evaluator import Evaluator
from mmengine.hooks import Hook
from mmengine.logging import MMLogger
from mmengine.model import is_model_wrapper, revert_sync_batchnorm
from mmengine.runner import Runner
from mmengine.visualization import Visualizer
from torch import nn
from torch.utils.data import DataLoader

from caps_plugins.data import LabelledDataset
from caps_plugins.distributed import get_local_world_size
from caps_plugins.engine.checkpoint import format as schema
from caps_plugins.engine.checkpoint.loading import find_model, read_model
from caps_plugins.engine.hooks.transfer import (
    ClassMatchingHook,
    ModelSetupHook,
    get_unwrapped_model,
)
from caps_plugins.engine.training import parallel
from caps_plugins.engine.training.graph_loop import GraphTrainLoop
from caps_plugins.engine.training.prepare_config import restore_split
from caps_plugins.engine.training.resume import check_epoch_length
from caps_plugins.engine.training.work_dir import CONFIG_FILE, LOG_FILE, write_config
from caps_plugins.registry import RUNNERS

# mmengine warns about its own use of two classes, and about every frozen parameter.
_IGNORED_WARNINGS = ('"FileClient"', '"HardDiskBackend"', "is skipped since its requires_grad")


@RUNNERS.register_module()
class CapsRunner(Runner):
    """A Runner that resumes exactly, runs DDP on CPUs, and writes its log only to a file.

    It takes the arguments of `mmengine.runner.Runner`, and also reads `device` and `tensorboard`
    from its config.

    Attributes:
        device: The device of the model.
        is_resuming: Whether a checkpoint is being loaded to continue its run.
    """

    def __init__(
        self,
        *args: Any,
        load_from: str | None = None,
        resume: bool = False,
        experiment_name: str | None = None,
        **kwargs: Any,
    ) -> None:
        self.is_resuming = self._has_weights = False
        self._train_dataset: Any = None
        self._checkpoint_cache: dict[str, schema.Checkpoint] = {}
        # mmengine shares loggers and message hubs between runs with one name and start second.
        experiment_name = experiment_name or f"caps_{uuid4().hex[:8]}"
        super().__init__(
            *args, load_from=load_from, resume=resume, experiment_name=experiment_name, **kwargs
        )
        self._initial_weights = load_from and str(load_from)
        self._resume_path = schema.find_resume_path(self.work_dir, load_from) if resume else None
        for hook_class in (ModelSetupHook, ClassMatchingHook):
            if not any(isinstance(hook, hook_class) for hook in self.hooks):
                self.register_hook(hook_class())
        if self.distributed:
            self.register_hook(_BroadcastBuffersHook())

    def set_training_inputs(
        self, dataset: Any, resume_path: Path | None, checkpoint: schema.Checkpoint
    ) -> None:
        """Use the training `dataset`, and the `checkpoint` read from `resume_path`, if any."""
        # Another dataset may have read its rank before the process group existed.
        self._train_dataset = dataset if isinstance(dataset, LabelledDataset) else None
        if resume_path is not None:
            self._resume_path = str(resume_path)
            self._checkpoint_cache[self._resume_path] = checkpoint

    @property
    def bare_model(self) -> nn.Module:
        """The model without its DDP wrapper."""
        return get_unwrapped_model(self)

    def setup_env(self, env_cfg: dict) -> None:
        """Select `self.device`, and under `torchrun` join a process group that suits it."""
        self.device = parallel.select_device(self.cfg.get("device"), self.launcher)
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        if self.launcher == "pytorch":
            parallel.init_process_group(self.device, env_cfg.get("dist_cfg", {}))
        with warnings.catch_warnings():  # mmengine announces its own multiprocessing defaults.
            warnings.filterwarnings("ignore", module="mmengine.utils.dl_utils.setup_env")
            super().setup_env(env_cfg)
        if self.device.type == "cuda":  # Other launchers select the GPU themselves.
            self.device = torch.device("cuda", torch.cuda.current_device())

    def wrap_model(self, model_wrapper_cfg: dict | None, model: nn.Module) -> nn.Module:
        """Move `model` to `self.device`, and wrap it for DDP in a distributed run."""
        if is_model_wrapper(model):
            return super().wrap_model(model_wrapper_cfg, model)
        model = model.to(self.device)
        if not self.distributed:
            return revert_sync_batchnorm(model)
        return parallel.wrap_distributed_model(model, self.device, self.cfg, model_wrapper_cfg)

    def build_logger(
        self, log_level: int | str = "INFO", log_file: str | None = None, **kwargs: Any
    ) -> MMLogger:
        """Log to `run.log`, and send only warnings and errors to standard error."""
        logger = super().build_logger(
            log_level, log_file or f"{self.work_dir}/{LOG_FILE}", **kwargs
        )
        console: Any = logger.handlers[0]
        console.setLevel(max(console.level, logging.WARNING))
        console.setStream(sys.stderr)
        console.addFilter(lambda record: not any(t in str(record.msg) for t in _IGNORED_WARNINGS))
        for handler in logger.handlers[1:]:
            # On a full disk each line would print a traceback. The next checkpoint reports it once.
            handler.handleError = lambda record: None
        return logger

    def build_visualizer(self, visualizer: Any = None) -> Visualizer:
        """Add a TensorBoard backend if the config sets `tensorboard`."""
        if self.cfg.get("tensorboard") and not isinstance(visualizer, Visualizer):
            if find_spec("tensorboard") is None:
                raise ImportError("tensorboard=True needs a package. Run: pip install tensorboard")
            visualizer = {"type": "Visualizer", **(visualizer or {})}
            # Not in the timestamped directory, so that a resumed run continues its curves.
            backend = {"type": "TensorboardVisBackend", "save_dir": f"{self.work_dir}/tensorboard"}
            backends = visualizer.get("vis_backends", [{"type": "LocalVisBackend"}])
            visualizer["vis_backends"] = [*backends, backend]
        return super().build_visualizer(visualizer)

    def build_train_loop(self, loop: Any) -> Any:
        """On CUDA, replace mmengine's loop by epoch with `GraphTrainLoop`."""
        if isinstance(loop, dict) and loop.get("by_epoch") and self.device.type == "cuda":
            loop = {**{k: v for k, v in loop.items() if k != "by_epoch"}, "type": GraphTrainLoop}
        return super().build_train_loop(loop)

    def build_param_scheduler(self, scheduler: Any) -> Any:
        """Omit phases that begin after a shortened run has ended, which mmengine would reject."""

        def is_reached(phase: Any) -> bool:
            if not isinstance(phase, dict) or "end" in phase or not phase.get("begin"):
                return True
            end = self.max_epochs if phase.get("by_epoch", True) else self.max_iters
            return phase["begin"] + 1 < end

        if isinstance(scheduler, list | tuple):
            scheduler = list(filter(is_reached, scheduler))
        return super().build_param_scheduler(scheduler)

    def build_evaluator(self, evaluator: Any) -> Evaluator:
        """Gather results through the process group. mmengine's default needs a shared directory."""
        built = super().build_evaluator(evaluator)
        for metric in getattr(built, "metrics", ()):
            if metric.collect_dir is None:
                metric.collect_device = "gpu"  # mmengine's name for that, also on CPUs.
        return built

    def build_dataloader(
        self, dataloader: DataLoader | dict, seed: int | None = None, diff_rank_seed: bool = False
    ) -> DataLoader:
        """Reuse the training dataset, restore a resumed run's split, and add workers on a GPU."""
        if isinstance(dataloader, dict):
            dataloader = {**dataloader, "dataset": self._resolve_dataset(dataloader["dataset"])}
            if self.device.type == "cuda":  # On a CPU, workers would take cores from the model.
                core_count = (os.cpu_count() or 1) // get_local_world_size()
                dataloader = {"num_workers": min(8, core_count), "pin_memory": True, **dataloader}
        return Runner.build_dataloader(dataloader, seed, diff_rank_seed)

    def _resolve_dataset(self, dataset_cfg: Any) -> Any:
        if not isinstance(dataset_cfg, dict):
            return dataset_cfg
        dataset = self._train_dataset
        if dataset is not None and dataset_cfg == self.cfg.train_dataloader.dataset:
            return {"type": lambda: dataset}  # mmengine would deep-copy the object itself.
        if self._resume_path is None or self._has_weights:
            return dataset_cfg
        checkpoint = self._read_checkpoint(self._resume_path)
        return restore_split(dataset_cfg, schema.get_dataset_meta(checkpoint))

    def dump_config(self) -> None:
        """Write `config.py`, unless the work directory has one."""
        if self.rank == 0 and not os.path.lexists(Path(self.work_dir, CONFIG_FILE)):
            write_config(Path(self.work_dir), self.cfg)

    def load_or_resume(self) -> None:
        """Resume from the work directory's last checkpoint if asked to, or load `load_from`."""
        if self._has_weights:
            return
        if self._resume_path is not None:
            self.resume(self._resume_path)
        elif self._initial_weights is not None:
            self.load_checkpoint(self._initial_weights)
        if len(set(epochs := all_gather_object(self.epoch))) > 1:
            raise ValueError(
                f"The processes must resume from one epoch, but found {epochs}. Put"
                f" {self.work_dir} on a file system that every machine shares."
            )

    def _read_checkpoint(self, filename: str) -> schema.Checkpoint:
        if filename not in self._checkpoint_cache:
            self._checkpoint_cache[filename] = read_model(find_model(filename))
        return self._checkpoint_cache[filename]

    def load_checkpoint(
        self, filename: str, map_location: Any = "cpu", strict: bool = True, revise_keys: Any = None
    ) -> dict:
        """Load the weights of a checkpoint, a work directory, an export or a zoo entry."""
        checkpoint = self._read_checkpoint(filename)
        del self._checkpoint_cache[filename]
        self.call_hook("after_load_checkpoint", checkpoint=checkpoint)
        schema.load_weights(self.bare_model, checkpoint, filename, strict=strict)
        self._has_weights = True
        self.logger.info(f"Loaded {filename}")
        return checkpoint

    def resume(self, filename: str, *args: Any, **kwargs: Any) -> None:
        """Continue the run in `filename`, stretching the schedule if `max_epochs` has changed."""
        checkpoint = self._read_checkpoint(filename)
        if not schema.is_resumable(checkpoint):
            raise ValueError(f"{filename} contains no optimizer state. Resume from an epoch_N.pth.")
        progress, self.is_resuming = schema.get_progress(checkpoint), True
        has_same_length = progress.max_iters in (None, self.max_iters)
        if has_same_length or not isinstance(self.param_schedulers, list):
            super().resume(filename, *args, **kwargs)
        else:
            self._resume_with_new_schedule(filename, progress)
        self.is_resuming = False
        self.register_hook(_ValidateOnResumeHook(progress.iteration == progress.max_iters))

    def _resume_with_new_schedule(self, filename: str, progress: schema.Progress) -> None:
        """Advance the new schedulers. The stored ones would end early, at a rate of about 0."""
        step_count = len(self.train_dataloader)
        check_epoch_length(progress, step_count, filename)
        schedulers: Any = self.param_schedulers
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of `scheduler.step")
            for step, scheduler in product(range(1, progress.iteration + 1), schedulers):
                is_due = not scheduler.by_epoch or step % step_count == 0
                if is_due and not getattr(scheduler, "need_val_args", False):
                    scheduler.step()
        settings = [
            {k: v for k, v in g.items() if k != "params"} for g in self.optim_wrapper.param_groups
        ]
        super().resume(filename, resume_param_scheduler=False)
        for group, group_settings in zip(self.optim_wrapper.param_groups, settings, strict=True):
            group.update(group_settings)


class _BroadcastBuffersHook(Hook):
    """Validate with rank 0's batch statistics, which are the ones that checkpoints contain."""

    priority = "LOW"  # After `EMAHook` has swapped in its own.

    def before_val_epoch(self, runner: Runner) -> None:
        for buffer in runner.model.buffers():
            broadcast(buffer)


class _ValidateOnResumeHook(Hook):
    """Repeat the validation of the resumed epoch, which ran after its checkpoint was written."""

    priority = "LOWEST"

    def __init__(self, was_last_epoch: bool) -> None:
        self.was_last_epoch = was_last_epoch

    def before_train(self, runner: Runner) -> None:
        loop: Any = runner.train_loop
        is_last_epoch = self.was_last_epoch or runner.epoch == runner.max_epochs
        is_due = is_last_epoch or runner.epoch % loop.val_interval == 0
        if runner.val_loop is not None and is_due and runner.epoch >= loop.val_begin:
            runner.val_loop.run()
