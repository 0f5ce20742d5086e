"""Differentiation as a transform, and `gw.vjp`."""

import copy
import pickle

import numpy as np
import pytest

import gemmweave as gw
from gemmweave.api.training import Saved, Step
from gemmweave.frontend.signature import leaves
from gemmweave.transforms.saving import Saving
from gemmweave.transforms.slopes import SLOPES
from tests.support.gradients import RandomGradient, unrounded, unrounded_trace
from tests.support.harness import ARCHS, OPERATIONS, assert_same, wide
from tests.support.programs import layers_with
from tests.support.random_programs import seeds


def test_every_operation_but_a_comparison_has_a_slope():
    assert {row.name for row in OPERATIONS.values() if row not in SLOPES} == {"<", "<=", ">", ">=", "==", "!="}


@pytest.mark.parametrize("name", [name for name, row in OPERATIONS.items() if row in SLOPES])
def test_each_slope_is_the_limit_of_differences(name):
    """For each operand, and again for that slope's own."""
    op, random = OPERATIONS[name], np.random.default_rng(0)
    low = 0.2 if name in ("sqrt", "rsqrt", "log", "log1p", "power", "divide", "quotient") else -4
    operands = [random.uniform(low, 4, 50).astype(np.float32) for _ in range(op.numpy.__code__.co_argcount)]
    ones = np.ones(50, np.float32)
    function, keywords = gw.fuse(lambda operands: op(*operands)), {}
    for order in range(2):
        value = lambda operands: unrounded(function, operands, **keywords)[0]  # noqa: B023, E731
        grad = ([ones, *[None] * (len(operands) - 1)],) if order else ones
        derivative, more = gw.vjp(function, "operands", grad_name=f"grad{order}"), {f"grad{order}": grad}
        for index, got in enumerate(unrounded(derivative, operands, **keywords, **more)):
            high, low = ([x + step * (at == index) for at, x in enumerate(operands)] for step in (2**-11, -(2**-11)))
            wanted = (value(high) - value(low)) / (wide(high[index]) - low[index])
            np.testing.assert_allclose(got, wanted, rtol=1e-3, atol=1e-4)
        function, keywords = derivative, keywords | more


@pytest.mark.parametrize("seed", seeds(20, 1500))
def test_random_functions_have_pytorchs_first_and_second_derivatives(monkeypatch, seed):
    monkeypatch.setattr("gemmweave.transforms.temporaries.MOST_TEMPORARIES", 1024)  # a few seeds pass the usual limit
    case = RandomGradient(seed)
    if any(each is not None for each in case.grad):
        first = unrounded(case.first, case.floats, case.others, grad=case.grad)
        second = unrounded(case.second, case.floats, case.others, grad=case.grad, second_grad=case.second_grad)
        for got, wanted in zip([*first, *second], leaves(list(case.autograd())), strict=True):
            assert got.shape == wanted.shape
            np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-5 * np.abs(wanted).max(initial=1))


@pytest.mark.parametrize("seed", seeds(12, 900))
def test_each_way_to_save_gives_the_same_gradients(monkeypatch, seed):
    """Every layer counts as large here."""
    monkeypatch.setattr("gemmweave.transforms.products.HIDING_DEPTH", 0)
    monkeypatch.setattr("gemmweave.transforms.lower.WIDEST_MMA", 0)
    monkeypatch.setattr(Step, "_fastest", lambda *_: (Saving.SMALL, Saving.PRODUCTS, Saving.LAYERS)[seed % 3])
    case = RandomGradient(seed)
    arguments, fused = (case.floats, case.others), case.forward
    flat, values = fused._signature.flatten(arguments, {}), fused._read(arguments, {})
    wanted = tuple(place for place, each in enumerate(flat) if any(each is array for array in case.floats))
    step = fused._step(fused._traces.find(values), wanted, values)
    given = [each if has else None for each, has in zip(case.grad, step.differentiable, strict=True)]
    if backward := step.backward(tuple(each is not None for each in given), wanted, Saved.KEEPS):
        made = unrounded_trace(step.forward.function.trace, flat)
        slots = [*flat, *given, *(made[place] for place in step.forward.targets)]
        found = [*unrounded_trace(backward.function.trace, slots), *(slots[each] for each in backward.passed_on)]
        exact = dict(zip(wanted, next(case.autograd()), strict=True))
        for place, got in zip(backward.targets, found, strict=True):
            assert got.shape == exact[place].shape
            np.testing.assert_allclose(got, exact[place], rtol=1e-5, atol=1e-5 * np.abs(exact[place]).max(initial=1))
        assert all(each.function._clocks(inputs, None) for each, inputs in step.passes(values, Saved.KEEPS))


@pytest.mark.parametrize("saving", [Saving.PRODUCTS, Saving.LAYERS])
def test_a_parameter_without_axes_may_be_used_twice(monkeypatch, torch, saving):
    monkeypatch.setattr(Step, "_fastest", lambda *_: saving)
    x, w, s = (torch.ones(shape, dtype=torch.half, requires_grad=True) for shape in ((2, 2), (2, 2), ()))
    gw.fuse(lambda x, w, s: (x @ w.T * s) @ w.T * s)(x, w, s).sum().backward()
    assert (x.grad == 4).all() and (w.grad == 8).all() and s.grad == 32


@pytest.mark.sample(2)
@pytest.mark.parametrize("seed", seeds(4, 400))
def test_a_random_derivative_as_kernels(bench, seed):
    case = RandomGradient(seed)
    if all(each is None for each in case.grad):
        pytest.skip("the function returns only integers")
    function, more = (case.second, {"second_grad": case.second_grad}) if seed % 3 == 2 else (case.first, {})
    arch = [*ARCHS, ARCHS[0]][seed % 4]
    bench.check(function, case.floats, case.others, keywords={"grad": case.grad, **more}, arch=arch)


def affine(x, layer, scale=1.0, mask=None):
    y = (x @ layer["w"].T + layer["b"]) * scale
    return y if mask is None else (y * mask, y.argmax(-1))


@pytest.mark.parametrize("device", ["auto", "emulator"])
def test_gradients_are_nested_like_their_arguments(data, device):
    x, w, b, dy = data.integers(5, 8), data.integers(3, 8), data.integers(3, dtype="fp32"), data.integers(5, 3)
    backward = gw.vjp(gw.fuse(affine, device=device), wrt=("layer", "x"))
    for function in (backward, backward, copy.deepcopy(backward), pickle.loads(pickle.dumps(backward))):
        layer, dx = function(x, {"w": w, "b": b, "unused": x, "name": None}, 2.0, grad=dy)
        assert (layer["w"].dtype, layer["b"].dtype, layer["name"]) == (np.float16, np.float32, None)
        assert_same(layer["w"], 2 * wide(dy).T @ wide(x))
        assert_same(layer["b"], 2 * wide(dy).sum(0))
        assert_same(layer["unused"], np.zeros(x.shape))
        assert_same(dx, 2 * wide(dy) @ wide(w))


@pytest.mark.parametrize("device", ["auto", "emulator"])
def test_a_later_call_may_broadcast_what_an_earlier_did_not(data, device):
    backward = gw.vjp(gw.fuse(lambda x, w, c: x @ w.T * c, device=device), ("c", "w"))
    w = data.integers(3, 8)
    for rows, own in [(5, 5), (6, 6), (6, 1), (1, 1), (0, 0)]:
        x, c, dy = data.integers(rows, 8), data.integers(own, 3), data.integers(rows, 3)
        dc, dw = backward(x, w, c, grad=dy)
        products = wide(dy) * (wide(x) @ wide(w).T)
        assert_same(dc, products if own == rows else products.sum(0, keepdims=True))
        assert_same(dw, (wide(dy) * c).T @ wide(x))


def test_one_of_the_largest_passes_its_gradient_to_its_own_column():
    x, dy = np.array([[1, 7, 5, 3]], np.float16), np.ones((1, 2), np.float16)
    (dx,) = gw.vjp(lambda x: gw.topk(x, 3).values[:, 1:], "x")(x, grad=dy)
    assert dx.tolist() == [[0, 0, 1, 1]]


def test_an_fp32_weight_gets_an_unrounded_gradient():
    x, dy = np.array([[2048], [1]], np.float16), np.ones((2, 1), np.float16)
    (dw,) = gw.vjp(lambda x, w: x @ w.to("fp16").T, "w")(x, np.ones((1, 1), np.float32), grad=dy)
    assert dw.tolist() == [[2049]]


def test_fp8_operands_pass_gradients_in_16_bits(bench, data):
    x, w, dy = (
        data.integers(40, 32, dtype="fp32"),
        data.integers(16, 32, dtype="e4m3"),
        data.integers(40, 16, dtype="bf16"),
    )
    backward = gw.vjp(lambda x, w: x.to("e4m3") @ w.T, "x")
    assert_same(bench.check(backward, x, w, keywords={"grad": dy * 17}), 17 * wide(dy) @ wide(w))


def test_an_encoding_keeps_nan_out_of_its_other_columns():
    backward = gw.vjp(lambda x, y, w: gw.concat([gw.sqrt(x), y]) @ w.T, ("x", "y"))
    x, y, w, dy = (np.array([each], np.float16) for each in ([4], [-1], [8, 3], [1]))
    assert [each.tolist() for each in backward(x, y, w, grad=dy)] == [[[2]], [[3]]]


X, W, DY = np.ones((5, 8), np.float16), np.ones((3, 8), np.float16), np.ones((5, 3), np.float16)
LAYER, MLP = {"w": W, "b": DY[0]}, layers_with(gw.relu)
IDS = np.zeros(5, np.int64)

REFUSALS = {
    "has no parameter 'layers'; did you mean 'layer'": lambda: gw.vjp(affine, "layers"),
    "wrt is 0; give the name": lambda: gw.vjp(affine, 0),
    "takes `grad` already; choose another name": lambda: gw.vjp(gw.vjp(affine, "x"), "x"),
    "grad_name is 'a b'": lambda: gw.vjp(affine, "x", grad_name="a b"),
    "`scale` holds no array": lambda: gw.vjp(affine, "scale")(X, LAYER, grad=DY),
    "missing a required .*argument: 'grad'": lambda: gw.vjp(affine, "x")(X, LAYER),
    "has shape \\(1, 3\\), and the result .* has \\(5, 3\\)": lambda: gw.vjp(affine, "x")(X, LAYER, grad=DY[:1]),
    "must be nested like the 2 results": lambda: gw.vjp(affine, "x")(X, LAYER, mask=DY, grad=DY),
    "argmax.* is int64, which has no gradient": lambda: gw.vjp(affine, "x")(X, LAYER, mask=DY, grad=(DY, IDS)),
    "`mask` is bool, which has no gradient": lambda: gw.vjp(affine, "mask")(X, LAYER, mask=DY > 0, grad=(DY, None)),
    "recompute is 'none'": lambda: gw.fuse(recompute="none"),
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_mistakes_are_named(cause):
    with pytest.raises(gw.Error, match=cause):
        REFUSALS[cause]()


@pytest.mark.sample(2)
@pytest.mark.usefixtures("plans_only")
@pytest.mark.parametrize(
    ("widths", "recompute", "saved"),
    [((32, 64, 16), "auto", 0), ((1024, 4096, 1024), "auto", 4096 * 2), ((1024, 4096, 1024), "all", 0)],
)
def test_a_step_saves_only_what_pays(widths, recompute, saved):
    weights = [gw.Spec(widths[1::-1], "bf16"), gw.Spec(widths[:0:-1], "bf16")]
    compiled = gw.fuse(MLP, recompute=recompute).compile(gw.Spec((1000, widths[0]), "bf16"), weights, None)
    assert f"it saves {1000 * saved} bytes" in compiled.explain(backward=True)
