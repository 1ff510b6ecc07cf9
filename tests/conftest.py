import os

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Before Triton is first imported.

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=20,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    for item in items:  # Triton's interpreter runs each program in Python.
        if hasattr(item, "callspec") and item.callspec.params.get("backend") == "triton":
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def _isolate_session_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CAPS_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _isolate_test_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("CAPS_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(params=["torch", "chunked", "numba", "triton"])
def backend(request):
    """Each backend, with new tensors on the device that it takes."""
    if request.param == "triton":
        pytest.importorskip("triton")
    with torch.device("cuda" if request.param != "numba" and torch.cuda.is_available() else "cpu"):
        yield request.param


@pytest.fixture
def disable_checksums(monkeypatch):
    """Make torchvision accept the generated files, which lack the published checksums."""
    for module in ("cifar", "svhn"):
        monkeypatch.setattr(f"torchvision.datasets.{module}.check_integrity", lambda *_: True)


@pytest.fixture
def enable_deterministic_mode():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)
