"""A loader for local paths in mmengine's `load_from`, `init_cfg` and `resume`.

mmengine's own cannot read the checkpoints that its `CheckpointHook` writes, because torch loads
with `weights_only=True`, and it knows no zoo names, work directories or exports.
"""

from pathlib import Path
from typing import Any

from wrapt import when_imported


def load_local_checkpoint(filename: str, map_location: Any = None) -> Any:
    """Load a checkpoint file, a work directory, an export or a zoo entry."""
    from caps_plugins.engine.checkpoint.loading import find_model, read_model
    from caps_plugins.engine.checkpoint.reader import load_torch_file

    if (path := Path(filename).expanduser()).is_file() and path.suffix != ".safetensors":
        return load_torch_file(path, map_location=map_location)
    return read_model(find_model(filename))


@when_imported("mmengine.runner.checkpoint")  # Deferred: inference does not import the runner.
def _register_scheme(module: Any) -> None:
    module.CheckpointLoader.register_scheme(r"(?!.*://)", load_local_checkpoint, force=True)
