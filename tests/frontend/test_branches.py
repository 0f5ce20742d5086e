"""Lists, tuples and dicts of arrays as arguments."""

import sys
from collections import OrderedDict, namedtuple

import numpy as np
import pytest

import gemmweave as gw
from gemmweave.frontend.signature import leaves
from tests.support.harness import assert_same, graph_of, wide

Layer = namedtuple("Layer", "weight bias")


def mlp(x, layers, *, extras={"scale": 1.0}):  # noqa: B006
    for weight, bias in layers.values() if isinstance(layers, dict) else layers:
        x = x @ weight.T if bias is None else x @ weight.T + bias
    return x * extras["scale"]


def widened(layers):
    pairs = layers.values() if isinstance(layers, dict) else layers
    return [(wide(weight), None if bias is None else wide(bias)) for weight, bias in pairs]


def test_each_structure_gets_its_own_trace_and_route(data, monkeypatch):
    fused, x = gw.fuse(mlp, device="emulator"), data.integers(9, 16)
    a, b = (Layer(data.integers(16, 16, density=0.3), data.integers(16)) for _ in range(2))
    moved = OrderedDict(a=a, b=b)
    moved.move_to_end("a")
    structures = [
        [a, b],
        [b, a],
        [a],
        (list(a), tuple(b)),
        {"a": a, "b": b},
        {"b": b, "a": a},
        moved,
        [(a.weight, None)],
    ]
    for _ in range(2):
        for layers in structures:
            assert_same(fused(x, layers), mlp(wide(x), widened(layers)))
        assert_same(fused(layers=[a], x=x, extras={"scale": 3.0}), 3 * mlp(wide(x), widened([a])))
        monkeypatch.setattr(fused, "_call_slowly", None)


def test_a_route_sees_a_list_change_and_keeps_none_of_it(data):
    fused, x = gw.fuse(lambda layers, x: mlp(x, layers), device="emulator"), data.integers(9, 16)
    layers = [[data.integers(16, 16), None]]
    weight = layers[0][0]
    count = sys.getrefcount(weight)
    for _ in range(3):
        fused(layers, x)
    assert sys.getrefcount(weight) == count
    layers[0][0] = data.integers(16, 16)
    assert_same(fused(layers, x), mlp(wide(x), widened(layers)))


def test_errors_and_explain_name_the_member(data, plans_only):
    x, fused = data.integers(9, 16), gw.fuse(mlp)
    with pytest.raises(gw.ArgumentError, match=r"layers\['up'\]\[1\]: the type 'float64'"):
        fused(x, {"up": (x, np.ones(9))})
    compiled = fused.compile(x, {"*/\n#error": (x, None)})
    assert r"layers['*/\n#error'][0].T" in compiled.explain() and "\n#error" not in compiled.source


def test_what_cannot_be_followed_is_refused(data):
    x, endless = data.integers(9, 16), []
    endless.append(endless)
    with pytest.raises(gw.ProgramError, match="changes `weights`, which is its caller's"):
        gw.fuse(lambda x, weights: x @ weights.pop().T)(x, [x, x])
    with pytest.raises(gw.ArgumentError, match="a list that holds itself"):
        gw.fuse(mlp)(x, endless)
    with pytest.raises(gw.ArgumentError, match="layers is a dict; .* strings or ints for keys"):
        gw.fuse(mlp)(x, {(1, 2): x})


def wrapped(value, levels):
    for _ in range(levels):
        value = [value]
    return value


def holding_itself(x):
    results = [x * 2]
    results.append(results)
    return results


def test_nesting_may_have_64_levels(data):
    x, first = data.integers(2, 4), gw.fuse(lambda deep: leaves(deep)[0] * 2)
    assert_same(first(wrapped(x, 64)), 2 * x)
    assert_same(leaves(gw.fuse(lambda x: wrapped(x * 2, 64))(x))[0], 2 * x)
    for levels in (65, 1000):
        with pytest.raises(gw.ArgumentError, match="more than 64 levels"):
            first(wrapped(x, levels))


@pytest.mark.parametrize("function", [lambda x: wrapped(x * 2, 65), lambda x: wrapped(x * 2, 1000), holding_itself])
def test_a_result_that_is_nested_too_deeply_is_refused(data, function):
    x = data.integers(2, 4)
    with pytest.raises(gw.ProgramError, match="returned more than 64 levels"):
        gw.fuse(function)(x)
    with pytest.raises(gw.ProgramError, match="returned more than 64 levels"):
        gw.vjp(function, "x")(x, grad=[x, None])


RESULTS = [
    lambda x: Layer(x * 2, x * 3),
    lambda x: Layer(x * 2, None),
    lambda x: [x * 2, x * 3],
    lambda x: [x * 2],
    lambda x: (x * 2, x * 3),
    lambda x: OrderedDict(b=x * 2, a=x * 3),
]


@pytest.mark.parametrize("function", RESULTS)
def test_results_come_back_in_the_functions_own_containers(data, function):
    x = data.integers(2, 4)
    assert repr(gw.fuse(function)(x)) == repr(function(x))


def test_a_named_tuple_names_the_outputs_and_comes_back_from_out_and_from_vjp(data):
    x, fused = data.integers(2, 4), gw.fuse(lambda x: gw.topk(x, 2))
    assert [each.name for each in graph_of(fused, x).outputs] == ["values", "indices"]
    first = fused(x)
    assert fused(x, out=first).indices is first.indices
    backward = gw.vjp(lambda layer: Layer(layer.weight * 2, layer.bias * 3), "layer")
    assert_same(backward(Layer(x, x), grad=Layer(x, x))[0].bias, 3 * x)
