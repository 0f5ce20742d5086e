"""Arrays of PyTorch and of other libraries, as arguments and results."""

import ctypes
import subprocess
import sys

import numpy as np
import pytest

import gemmweave as gw
from tests.support.harness import assert_same, wide
from tests.support.programs import product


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


def test_a_tensor_that_needs_a_gradient_gets_one_while_grad_mode_is_on(torch):
    x, w = torch.ones(5, 8, dtype=torch.half), torch.nn.Parameter(torch.ones(3, 8, dtype=torch.half))
    gw.fuse(product)(x, w).sum().backward()
    assert (w.grad == 5).all()
    with torch.no_grad():
        assert (gw.fuse(product)(x, w) == 8).all()


def test_pytorch_functions_and_other_devices_are_refused(torch):
    x = torch.ones(8, 8, dtype=torch.half)
    with pytest.raises(gw.ProgramError, match="PyTorch's cumsum"):
        gw.fuse(lambda x, w: torch.cumsum(x @ w.T, -1))(x, x)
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


class Early(Foreign):
    """From before DLPack had versions."""

    def __dlpack__(self, stream=None):
        return super().__dlpack__(stream=stream)


class Copying(Foreign):
    """Its memory cannot be shared, so the standard lets it hand out a copy unless that is forbidden."""

    def __dlpack__(self, copy=None, **options):
        if copy is False:
            raise BufferError("its memory is private")
        return super().__dlpack__(copy=True, **options)


class Patched(Foreign):
    """With other bytes at an offset in its DLManagedTensorVersioned."""

    def __init__(self, array, offset, content):
        super().__init__(array)
        self.offset, self.content = offset, content

    def __dlpack__(self, **options):
        capsule = super().__dlpack__(**options)
        pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        address = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")
        ctypes.memmove(address + self.offset, self.content, len(self.content))
        return capsule


def test_a_producer_from_before_versions(data):
    x, w, out = data.integers(5, 8), data.integers(3, 8), np.empty((5, 3), np.float16)
    gw.fuse(product)(Early(x), Early(w), out=Early(out))
    assert_same(out, wide(x) @ wide(w).T)


@pytest.mark.parametrize("device", ["auto", "emulator"])
def test_a_read_only_dlpack_array_is_an_input_but_never_an_out(data, device):
    fused, x, w = gw.fuse(product, device=device), data.integers(5, 8), data.integers(3, 8)
    out, locked = np.empty((5, 3), np.float16), np.zeros((5, 3), np.float16)
    w.flags.writeable = locked.flags.writeable = False
    fused(Foreign(x), Foreign(w), out=Foreign(out))
    assert_same(out, wide(x) @ wide(w).T)
    with pytest.raises(gw.ArgumentError, match="out is read-only"):
        fused(Foreign(x), Foreign(w), out=Foreign(locked))
    assert not locked.any()


@pytest.mark.parametrize(
    ("wrap", "cause"),
    [
        (Copying, "out cannot be read through DLPack: its memory is private"),
        (lambda array: Patched(array, 0, b"\2"), "out cannot be read through DLPack: it has version 2"),
        (lambda array: Patched(array, 54, b"\2"), "2 x 16 bits"),
    ],
    ids=["a copy", "a later version", "two lanes"],
)
def test_what_dlpack_allows_and_a_kernel_cannot_use(data, wrap, cause):
    with pytest.raises(gw.Error, match=cause):
        gw.fuse(product)(data.integers(5, 8), data.integers(3, 8), out=wrap(np.empty((5, 3), np.float16)))


def test_importing_and_running_on_numpy_loads_no_framework():
    script = """
import sys, numpy, gemmweave
ones = numpy.ones((4, 4), numpy.float16)
gemmweave.fuse(lambda x, w: x @ w.T)(ones, ones)
print(sorted({"torch", "jax", "cupy", "typer"} & sys.modules.keys()))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout == "[]\n"
