import pytest


@pytest.fixture(autouse=True)
def fresh_dynamo(torch):
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture(params=["emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request, torch):
    """The device for tensors, and the back end's options."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return ("cuda", {}) if request.param == "cuda" else ("cpu", {"device": "emulator"})


@pytest.fixture
def fuses_all(monkeypatch):
    """The back end fuses whatever it can. At a test's sizes, the cost model would often decline."""
    monkeypatch.setattr("gemmweave.torch.compiler.gain.relative_time", lambda program, options: 0)


@pytest.fixture
def in_numpy(monkeypatch, plans_only):
    """The back end takes host tensors, and its functions run in NumPy: for tests of which function it makes."""
    monkeypatch.setattr("gemmweave.torch.compiler.rewrite._device_type", lambda options: "cpu")
