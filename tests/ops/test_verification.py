"""`auto` on a GPU, with Triton's interpreter in the GPU's role."""

import pytest
import torch
from support.helpers import assert_near

from caps_plugins.ops import backends, route, verification
from caps_plugins.ops.routing import custom_op

triton_backend = pytest.importorskip("caps_plugins.ops.routing.triton_backend")
pytestmark = pytest.mark.parametrize("backend", ["triton"], indirect=True)


@pytest.fixture(autouse=True)
def selected_backends(backend, monkeypatch, tmp_path):
    """The backends with which the custom op ran for the test's votes, which have 9 children."""
    names, run_op = [], custom_op.route

    def record_backend(inputs, *args):
        names.extend(args[-1:] if len(inputs.x) == 9 else [])
        return run_op(inputs, *args)

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(backends, "is_gpu_tensor", lambda tensor: True)
    monkeypatch.setattr(backends, "get_gpu_memory", lambda device: 10**5)
    monkeypatch.setattr(verification, "_verdicts", {})
    monkeypatch.setattr(custom_op, "route", record_backend)
    return names


def check_route(caps=3):
    votes = torch.randn(1, 9, caps, 4)
    assert_near(route(votes, iterations=2), route(votes, iterations=2, backend="torch"))


@pytest.mark.filterwarnings("error:The Triton kernel")
def test_verified_kernel_is_used_and_its_verdict_is_stored(selected_backends, monkeypatch):
    with torch.inference_mode():
        check_route()
    verification._verdicts.clear()  # As in a new process.
    monkeypatch.setattr(verification, "measure_error", lambda *_, **__: pytest.fail("Ran again."))
    check_route()
    assert selected_backends == ["triton", "triton"]


def compute_wrong_gradient(router):
    return [torch.ones_like(router.x)]


def fail_to_compile(router):
    raise RuntimeError("ptxas fatal")


@pytest.mark.parametrize(
    ("fault", "message"),
    [(compute_wrong_gradient, "differs from its reference"), (fail_to_compile, "ptxas fatal")],
)
def test_faulty_kernel_falls_back_with_one_warning(selected_backends, monkeypatch, fault, message):
    monkeypatch.setattr(triton_backend.DenseRouter, "compute_input_grads", fault)
    with pytest.warns(RuntimeWarning, match=message) as warnings:
        list(map(check_route, (3, 3, 50)))
    assert sum("Triton kernel" in str(warning.message) for warning in warnings) == 1
    assert selected_backends == ["chunked"]  # Only for the votes that do not fit in memory.


def test_input_past_the_kernels_limits_uses_the_reference(selected_backends):
    route(torch.randn(1, 9, 2, 4, dtype=torch.float64))
    route(torch.randn(1, 9, 1, 65)[:, :5])
    assert (selected_backends, verification._verdicts) == ([], {})


@pytest.mark.slow
def test_verification_runs_while_compiling(selected_backends):
    votes = torch.randn(1, 9, 3, 4)
    compiled = torch.compile(route, fullgraph=True, backend="aot_eager")
    assert_near(compiled(votes, iterations=2), route(votes, iterations=2, backend="torch"))
    assert list(verification._verdicts.values()) == [True]
