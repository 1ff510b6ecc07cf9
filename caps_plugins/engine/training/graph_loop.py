"""The training loop for GPUs: CUDA graph replay, on data that stays on the device."""

from collections.abc import Iterable
from typing import Any

from mmengine.runner import EpochBasedTrainLoop
from torch import nn

from caps_plugins.engine.hooks.transfer import get_unwrapped_model
from caps_plugins.engine.training.device_data import load_to_device
from caps_plugins.engine.training.graph_step import GraphedStep
from caps_plugins.engine.training.optim_wrapper import AutocastOptimWrapper
from caps_plugins.registry import LOOPS

# A replay runs no Python. Code from these packages is known to need none between two captures.
_REPLAYABLE_PACKAGES = {
    "caps_plugins",
    "mmengine",
    "timm",
    "torch",
    "torch_geometric",
    "torchvision",
}


@LOOPS.register_module()
class GraphTrainLoop(EpochBasedTrainLoop):
    """mmengine's loop by epoch, with each step run by a `GraphedStep`.

    The config key `cuda_graph` is `False` for mmengine's own steps, or `True` to replay custom
    modules and hooks too. `device_data=False` keeps the DataLoader.
    """

    step: GraphedStep | None = None
    batches: Iterable[dict] | None = None

    def run_epoch(self) -> None:
        """Train for one epoch."""
        if self.batches is None:  # After `before_train`, whose hooks may freeze parameters.
            self.batches = self._prepare_steps()
        self.runner.call_hook("before_train_epoch")
        self.runner.model.train()
        for index, batch in enumerate(self.batches):
            self.run_iter(index, batch)
        self.runner.call_hook("after_train_epoch")
        self._epoch += 1

    def run_iter(self, idx: int, data_batch: Any) -> None:
        """Train on the epoch's batch `idx`."""
        if self.step is None:
            return super().run_iter(idx, data_batch)
        self.runner.call_hook("before_train_iter", batch_idx=idx, data_batch=data_batch)
        # `RoutingHealthHook` attaches forward hooks for an epoch's last step.
        outputs = self.step.run(data_batch, allow_replay=idx + 1 < len(self.dataloader))
        self.runner.call_hook(
            "after_train_iter", batch_idx=idx, data_batch=data_batch, outputs=outputs
        )
        self._iter += 1

    def _prepare_steps(self) -> Iterable[dict]:
        runner = self.runner
        task = get_unwrapped_model(runner)
        if obstacle := self._find_obstacle(task):
            runner.logger.info(f"CUDA graph replay is off: {obstacle}.")
            return self.dataloader
        data = None
        if runner.cfg.get("device_data", True):
            data = load_to_device(self.dataloader, runner.optim_wrapper.device)
        runner.logger.info(
            f"Batches come from {'the DataLoader' if data is None else 'the device'}."
        )
        self.step = GraphedStep(
            task, runner.optim_wrapper, dict if data is None else data.load_batch
        )
        return self.dataloader if data is None else data

    def _find_obstacle(self, task: nn.Module) -> str | None:
        cfg, optim_wrapper = self.runner.cfg, self.runner.optim_wrapper
        if cfg.get("cuda_graph") is False:
            return "cuda_graph=False"
        for key in ("compile", "activation_checkpointing", "model_wrapper_cfg"):
            if cfg.get(key):
                return f"the config sets {key}"
        if type(optim_wrapper) is not AutocastOptimWrapper or optim_wrapper.accumulates_gradients:
            return "it needs an AutocastOptimWrapper with accumulative_counts=1"
        for part in (*task.modules(), *self.runner.hooks):
            if isinstance(part, nn.SyncBatchNorm) or getattr(part, "grad_checkpointing", False):
                return "the model uses SyncBatchNorm or gradient checkpointing"
            is_known = type(part).__module__.partition(".")[0] in _REPLAYABLE_PACKAGES
            if not (is_known or cfg.get("cuda_graph")):
                return f"{type(part).__name__} is custom code. Set cuda_graph=True to replay it"
        return None
