"""Resolution of the `--device` option."""

import torch


def resolve_device(device: str | torch.device | None) -> torch.device:
    """Return the torch device that `device` names.

    Args:
        device: A name such as `"cpu"` or `"cuda:1"`. `None` and `"auto"` select CUDA if it is
            available and otherwise the CPU, the two devices that have fused kernels.

    Raises:
        ValueError: If the name is invalid or this machine has no such device.
    """
    if device is None or device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        resolved = torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"device must be auto, cpu, cuda or cuda:N, got {device!r}.") from error
    if resolved.type != "cpu":
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        is_present = accelerator is not None and accelerator.type == resolved.type
        if not is_present or (resolved.index or 0) >= torch.accelerator.device_count():
            raise ValueError(f"device {str(device)!r} is not available. Pass --device cpu.")
    return resolved
