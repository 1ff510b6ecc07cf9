"""A training step that replays as two CUDA graphs: the gradients, then the update.

Between the two, processes average their gradients with one all-reduce. Eager and replayed steps
run the same code, so they can alternate, also differently on each rank.
"""

from collections.abc import Callable, Iterator
from copy import copy
from functools import partial
from typing import Any

import torch
from mmengine.dist import get_world_size
from mmengine.logging import print_log
from torch import Tensor, nn

from caps_plugins.engine.training.graph_capture import Capture, run_and_capture
from caps_plugins.engine.training.optim_wrapper import AutocastOptimWrapper

WARMUP_STEPS = 3  # Eager steps on equal shapes before a capture. They compile and tune kernels.
# A step's results are one dict of losses and of gradients, whose keys are the parameters' names.
_PARAMETER_PREFIX = "task."
_ALL_GRADIENTS = f"{_PARAMETER_PREFIX}*"  # Their concatenation, in a distributed run.


class _LossModule(nn.Module):
    """Gives `functional_call` one `forward` from a batch to a task's losses."""

    def __init__(self, task: Any) -> None:
        super().__init__()
        self.task = task

    def forward(self, batch: dict) -> dict[str, Tensor]:
        losses = self.task(**self.task.data_preprocessor(batch, True), mode="loss")
        return self.task.parse_losses(losses)[1]


class GraphedStep:
    """Runs training steps, and replays those whose batch has the shapes that it captured.

    Args:
        task: The task model, without DDP's wrapper.
        optim_wrapper: Its optimizer. One that is not capturable is stepped eagerly.
        load_batch: Maps a batch to the task's input. It is part of the graph.
    """

    def __init__(
        self,
        task: nn.Module,
        optim_wrapper: AutocastOptimWrapper,
        load_batch: Callable[[Any], dict],
    ) -> None:
        self.module, self.optim_wrapper, self.load_batch = (
            _LossModule(task),
            optim_wrapper,
            load_batch,
        )
        self.device = optim_wrapper.device
        self.parameters = {n: p for n, p in self.module.named_parameters() if p.requires_grad}
        self.can_capture = self.device.type == "cuda"
        self.signature: list | None = None
        self.equal_batch_count = 0
        self.gradients = self.update = Capture(None, {})
        self.static_batch: dict = {}
        self.hyperparameters: list[dict] = []

    def run(self, batch: dict, *, allow_replay: bool = True) -> dict[str, Tensor]:
        """Take a step on `batch`, and return its losses as scalars on the device."""
        self.optim_wrapper.upload_learning_rates()
        signature = [(key, value.shape, value.dtype) for key, value in _iterate_tensors(batch)]
        if self.can_capture:
            self.equal_batch_count = (
                self.equal_batch_count + 1 if signature == self.signature else 1
            )
            self.signature = signature
        if self.can_capture and allow_replay and self.equal_batch_count >= WARMUP_STEPS:
            results = self._capture(batch)
        elif self.gradients.graph and allow_replay and signature == self.signature:
            results = self._replay(batch)
        else:
            results = self._compute_gradients(_move_batch(batch, self.device))
            _average_gradients(results)
            results |= self._apply_gradients(results)
        # A copy, since the next replay overwrites these and hooks read them later.
        losses = {k: v for k, v in results.items() if not k.startswith(_PARAMETER_PREFIX)}
        return dict(zip(losses, torch.stack(list(losses.values())), strict=True))

    def _capture(self, batch: dict) -> dict[str, Tensor]:
        self.can_capture = False
        self.static_batch = _move_batch(batch, self.device, copy_tensors=True)
        compute_gradients = partial(self._compute_gradients, self.static_batch)
        self.gradients = run_and_capture(compute_gradients, list(self.module.buffers()))
        results = self.gradients.outputs
        _average_gradients(results)
        if self.gradients.graph and self.optim_wrapper.is_capturable:
            self.hyperparameters = self.optim_wrapper.get_hyperparameters()
            moments = self.optim_wrapper.optimizer.state.values()
            state = [*self.parameters.values(), *results.values()]
            state += [
                value for entry in moments for value in entry.values() if torch.is_tensor(value)
            ]
            self.update = run_and_capture(partial(self._apply_gradients, results), state)
        else:
            self.update = Capture(None, self._apply_gradients(results))
        for name, capture in (("backward pass", self.gradients), ("update", self.update)):
            if capture.obstacle:
                print_log(f"CUDA graph replay is off: the {name} {capture.obstacle}.", "current")
        return results | self.update.outputs

    def _replay(self, batch: dict) -> dict[str, Tensor]:
        assert self.gradients.graph is not None
        pairs = zip(_iterate_tensors(self.static_batch), _iterate_tensors(batch), strict=True)
        for (_, static), (_, tensor) in pairs:
            static.copy_(tensor, non_blocking=True)
        self.gradients.graph.replay()
        results = self.gradients.outputs
        _average_gradients(results)
        if self.update.graph and self.optim_wrapper.get_hyperparameters() == self.hyperparameters:
            self.update.graph.replay()
            return results | self.update.outputs
        return results | self._apply_gradients(results)

    def _compute_gradients(self, batch: dict) -> dict[str, Tensor]:
        # New leaves have none of DDP's hooks, and no autograd node that is tied to another stream.
        leaves = {
            name: tensor.detach().requires_grad_() for name, tensor in self.parameters.items()
        }
        inputs = self.load_batch(batch)
        with self.optim_wrapper.optim_context(self.module):
            losses = torch.func.functional_call(self.module, leaves, (inputs,))
        losses["loss"].backward()
        gradients = {name: leaf.grad for name, leaf in leaves.items() if leaf.grad is not None}
        if get_world_size() > 1:  # Another rank may have used a parameter that this one did not.
            gradients = {
                n: torch.zeros_like(v) if v.grad is None else v.grad for n, v in leaves.items()
            }
            gradients[_ALL_GRADIENTS] = torch.cat([grad.flatten() for grad in gradients.values()])
        return {name: loss.detach().float() for name, loss in losses.items()} | gradients

    def _apply_gradients(self, results: dict[str, Tensor]) -> dict[str, Tensor]:
        if _ALL_GRADIENTS in results:
            chunks = results[_ALL_GRADIENTS].split([p.numel() for p in self.parameters.values()])
            for name, chunk in zip(self.parameters, chunks, strict=True):
                results[name].copy_(chunk.view(results[name].shape))
        for name, parameter in self.parameters.items():
            parameter.grad = results.get(name)
        return self.optim_wrapper.step_on_device()


def _average_gradients(results: dict[str, Tensor]) -> None:
    if _ALL_GRADIENTS in results:
        torch.distributed.all_reduce(results[_ALL_GRADIENTS].div_(get_world_size()))


def _iterate_tensors(batch: Any) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors of a dict whose values are tensors or PyG batches."""
    for key, value in batch.items():
        if isinstance(value, Tensor):
            yield key, value
        elif hasattr(value, "items"):
            yield from _iterate_tensors(value)


def _move_batch(batch: Any, device: torch.device, copy_tensors: bool = False) -> Any:
    moved = copy(batch)
    for key, value in batch.items():
        if isinstance(value, Tensor):
            moved[key] = value.to(device, non_blocking=device.type == "cuda", copy=copy_tensors)
        elif hasattr(value, "items"):
            moved[key] = _move_batch(value, device, copy_tensors)
    return moved
