import multiprocessing
import platform
import re
import threading

import numba
import pytest
import torch
from support.helpers import ROOT, TOLERANCE, run_python
from torch.testing import assert_close
from torch.utils.data import DataLoader

from caps_plugins.ops import chamfer_distance, route_points
from caps_plugins.ops.cpu import jit, threads


def run_kernels(_=None):
    """Run routing and Chamfer on inputs large enough to use every thread."""
    generator = torch.Generator().manual_seed(0)
    x, weight = (
        torch.randn(4000, 8, generator=generator),
        torch.randn(16, 8, 8, generator=generator),
    )
    pose = route_points(
        x.requires_grad_(), weight / 8, weight[..., 0], torch.tensor([0, 1500, 4000])
    )
    distance, _ = chamfer_distance(x[None, :2000, :3], x[None, 2000:, :3])
    return pose.detach(), distance.detach(), torch.autograd.grad(pose.sum() + distance, x)[0]


@pytest.mark.slow
@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="no fork here")
@pytest.mark.skipif(torch.cuda.is_available(), reason="autograd's GPU threads forbid a fork")
def test_kernels_work_in_forked_workers():
    expected = run_kernels()
    options = dict(num_workers=2, multiprocessing_context="fork", timeout=120)
    results = list(DataLoader(range(2), collate_fn=run_kernels, **options))
    assert_close(results, [expected] * 2)


@pytest.mark.parametrize("openmp", [True, False])
def test_jobs_run_concurrently_and_propagate_errors(monkeypatch, openmp):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    if not openmp:
        monkeypatch.setattr(threads, "_load_openmp_entry", lambda: None)
    barrier = threading.Barrier(2, timeout=30)

    def compute_square(value):
        barrier.wait()
        return value**2

    assert threads.run_parallel(compute_square, [(n,) for n in range(4)]) == [0, 1, 4, 9]
    with pytest.raises(ZeroDivisionError):
        threads.run_parallel(lambda n: 1 / n, [(1,), (0,)])


@pytest.mark.parametrize("openmp", [True, False])
def test_nested_jobs_run_sequentially(monkeypatch, openmp):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    if not openmp:
        monkeypatch.setattr(threads, "_load_openmp_entry", lambda: None)

    def is_single_threaded():
        return threads.run_parallel(threading.get_ident, [(), ()]) == [threading.get_ident()] * 2

    assert threads.run_parallel(is_single_threaded, [(), ()]) == [True, True]
    assert threads.get_thread_count() == 2


def test_single_torch_thread_disables_parallelism(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    assert threads.run_parallel(threading.get_ident, [(), ()]) == [threading.get_ident()] * 2


def test_kernels_compile_without_writable_cache(monkeypatch):
    def raise_permission_error(self):
        raise PermissionError

    monkeypatch.setattr(
        numba.core.caching._CacheLocator, "ensure_cache_path", raise_permission_error
    )

    def double(value):
        return 2 * value

    with pytest.raises(RuntimeError, match="no locator"):
        numba.njit(cache=True)(double)
    assert jit.kernel(double)(21) == 42


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="emulates other x86 processors")
@pytest.mark.parametrize("features", ["+avx,+avx2,+fma", "+sse2"])
def test_kernels_support_smaller_simd_widths(tmp_path, features):
    env = {
        "NUMBA_CPU_NAME": "x86-64",
        "NUMBA_CPU_FEATURES": features,
        "NUMBA_CACHE_DIR": str(tmp_path),
    }
    selection = "equal_float64 and numba and (3-euclidean or dtype0) or shape2-dtype1"
    process = run_python("-m", "pytest", "-q", "tests/ops", "-k", selection, env=env, cwd=ROOT)
    assert int(re.findall(r"(\d+) passed", process.stdout)[-1]) >= 4


@pytest.mark.slow
def test_routing_supports_16_lanes_without_avx512(tmp_path):
    script = """
import sys, pytest
from caps_plugins.ops.cpu import simd
simd.LANES, simd.REGISTER_COUNT = 16, 32  # LLVM splits the vectors into the host's registers.
selection = "equal_float64 and numba and 3-euclidean"
sys.exit(pytest.main(["-q", "tests/ops/test_routing.py", "-k", selection]))
"""
    process = run_python("-c", script, env={"NUMBA_CACHE_DIR": str(tmp_path)}, cwd=ROOT)
    assert "1 passed" in process.stdout


@pytest.mark.slow
def test_bfloat16_routing_matches_float64_with_an_emulated_dot_product(tmp_path):
    script = ROOT / "tests" / "support" / "avx512_emulator.py"
    errors = run_python(script, env={"NUMBA_CACHE_DIR": str(tmp_path)}).stdout.split()
    assert [float(error) < TOLERANCE[torch.bfloat16] for error in errors] == [True, True]


@pytest.mark.slow
def test_generic_processor_runs_bfloat16_routing(tmp_path):
    script = """
import torch
from caps_plugins.ops import route_points
torch.manual_seed(0)
inputs = [tensor.bfloat16() for tensor in (torch.randn(40, 8), torch.randn(5, 4, 8) / 3)]
inputs += [torch.zeros(5, 4).bfloat16(), torch.tensor([0, 40])]
actual, expected = (route_points(*inputs, backend=name).float() for name in ("numba", "torch"))
print(float((actual - expected).norm() / expected.norm()))
"""
    env = {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    assert float(run_python("-c", script, env=env).stdout) < TOLERANCE[torch.bfloat16]
