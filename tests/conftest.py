import os
import random
from collections import defaultdict

import pytest

from gemmweave.runtime import cuda
from gemmweave.runtime.device import Target
from gemmweave.runtime.nvrtc import Binary
from tests.support.harness import Bench, Data

# Many workers share few cores. Set before NumPy's BLAS starts its threads in a subprocess.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")


EMULATED_CASES = 3  # of a kernel test. Each plans and compiles for about a second


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    """Leaves a fixed sample of each slow test's cases in `make test`, and moves the others to the sweep."""
    cases = defaultdict(list)
    for item in items:
        if not any(each.name in ("gpu", "sweep") for each in item.iter_markers()):
            cases[item.nodeid.partition("[")[0]].append(item)
    for name, own in cases.items():
        marker, fixtures = own[0].get_closest_marker("sample"), own[0].fixturenames
        count = marker.args[0] if marker else EMULATED_CASES if "bench" in fixtures and "seed" not in fixtures else None
        if count is not None:
            for item in random.Random(name).sample(own, max(len(own) - count, 0)):
                item.add_marker(pytest.mark.sweep)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := cuda.why_no_gpu()):
        pytest.skip(f"needs a GPU: {reason}")


@pytest.fixture(params=["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def bench(request):
    """Runs kernels: every test that takes this runs on the emulator and on the GPU."""
    return Bench(request.param)


@pytest.fixture
def data():
    return Data()


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def plans_only(monkeypatch):
    """Plans for a typical card, and compiles nothing."""
    monkeypatch.setattr(cuda, "why_no_gpu", lambda: "the test hides it")
    monkeypatch.setattr(Target, "compile", lambda self, kernel: Binary(b""))


@pytest.fixture(autouse=True)
def tuning_file(monkeypatch, tmp_path):
    """No test sees the user's tuning, or adds to it."""
    monkeypatch.delenv("GEMMWEAVE_TUNING", raising=False)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    return tmp_path / "data" / "gemmweave" / "tuning.json"
