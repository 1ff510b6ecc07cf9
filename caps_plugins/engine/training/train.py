"""The training command."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.dist import master_only
from mmengine.hooks import Hook

from caps_plugins import registry
from caps_plugins.distributed import get_rank
from caps_plugins.engine.checkpoint.format import get_dataset_meta
from caps_plugins.engine.checkpoint.loading import find_model
from caps_plugins.engine.checkpoint.reader import read_checkpoint
from caps_plugins.engine.configs import ConfigSource, apply_overrides, load_config
from caps_plugins.engine.training import work_dir as work_dirs
from caps_plugins.engine.training.prepare_config import prepare_training_config
from caps_plugins.engine.training.resume import check_resumable, replay_overrides
from caps_plugins.engine.training.runner import CapsRunner


def train(
    config: ConfigSource,
    *,
    data: str | Path | None = None,
    work_dir: str | Path | None = None,
    resume: bool = False,
    download: bool = False,
    device: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Path:
    """Train a model, with DDP under `torchrun`, and return the work directory.

    Args:
        config: A shipped config's name, a `Config`, or a config file, which is executed.
        data: The `root` directory of every dataset.
        work_dir: The output directory. By default the config's, or `work_dirs/<config name>`.
        resume: Continue the run in `work_dir` from its last checkpoint, with the `data` and
            `options` of its earlier invocations.
        download: Let a torchvision dataset download its files into `data`.
        device: Such as `"cpu"` or `"cuda:1"`. By default the config's, or CUDA if it is available.
        options: Config values by dotted key, such as `{"train_cfg.max_epochs": 5}`.

    Raises:
        FileExistsError: If training would replace another run or a file that it did not write.
        FileNotFoundError: If `resume` is set, but `work_dir` contains no run.
        ValueError: If the config is invalid, or differs from that of the resumed run.
    """
    cfg, options = load_config(config), dict(options or {})
    run_state = {key: options.pop(key, None) for key in work_dirs.RUN_STATE_KEYS}
    resume = resume or bool(run_state["resume"])
    directory = work_dirs.select_work_dir(cfg, work_dir or run_state["work_dir"])
    checkpoint_path = work_dirs.check_work_dir(directory, resume=resume)

    overrides = (work_dirs.read_overrides(directory) or []) if resume else []
    if work_dirs.get_owning_work_dir(cfg) != directory:  # The run's `config.py` includes them.
        replay_overrides(cfg, overrides)
    apply_overrides(cfg, data=data, options=options)
    if device := device or run_state["device"]:
        cfg.device = str(device)
    recorder = _RunRecorder(directory, cfg, _append_overrides(overrides, data, options))

    checkpoint = read_checkpoint(checkpoint_path) if checkpoint_path else {}
    if cfg.get("load_from") and not checkpoint_path and "://" not in str(cfg.load_from):
        find_model(cfg.load_from)  # Raises before the data is read, which can take long.
    prepared, dataset = prepare_training_config(
        cfg, download=download, dataset_meta=get_dataset_meta(checkpoint)
    )
    if checkpoint_path:
        check_resumable(prepared, dataset, checkpoint, checkpoint_path)
    prepared.work_dir, prepared.resume = str(directory), checkpoint_path is not None

    with work_dirs.lock_work_dir(directory):
        if work_dirs.check_work_dir(directory, resume=resume) != checkpoint_path:
            raise FileExistsError(f"Another run has written to {directory}. Run the command again.")
        if get_rank() == 0 and not checkpoint_path:
            recorder.write_records()
        runner_class = registry.RUNNERS.get(prepared.runner_type)
        if checkpoint_path and not issubclass(runner_class, CapsRunner):
            prepared.load_from = str(checkpoint_path)
        runner = runner_class.from_cfg(prepared)
        if isinstance(runner, CapsRunner):
            runner.set_training_inputs(dataset, checkpoint_path, checkpoint)
        if checkpoint_path:
            runner.register_hook(recorder)
        runner.train()
    return directory


def _append_overrides(
    overrides: list[dict[str, Any]], data: str | Path | None, options: Mapping[str, Any]
) -> list[dict[str, Any]]:
    """Return `overrides` followed by this invocation's, without values that JSON cannot store."""
    entry: dict[str, Any] = {
        "data": data and str(Path(data).expanduser().absolute()),
        "options": {},
    }
    for key, value in options.items():
        try:
            entry["options"][key] = json.loads(json.dumps(value))
        except TypeError:
            continue
    return [*(old for old in overrides if old != entry), entry]


class _RunRecorder(Hook):
    """Write `run.json` and `config.py`. As a hook, it waits until resuming has succeeded."""

    def __init__(self, work_dir: Path, cfg: Config, overrides: list[dict[str, Any]]) -> None:
        self.work_dir, self.cfg, self.overrides = work_dir, cfg, overrides

    def write_records(self) -> None:
        work_dirs.write_overrides(self.work_dir, self.overrides)
        work_dirs.write_config(self.work_dir, self.cfg)

    @master_only
    def before_train(self, runner: Any) -> None:
        self.write_records()
