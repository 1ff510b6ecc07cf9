import json
from pathlib import Path

import pytest
from support.helpers import run_python

from caps_plugins.ops.verification import CASES

pytest.importorskip("triton")

# The most that one block may use, from the CUDA programming guide's table of capabilities.
SHARED_MEMORY = {80: 163 * 1024, 90: 227 * 1024}


@pytest.mark.slow
@pytest.mark.parametrize("arch", SHARED_MEMORY)
def test_every_kernel_compiles_within_shared_memory_and_registers(arch):
    script = Path(__file__).with_name("compile_for_gpu.py")
    done = run_python(script, arch, env={"TRITON_INTERPRET": None})
    reports = [json.loads(line) for line in done.stdout.splitlines()]
    shipped = [report for report in reports if " " not in report["case"]]

    assert len({report["case"] for report in shipped}) == len(CASES)
    assert max(report["shared"] for report in reports) <= SHARED_MEMORY[arch]
    assert [report for report in shipped if report["stack_bytes"]] == []
    tensor_core_kernels = {report["kernel"] for report in shipped if report["tensor_cores"]}
    assert tensor_core_kernels == {
        "write_point_statistics",
        "sum_point_votes",
        "write_point_grads",
        "write_parameter_grads",
    }
    # Atomic additions make sums unrepeatable, so deterministic mode avoids this kernel.
    assert {report["kernel"] for report in reports if report["atomics"]} == {"_unpool_edges"}


@pytest.mark.slow
def test_autotuner_selects_the_fastest_tile_and_caches_it_on_disk(tmp_path):
    script = Path(__file__).with_name("tune_for_gpu.py")
    environment = {"TRITON_INTERPRET": None, "TRITON_CACHE_DIR": str(tmp_path)}
    results = [json.loads(run_python(script, env=environment).stdout) for _ in range(2)]
    last_tile = {"QUERIES": 128, "num_warps": 4}
    assert results == [[2, last_tile], [0, last_tile]]
