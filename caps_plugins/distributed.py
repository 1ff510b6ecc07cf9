"""The process's position in a `torchrun` job, read from the launcher's environment variables."""

import os


def get_rank() -> int:
    """Return the process's global rank, which is 0 without a launcher."""
    return int(os.environ.get("RANK", 0))


def get_world_size() -> int:
    """Return the number of processes on all machines."""
    return int(os.environ.get("WORLD_SIZE", 1))


def get_local_world_size() -> int:
    """Return the number of processes on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def get_launcher() -> str:
    """Return mmengine's `launcher` value: `"pytorch"` under `torchrun`, otherwise `"none"`."""
    return "pytorch" if "LOCAL_RANK" in os.environ else "none"


def get_local_rank() -> int:
    """Return the process's rank on this machine."""
    return int(os.environ.get("LOCAL_RANK", 0))
