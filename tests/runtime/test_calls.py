"""After the first call, C serves calls by itself. It must take only those that Python would treat the same way."""

import ctypes
import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gemmweave as gw
from gemmweave.emulator import emulator
from tests.support.harness import Data, laid_out
from tests.support.programs import biased_chain, biased_integers

WIDTHS = [16, 32, 16]


def residual(x, w, c, scale=1.0, how="add"):
    return x @ w.mT * scale + c if how == "add" else x @ w.mT * scale - c


class Watched:
    """A function on the emulator that checks each result, and counts the calls that reached Python's slow path."""

    def __init__(self, program, convert=lambda array: array):
        self.fused, self.meaning, self.convert = gw.fuse(program, device="emulator"), gw.fuse(program), convert
        self.slow, slowly = 0, self.fused._call_slowly

        def counted(*args, **kwargs):
            self.slow += 1
            return slowly(*args, **kwargs)

        self.fused._call_slowly = counted

    def __call__(self, *args, out=None, **kwargs):
        expected = self.meaning(*args, **kwargs)
        given = [self.convert(each) if isinstance(each, np.ndarray) else each for each in args]
        out = None if out is None else self.convert(out)
        result = self.fused(*given, out=out, **kwargs)
        assert out is None or result is out
        np.testing.assert_array_equal(np.asarray(result), expected)


@pytest.fixture(params=["numpy", "torch"])
def convert(request):
    return pytest.importorskip("torch").from_numpy if request.param == "torch" else lambda array: array


def operands(m, *leading, seed=0):
    data = Data(seed + m)
    return data.integers(*leading, m, 16), data.integers(24, 16), data.integers(*leading, m, 24)


@pytest.mark.parametrize("given", [False, True], ids=["new outputs", "out="])
def test_new_addresses_and_a_new_m_stay_in_c(convert, given):
    watched = Watched(biased_chain, convert)
    for m in (12, 9, 16, 1, 2, 11):
        watched(*biased_integers(Data(m), m, WIDTHS), out=np.empty((m, 16), np.float16) if given else None)
    assert watched.slow == 1


def test_a_new_range_of_m_asks_python_once(convert):
    watched = Watched(residual, convert)
    for m in (10, 100, 11, 101, 12, 128):
        watched(*operands(m))
    assert watched.slow == 2


def test_leading_axes_that_happened_to_be_equal_or_one_may_part(convert):
    watched = Watched(residual, convert)
    for batch, m in ((1, 1), (1, 3), (3, 3), (2, 5), (4, 3), (1, 7), (2, 2)):
        watched(*operands(m, batch))
    assert watched.slow == 4


def test_per_batch_weights_with_a_new_m_and_batch(convert):
    watched = Watched(biased_chain, convert)
    for batch, m in ((3, 10), (2, 13), (4, 4), (2, 1)):
        watched(*biased_integers(Data(m), m, WIDTHS, (batch,)))
    assert watched.slow == 1


def test_a_column_major_input_is_aligned_only_for_some_m(convert):
    watched = Watched(residual, convert)
    for m in (80, 67, 96, 69, 68, 76):
        x, w, c = operands(m)
        watched(np.asfortranarray(x), w, c)
    assert watched.slow == 3


@pytest.mark.parametrize("layout", [{"shift": 1}, {"pad": 8}, {"pad": 1}, {"step": 2}, {"order": "col"}], ids=str)
@pytest.mark.parametrize("which", range(4), ids=["x", "w", "c", "out"])
def test_another_layout_is_never_taken_for_the_first(convert, layout, which):
    watched = Watched(residual, convert)
    for m, odd in ((10, False), (10, True), (12, True), (12, False)):
        *arrays, out = (
            laid_out(each, **layout if odd and index == which else {})
            for index, each in enumerate((*operands(m), np.zeros((m, 24), np.float16)))
        )
        watched(*arrays, out=out)


def test_numbers_change_freely_and_constants_choose_the_program(convert):
    watched = Watched(residual, convert)
    for scale in (2.0, -1.0, 0.5):
        watched(*operands(8), scale)
    assert watched.slow == 1
    for _ in range(2):
        watched(*operands(8))
        watched(*operands(8), 3)
        watched(*operands(8), how="add")
        watched(*operands(8), scale=4.0)
        watched(*operands(8), scale=0.5, how="subtract")
        watched(*operands(8), how="".join(["sub", "tract"]), scale=2.0)
    assert watched.slow == 6
    with pytest.raises(gw.ArgumentError, match="unexpected keyword argument 'scales'"):
        watched.fused(*operands(8), scales=4.0)


def test_a_default_array_is_never_taken_for_a_given_one():
    zeros, (x, w, c) = np.zeros(24, np.float16), operands(8)
    watched = Watched(lambda x, w, bias=zeros, scale=1.0: x @ w.T * scale + bias)
    for _ in range(2):
        watched(x, w, bias=c[0])
        watched(x, w, scale=2.0)


def test_an_operand_that_is_broadcast_only_sometimes(convert):
    watched, (x, w, c) = Watched(residual, convert), operands(8)
    for operand in (c, c[:1], c[:, :1], c[0], c):
        watched(x, w, operand)


def test_updating_a_residual_in_place_stays_in_c(convert):
    watched = Watched(residual, convert)
    watched(*operands(8), out=np.empty((8, 24), np.float16))
    x, w, c = operands(9)
    watched(x, w, c, out=c)
    assert watched.slow == 1


def test_bad_calls_are_still_refused_after_good_ones(convert):
    fused = gw.fuse(lambda x, w, c: x @ w.T + c, device="emulator")
    x, w, c, out = (convert(Data().integers(rows, 16)) for rows in (8, 16, 8, 8))
    longer = convert(Data().integers(12, 16))
    fused(x, w, c, out=out)
    for cause, args, given in (
        ("overlaps x", (x, w, c), x),
        ("overlaps w", (x, w, c), w[4:12]),
        ("overlaps c", (x, w, longer[1:9]), longer[:8]),
        ("disagree on M", (x, w, longer), out),
        ("they must match", (x, w, c), longer),
        ("they must match", (x, w, c), convert(np.empty((8, 16), np.float32))),
        ("holds 2", (x, w, c), (out, out)),
        ("is a set", (x, w, {1}), out),
    ):
        with pytest.raises(gw.ArgumentError, match=cause):
            fused(*args, out=given)


def test_an_out_that_overlaps_itself_only_at_a_larger_m():
    fused, memory = gw.fuse(residual, device="emulator"), np.empty(1000, np.float16)

    def out(m):
        return np.lib.stride_tricks.as_strided(memory, (m, 24), (2, 24))

    fused(*operands(10), out=out(10))
    with pytest.raises(gw.ArgumentError, match="its elements overlap"):
        fused(*operands(14), out=out(14))


def test_a_read_only_out_is_refused_after_a_writable_one():
    fused, out = gw.fuse(residual, device="emulator"), np.empty((8, 24), np.float16)
    fused(*operands(8), out=out)
    out.flags.writeable = False
    with pytest.raises(gw.ArgumentError, match="read-only"):
        fused(*operands(8), out=out)


def test_what_dlpack_does_not_say_of_a_tensor_is_still_checked(torch):
    fused, (x, w, c) = gw.fuse(residual, device="emulator"), map(torch.from_numpy, operands(8))
    parts = torch.ones(8, 24, dtype=torch.complex64)
    out = fused(x, w, parts.imag)
    with pytest.raises(gw.ArgumentError, match="c is not a plain dense tensor"):
        fused(x, w, parts.conj().imag)
    fused(x, w, c, out=out)
    version = out._version
    fused(x, w, c, out=out)
    assert out._version > version
    for odd in (c.to_sparse(), c.to("meta")):
        with pytest.raises(gw.ArgumentError, match="c is not a plain dense tensor"):
            fused(x, w, odd)
    with pytest.raises(gw.ArgumentError, match="w requires a gradient"):
        fused(x, w.requires_grad_(), c, out=out)
    with torch.inference_mode():
        uncounted = torch.empty_like(out)
        assert torch.equal(fused(x, w, c, out=uncounted), out)
    uncounted.data = torch.empty_like(out)  # no longer an inference tensor, but still without a version
    assert torch.equal(fused(x, w.detach(), c, out=uncounted), out)


def test_pytorch_tensors_are_read_without_python(torch, monkeypatch):
    if not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
        pytest.skip("this PyTorch has no exchange API")
    fused, tensors = gw.fuse(residual, device="emulator"), list(map(torch.from_numpy, operands(8)))
    expected = fused(*tensors)
    monkeypatch.setattr(torch.Tensor, "data_ptr", None)
    assert torch.equal(fused(*tensors), expected)


def test_several_outputs_and_a_workspace():
    def program(x, w, c):
        y = x @ w.T + c
        return y.T, y.sum(-1), y.sum(-2), gw.absmax(y)

    watched = Watched(program)
    for m in (72, 88, 72):
        for got, wanted in zip(watched.fused(*operands(m)), watched.meaning(*operands(m)), strict=True):
            np.testing.assert_array_equal(got, wanted)
    assert watched.slow == 1


def test_no_array_is_kept_alive(convert):
    fused, references = gw.fuse(residual, device="emulator"), []
    for _ in range(2):
        arrays = [convert(each.copy()) for each in operands(8)]
        references += map(weakref.ref, (*arrays, fused(*arrays)))
    del arrays
    gc.collect()
    assert [each() for each in references] == [None] * 8


@pytest.mark.sample(1)
def test_calls_with_a_changing_m_keep_no_objects(convert):
    fused = gw.fuse(lambda x, w, c: (x @ w.T + c).sum(-2), device="emulator")  # with a workspace
    x, w, c = map(convert, operands(16))

    def objects_after(calls):
        for call in range(calls):
            fused(x[: 2 + call % 15], w, c[: 2 + call % 15])
        gc.collect()
        sys._clear_type_cache()  # which keeps up to 4096 of the names that C looked up
        return sys.getallocatedblocks()

    before = objects_after(100)
    assert objects_after(1000) - before < 200


def test_threads_share_one_function_while_it_learns():
    watched = Watched(residual)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda m: watched(*operands(m)), [3, 20, 5, 30, 40, 7, 25, 50] * 4))
    assert watched.slow < 16


def test_another_devices_context_is_current_before_and_after():
    driver, other, current = emulator().driver, 1234, ctypes.c_void_p()
    push, get, pop = (
        ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(each)
        for each in (driver.push_context, driver.get_context, driver.pop_context)
    )
    watched = Watched(residual)
    push(other)
    try:
        for _ in range(2):
            watched(*operands(8))
            get(ctypes.addressof(current))
            assert current.value == other
    finally:
        pop(ctypes.addressof(current))
