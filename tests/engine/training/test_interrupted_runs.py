import json
import sys
from pathlib import Path

import pytest
import torch
from support.helpers import load_checkpoint, run_python
from torch.testing import assert_close

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="It forks, and limits file sizes."),
]


@pytest.fixture(scope="module")
def scenario_results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("interrupted")
    env = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    process = run_python(
        Path(__file__).with_name("interrupted_runs.py"), directory, env=env, cwd=directory
    )
    return directory, json.loads(process.stdout)


@pytest.mark.parametrize("process_count", ["1", "2"])
def test_killed_runs_and_runs_on_a_full_disk_resume_bit_for_bit(scenario_results, process_count):
    directory, results = scenario_results[0], scenario_results[1][process_count]
    assert results["kills"] == 20
    assert results["partial_writes"] >= 4
    assert len(set(results["epochs_at_kill"])) >= 4
    for errors in results["disk_full"]:
        (line,) = errors.splitlines()
        assert line.startswith("caps: error: Cannot write to")

    assert len(results["finished"]) >= 2
    for name in ("epoch_10.pth", "best.pth"):
        baseline = load_checkpoint(directory / process_count / "baseline" / name)
        for run in map(Path, results["finished"]):
            resumed = load_checkpoint(run / name)
            assert resumed["meta"]["epoch"] == baseline["meta"]["epoch"]
            for key in ("state_dict", "ema_state_dict"):
                assert_close(resumed[key], baseline[key], atol=0, rtol=0)
            assert not list(run.glob(".partial-*"))
    first, last = (
        load_checkpoint(directory / process_count / "baseline" / f"epoch_{n}.pth") for n in (9, 10)
    )
    key = "network.head.fc.weight"
    assert not torch.equal(first["state_dict"][key], last["state_dict"][key])


def test_processes_pass_no_results_through_the_current_directory(scenario_results):
    assert {path.name for path in scenario_results[0].iterdir()} == {"1", "2", "tiny.py", "warm"}
