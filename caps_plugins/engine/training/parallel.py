"""Device selection and DDP for `CapsRunner`. mmengine always uses the first accelerator type."""

import atexit
import gc
import warnings
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import torch
from mmengine.config import Config
from mmengine.model import convert_sync_batchnorm
from mmengine.registry import MODEL_WRAPPERS
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from caps_plugins.checks import check_choice
from caps_plugins.devices import resolve_device
from caps_plugins.distributed import get_local_rank, get_local_world_size, get_world_size


def select_device(name: str | torch.device | None, launcher: str) -> torch.device:
    """Return this process's device.

    Args:
        name: The config's `device`. `None` selects CUDA if it is available, otherwise the CPU.
        launcher: mmengine's launcher. Under `"pytorch"`, `"cuda"` means the local rank's GPU.
    """
    device = resolve_device(name)
    if device.type != "cuda":
        return device
    if device.index is None:
        index = get_local_rank() if launcher == "pytorch" else torch.cuda.current_device()
        return resolve_device(f"cuda:{index}")
    if get_local_world_size() > 1:
        raise ValueError(
            f"device={str(device)!r} would put {get_local_world_size()} processes on one GPU. Pass"
            " --device cuda, and select GPUs with CUDA_VISIBLE_DEVICES."
        )
    return device


def init_process_group(device: torch.device, dist_cfg: Mapping[str, Any]) -> None:
    """Join `torchrun`'s process group, with gloo on a CPU and `dist_cfg`'s backend on a GPU."""
    if torch.distributed.is_initialized():
        return
    backend = dist_cfg.get("backend", "nccl") if device.type == "cuda" else "gloo"
    timeout = timedelta(seconds=dist_cfg["timeout"]) if dist_cfg.get("timeout") else None
    torch.distributed.init_process_group(backend, timeout=timeout)
    atexit.register(_destroy_process_group)


def _destroy_process_group() -> None:
    """Stop the group's threads: one that frees a tensor during shutdown aborts the process."""
    gc.collect()  # The threads exit only after finished runners have released the group.
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def check_sync_batchnorm(sync_bn: Any, device: torch.device) -> None:
    """Raise ValueError unless the config value `sync_bn` can take effect on `device`."""
    check_choice("sync_bn", sync_bn, (None, False, True, "torch", "mmcv"))
    if sync_bn and get_world_size() > 1 and device.type != "cuda":
        raise ValueError(
            f"sync_bn={sync_bn!r} requires CUDA, but the {get_world_size()} processes use"
            f" {device.type}. Remove sync_bn, or train in one process."
        )


def convert_batch_norms(model: nn.Module, sync_bn: Any) -> nn.Module:
    """Return `model` with the SyncBatchNorm implementation that `sync_bn` names."""
    if sync_bn == "mmcv":
        return convert_sync_batchnorm(model, sync_bn)
    # torch's and mmengine's converters drop the activation of timm's BatchNormAct2d.
    from timm.layers import convert_sync_batchnorm as convert_with_activations

    return convert_with_activations(model)


def wrap_distributed_model(
    model: nn.Module, device: torch.device, cfg: Config, wrapper_cfg: dict | None
) -> nn.Module:
    """Apply `cfg.sync_bn` to `model`, which is on `device`, and wrap it as `wrapper_cfg` says."""
    check_sync_batchnorm(cfg.get("sync_bn"), device)
    if cfg.get("sync_bn") and device.type == "cuda":
        model = convert_batch_norms(model, cfg.sync_bn).to(device)
    default_options = {
        "broadcast_buffers": False,
        "find_unused_parameters": cfg.get("find_unused_parameters", False),
    }
    options: dict[str, Any] = {"type": "MMDistributedDataParallel"}
    options |= wrapper_cfg or default_options
    if issubclass(MODEL_WRAPPERS.get(options["type"]), DistributedDataParallel):
        options.setdefault("device_ids", [device.index] if device.type == "cuda" else None)
    with warnings.catch_warnings():
        # Its successor is not in torch 2.11.
        warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
        return MODEL_WRAPPERS.build(options, default_args={"module": model})
