"""The two examples that train."""

from importlib import import_module

import numpy as np
import pytest

import gemmweave as gw
from tests.support import ROOT


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", ["fit_sdf", "fit_image"])
@pytest.mark.parametrize(
    ("device", "steps", "batch"), [("cpu", 40, 256), pytest.param("cuda", 300, 1 << 14, marks=pytest.mark.gpu)]
)
def test_the_loss_follows_eagers(torch, monkeypatch, name, device, steps, batch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    example = import_module(name)
    for module in (example, import_module("training")):
        monkeypatch.setattr(module, "DEVICE", device)
    with torch.enable_grad():
        fused, eager = (example.fit(each, steps, batch)[1] for each in (gw.fuse(example.network), example.network))
    ours, theirs = (np.reshape(each, (4, -1)).mean(-1) for each in (fused, eager))
    assert ours[-1] < 0.9 * ours[0]
    np.testing.assert_allclose(ours, theirs, rtol=0.15)
