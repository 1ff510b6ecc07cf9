"""Reading of checkpoint files, without executing their contents."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np
import torch

from caps_plugins.engine.checkpoint.format import Checkpoint, check_format, remove_executable_config


class _DiscardedObject:
    """Replaces a pickled object that is not needed. It ignores its arguments and its state."""

    def __init__(self, *args: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


# mmengine's CheckpointHook also pickles log buffers, their methods and numeric NumPy values.
_MMENGINE_GLOBALS: list[Any] = [
    (_DiscardedObject, "mmengine.logging.history_buffer.HistoryBuffer"),
    (_DiscardedObject, "builtins.getattr"),
    np.ndarray,
    np.dtype,
    np.empty(0).__reduce__()[0],
    np.float64(0).__reduce__()[0],
    *{type(np.dtype(code)) for code in "?bhilqBHILQefd"},
]


def load_torch_file(path: str | Path, **options: Any) -> Any:
    """Call `torch.load(path, **options)`, also accepting the output of mmengine's CheckpointHook.

    The result has no log buffers, and no config that `Runner.resume` would execute.
    """
    allowed_already = torch.serialization.get_safe_globals()  # The context removes what it adds.
    with torch.serialization.safe_globals(
        [g for g in _MMENGINE_GLOBALS if g not in allowed_already]
    ):
        content = torch.load(path, **options)
    if isinstance(content, dict):
        remove_executable_config(content)
        if "message_hub" in content:
            content["message_hub"]["log_scalars"] = {}
    return content


def read_checkpoint(path: str | Path) -> Checkpoint:
    """Read the checkpoint at `path` onto the CPU, accepting only tensors and primitive values.

    Raises:
        FileNotFoundError: If `path` is not a file.
        ValueError: If it is not such a checkpoint, or is in a later release's format.
    """
    if not Path(path).is_file():
        raise FileNotFoundError(f"The checkpoint {path} does not exist. Pass a local .pth file.")
    try:
        checkpoint = load_torch_file(path, map_location="cpu", weights_only=True)
    except (
        pickle.UnpicklingError,
        AttributeError,
        EOFError,
        LookupError,
        OSError,
        RuntimeError,
        TypeError,
        ValueError,
    ) as error:
        raise ValueError(
            f"{path} is not a checkpoint of tensors and primitive values: it is truncated, in"
            " another format, or contains objects whose loading would run code."
        ) from error
    if not isinstance(checkpoint, dict):
        raise ValueError(f"{path} must contain a dict, got {type(checkpoint).__name__}.")
    check_format(path, checkpoint)
    return checkpoint
