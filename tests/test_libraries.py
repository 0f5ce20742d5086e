"""Arrays of PyTorch and of other libraries, as arguments and results."""

import subprocess
import sys

import numpy as np
import pytest
from harness import assert_same, wide
from programs import product

import gemmweave as gw


@pytest.mark.parametrize(
    ("name", "result"),
    [("float16", "float16"), ("bfloat16", "bfloat16"), ("float8_e4m3fn", "bfloat16"), ("float8_e5m2", "bfloat16")],
)
def test_pytorch_tensors_give_pytorch_tensors(data, torch, name, result):
    x, w = (torch.from_numpy(data.integers(*shape)).to(getattr(torch, name)) for shape in [(8, 5), (3, 8)])
    y = gw.fuse(product)(x.T, w)
    assert y.dtype is getattr(torch, result)
    assert torch.equal(y.float(), x.T.float() @ w.float().T)


def test_pytorch_types_name_casts_and_specs(data, torch):
    x, w = torch.from_numpy(data.integers(5, 4)), torch.from_numpy(data.integers(3, 4))
    out = torch.empty(5, 3, dtype=torch.float8_e4m3fn)
    assert gw.fuse(lambda x, w: (x @ w.T).to(torch.float8_e4m3fn))(x, w, out=out) is out
    assert torch.equal(out.float(), x.float() @ w.float().T)
    assert gw.Spec((2, 2), torch.bfloat16) == gw.Spec((2, 2), "bf16")


def test_a_tensor_that_needs_a_gradient_is_refused_while_grad_mode_is_on(torch):
    x, w = torch.ones(5, 8, dtype=torch.half), torch.nn.Parameter(torch.ones(3, 8, dtype=torch.half))
    with pytest.raises(gw.ArgumentError, match="w requires a gradient.*no_grad"):
        gw.fuse(product)(x, w)
    with torch.no_grad():
        assert (gw.fuse(product)(x, w) == 8).all()


def test_pytorch_functions_and_other_devices_are_refused(torch):
    x = torch.ones(8, 8, dtype=torch.half)
    with pytest.raises(gw.ProgramError, match="PyTorch's softmax"):
        gw.fuse(lambda x, w: torch.softmax(x @ w.T, -1))(x, x)
    with pytest.raises(gw.ArgumentError, match="w is not a plain dense tensor"):
        gw.fuse(product)(x, x.to("meta"))


class Foreign:
    """An array of a library that offers only DLPack."""

    def __init__(self, array):
        self.__array = array

    def __dlpack__(self, **options):
        return self.__array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.__array.__dlpack_device__()


def test_any_dlpack_array(data):
    x, w, out = data.integers(10, 8)[1::2], data.integers(8, 3).T, np.empty((5, 3), np.float16)
    gw.fuse(product)(Foreign(x), Foreign(w), out=Foreign(out))
    assert_same(out, wide(x) @ wide(w).T)
    with pytest.raises(gw.ArgumentError, match="cannot make a fp16 Foreign.*out="):
        gw.fuse(product)(Foreign(x), Foreign(w))


def test_importing_and_running_on_numpy_loads_no_framework():
    script = """
import sys, numpy, gemmweave
ones = numpy.ones((4, 4), numpy.float16)
gemmweave.fuse(lambda x, w: x @ w.T)(ones, ones)
print(sorted({"torch", "jax", "cupy", "typer"} & sys.modules.keys()))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout == "[]\n"
