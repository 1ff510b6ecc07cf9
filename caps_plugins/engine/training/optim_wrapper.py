"""Mixed precision on any device, and an optimizer step that reads nothing on the host."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from mmengine.optim import OptimWrapper
from torch import Tensor, nn

from caps_plugins.checks import check_choice
from caps_plugins.registry import OPTIM_WRAPPERS


def has_fast_bfloat16(device: torch.device) -> bool:
    """Return whether `device` multiplies bfloat16 natively. Emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


@OPTIM_WRAPPERS.register_module()
class AutocastOptimWrapper(OptimWrapper):
    """Runs training steps under bfloat16 autocast. mmengine's `AmpOptimWrapper` rejects a CPU.

    Args:
        precision: `"bfloat16"`, `"float32"`, `"auto"` for bfloat16 where the hardware has it, or
            `"gpu"` for that on a GPU and float32 on a CPU.
        **options: `optimizer`, `accumulative_counts` and `clip_grad`, as in mmengine.
    """

    clip_grad_kwargs: dict | None

    def __init__(self, precision: str = "auto", **options: Any) -> None:
        super().__init__(**options)
        check_choice("precision", precision, ("auto", "gpu", "bfloat16", "float32"))
        self.device = self.optimizer.param_groups[0]["params"][0].device
        is_automatic = precision == "auto" or (precision == "gpu" and self.device.type != "cpu")
        self.mixed = precision == "bfloat16" or (is_automatic and has_fast_bfloat16(self.device))
        self.accumulates_gradients = options.get("accumulative_counts", 1) > 1

        is_sgd = type(self.optimizer) is torch.optim.SGD
        self.is_capturable = self.device.type == "cuda" and (
            is_sgd or "capturable" in self.defaults
        )
        self._capture_flags = {"fused": True, "foreach": False} if is_sgd else {"capturable": True}
        self._learning_rates = torch.zeros(len(self.optimizer.param_groups), device=self.device)

    @contextmanager
    def optim_context(self, model: nn.Module) -> Iterator[None]:
        """Enable autocast for the forward pass of `model`."""
        autocast = torch.autocast(self.device.type, torch.bfloat16, enabled=self.mixed)
        with super().optim_context(model), autocast:
            yield

    def get_hyperparameters(self) -> list[dict[str, Any]]:
        """Return the parameter groups' settings that a captured step holds as constants."""
        return [{**group, "params": None, "lr": None} for group in self.optimizer.param_groups]

    def upload_learning_rates(self) -> None:
        """Copy the schedulers' learning rates to the tensor that `step_on_device` reads."""
        if self.is_capturable:
            rates = torch.tensor([group["lr"] for group in self.optimizer.param_groups])
            self._learning_rates.copy_(rates, non_blocking=True)

    def step_on_device(self) -> dict[str, Tensor]:
        """Clip, step and clear the gradients, and return `grad_norm` if clipping computes it.

        The groups keep their Python values outside this call, for schedulers and checkpoints.
        """
        groups, clip_options, grad_norm = self.optimizer.param_groups, self.clip_grad_kwargs, None
        if clip_options:
            parameters = [parameter for group in groups for parameter in group["params"]]
            grad_norm = self.clip_func(parameters, **clip_options)
        settings = [dict(group) for group in groups] if self.is_capturable else []
        if self.is_capturable:
            for group, rate in zip(groups, self._learning_rates, strict=True):
                group.update(self._capture_flags, lr=rate)
            for state in self.optimizer.state.values():  # A checkpoint restores these to the CPU.
                state.update({k: v.to(self.device) for k, v in state.items() if torch.is_tensor(v)})
        self.clip_grad_kwargs = None  # `step` would clip again, and read the norm on the host.
        try:
            self.step()
        finally:
            self.clip_grad_kwargs = clip_options
            for group, setting in zip(groups, settings, strict=False):
                group.update(setting)
        self.zero_grad()
        return {} if grad_norm is None else {"grad_norm": grad_norm}
