"""Interrupt runs in several ways, resume each to its end, and print the results as JSON.

Usage: interrupted_runs.py DIRECTORY. It is a separate program because each run is forked from it,
which avoids repeating the imports and is safe only in a process with one thread.
"""

import gc
import json
import os
import random
import resource
import signal
import socket
import sys
from contextlib import redirect_stdout
from functools import partial
from itertools import count
from pathlib import Path
from typing import NamedTuple

import mmengine.config.config

from caps_plugins import engine
from caps_plugins.cli import main

KILL_COUNT = 20
OPTIONS = {
    **{f"{split}_dataloader.dataset.size": 35 for split in ("train", "val", "test")},
    "model.network.blocks": [(2, 2, 2)],
    "model.network.stem_channels": 4,
    "model.network.stem_stride": 4,
    "model.network.drop_rate": 0.1,
    "train_dataloader.batch_size": 7,
    "train_dataloader.dataset.val_fraction": 0.4,
    "train_dataloader.dataset.pipeline": [dict(type="RandomHorizontalFlip")],
    "train_cfg.max_epochs": 10,
    "custom_hooks": [dict(type="SpreadMarginHook"), dict(type="EMAHook", momentum=0.3)],
    "default_hooks.curves": dict(type="EpochSeedHook"),  # Plotting takes longer than these runs.
}


class RunResult(NamedTuple):
    statuses: list[int]
    errors: str  # The standard error of rank 0.
    cpu_seconds: float


def kill_process(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def kill_after(cpu_seconds):
    signal.signal(signal.SIGPROF, kill_process)
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)


def add_checkpoint_callback(event, occurrence, action):
    """Call `action` before the process's `occurrence`-th audit `event` on a checkpoint file."""
    event_counter = count(1)

    def handle_event(name, args):
        is_match = name == event and str(args[0]).endswith(".pth")
        if (
            is_match
            and (name != "open" or "w" in (args[1] or ""))
            and next(event_counter) == occurrence
        ):
            action()

    sys.addaudithook(handle_event)


def limit_file_size(max_bytes):
    """Make the operating system truncate every file at `max_bytes` bytes."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, max_bytes))


def kill_while_writing(occurrence, max_bytes):
    signal.signal(signal.SIGXFSZ, kill_process)
    add_checkpoint_callback("open", occurrence, partial(limit_file_size, max_bytes))


def run_training(config, work_dir, process_count, fault=None, faulty_rank=0):
    """Start or resume `caps train`. The process with `faulty_rank` calls `fault` first."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        rendezvous = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": server.getsockname()[1]}
    run_config = work_dir / "config.py"
    source = [run_config] if run_config.exists() else [config, "--work-dir", work_dir]
    source += ["--resume"] * (work_dir / "run.json").exists()
    read_fd, write_fd = os.pipe()
    ranks = {}
    for rank in range(process_count):
        if pid := os.fork():
            ranks[pid] = rank
            continue
        status = 2
        try:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            os.dup2(write_fd if rank == 0 else 1, 2)
            if process_count > 1:
                variables = {
                    **rendezvous,
                    "RANK": rank,
                    "LOCAL_RANK": rank,
                    "WORLD_SIZE": process_count,
                }
                os.environ.update({key: str(value) for key, value in variables.items()})
            if fault and rank == faulty_rank:
                fault()
            status = main(["train", *map(str, source)])
        finally:
            os._exit(status)
    os.close(write_fd)
    statuses, seconds = [0] * process_count, 0
    while ranks:
        pid, status, usage = os.wait4(-1, 0)
        statuses[ranks.pop(pid)] = os.waitstatus_to_exitcode(status)
        seconds = usage.ru_utime + usage.ru_stime
        for other in ranks if status and process_count > 1 else ():  # As torchrun does.
            os.kill(other, signal.SIGKILL)
    with open(read_fd) as errors:
        return RunResult(statuses, errors.read(), seconds)


def interrupt_runs(config, directory, process_count):
    generator, names = random.Random(process_count), (directory / f"run_{n}" for n in count())
    baseline = run_training(config, directory / "baseline", process_count)
    assert not any(baseline.statuses), baseline.errors
    size = (directory / "baseline" / "best.pth").stat().st_size
    results = {
        "kills": 0,
        "partial_writes": 0,
        "epochs_at_kill": [],
        "finished": [],
        "disk_full": [],
    }

    def move_work_dir(work_dir):
        return work_dir.rename(next(names)) if work_dir.exists() else work_dir

    work_dir = next(names)
    while results["kills"] < KILL_COUNT:
        occurrence, faulty_rank = generator.randint(1, 3), 0
        if results["kills"] % 4 == 1:
            fault = partial(kill_while_writing, occurrence, generator.randrange(1, size))
        elif results["kills"] % 4 == 3:
            fault = partial(
                add_checkpoint_callback,
                generator.choice(["os.rename", "os.remove"]),
                occurrence,
                kill_process,
            )
        else:
            fault = partial(kill_after, generator.uniform(0.01, 0.6) * baseline.cpu_seconds)
            faulty_rank = generator.randrange(process_count)
        statuses, errors, _ = run_training(config, work_dir, process_count, fault, faulty_rank)
        if not any(statuses):
            results["finished"].append(str(work_dir))
            work_dir = next(names)
            continue
        assert statuses[faulty_rank] == -signal.SIGKILL, errors
        results["kills"] += 1
        results["partial_writes"] += any(
            p.stat().st_size < size for p in work_dir.glob(".part*.pth")
        )
        results["epochs_at_kill"].append(
            max((int(p.stem[6:]) for p in work_dir.glob("epoch_*.pth")), default=0)
        )
        work_dir = move_work_dir(work_dir)

    disk_full = next(names)
    for occurrence, max_bytes in ((3, size // 2), (2, 0)):
        fault = partial(
            add_checkpoint_callback, "open", occurrence, partial(limit_file_size, max_bytes)
        )
        results["disk_full"].append(run_training(config, disk_full, process_count, fault).errors)
        disk_full = move_work_dir(disk_full)

    for last in (work_dir, disk_full):
        statuses, errors, _ = run_training(config, last, process_count)
        assert not any(statuses), errors
        results["finished"].append(str(last))
    return results


if __name__ == "__main__":
    root = Path(sys.argv[1])
    # mmengine formats the config with yapf at each checkpoint, which is most of a tiny run's time.
    mmengine.config.config.FormatCode = lambda text, **_: (text, False)
    config_path = root / "tiny.py"
    config_path.write_text(engine.load_config("ncaps_demo", options=OPTIONS).pretty_text)
    with redirect_stdout(sys.stderr):  # Triggers the lazy imports.
        engine.train(config_path, work_dir=root / "warm", options={"train_cfg.max_epochs": 1})
    gc.freeze()  # Otherwise each fork would copy every page that the collector visits.
    print(json.dumps({n: interrupt_runs(config_path, root / str(n), n) for n in (1, 2)}))
