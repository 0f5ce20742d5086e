"""Fused functions inside JAX's transforms."""

import jax
import numpy as np
import pytest
from jax import numpy as jnp
from jax.sharding import Mesh, PartitionSpec

import gemmweave as gw
from gemmweave.runtime.executable import Executable
from tests.support import scaling
from tests.support.harness import Data, wide

DX, DA, DB = [[3, 1], [3, 1]], [[8, 2], [4, 1]], [[4, 5]]


@pytest.fixture(params=["numpy", "emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def fuse(request):
    """Fuses for that place, to which new arrays go too."""
    if request.param == "gpu" and jax.default_backend() != "gpu":
        pytest.skip("this JAX has no CUDA")
    options = {"device": "emulator"} if request.param == "emulator" else {}
    with jax.default_device(jax.devices("gpu" if request.param == "gpu" else "cpu")[0]):
        yield lambda function, **more: gw.fuse(function, **options | more)


def two_layers(x, a, b):
    h = x @ a.T
    return (h * (h > 0)) @ b.T


def base():
    return [jnp.array(each, jnp.float16) for each in ([[1, 2], [3, -1]], [[1, 0], [1, 1]], [[2, 1]])]


def integers(*shapes):
    return [jnp.asarray(Data(seed).integers(*shape)) for seed, shape in enumerate(shapes)]


def lists(arrays):
    return jax.tree.map(lambda each: each.tolist(), arrays)


def test_jit_takes_nested_arguments_numbers_and_any_result(fuse):
    def function(x, layer, scale, shift):
        y = x @ layer["w"].T * scale + shift
        return {"y": y.T, "ids": y.argmax(-1), "total": y.sum()}

    (x, w), fused = integers((37, 24), (16, 24)), fuse(function)
    jitted = jax.jit(lambda x, scale: fused(x + 1, {"w": np.asarray(w)}, scale, 3))
    for scale in (2.0, -1.0):
        got = jitted(x, scale)
        assert lists(got) == lists(function(x.astype("float32") + 1, {"w": w}, scale, 3))
    assert (got["y"].dtype, got["ids"].dtype, got["total"].dtype) == ("float16", "int32", "float32")


def test_grad_gives_what_is_asked_for(fuse):
    fused = fuse(two_layers)
    gradients = jax.grad(lambda *arrays: fused(*arrays).sum(), (0, 1, 2))
    assert lists(gradients(*base())) == lists(jax.jit(gradients)(*base())) == (DX, DA, DB)
    x, a, b = base()
    assert jax.grad(jax.checkpoint(lambda b: fused(x, a, b).sum()))(b).tolist() == DB
    assert jax.grad(lambda a: fused(x, a, a).sum())(a).tolist() == [[12, 7], [8, 6]]


def test_a_gradient_has_a_gradient(fuse):
    fused, (x, a, b) = fuse(two_layers), base()

    def loss(a, b):
        return jnp.square(jax.grad(lambda x: fused(x, a, b).sum())(x)).sum()

    assert lists(jax.jit(jax.value_and_grad(loss, (0, 1)))(a, b)) == (20, ([[24, 8], [12, 4]], [[12, 16]]))


def test_a_loss_trains_with_its_labels(fuse):
    fused = fuse(lambda h, w, labels: (gw.cross_entropy(h @ w.T, labels), (h @ w.T).argmax(-1)))
    h, w, labels = jnp.array([[1], [2], [3]], "float16"), jnp.zeros((2, 1), "float16"), jnp.array([-100, 0, 1])
    dw, ids = jax.jit(jax.grad(lambda w: fused(h, w, labels), has_aux=True))(w)
    assert lists((dw, ids)) == ([[0.25], [-0.25]], [0, 0, 0])


@pytest.mark.sample(3)
@pytest.mark.parametrize(
    ("shapes", "axes"),
    [
        ([(5, 16), (8, 16), (3, 8)], (0, None, None)),  # a vector for each example
        ([(7, 5, 16), (8, 16), (3, 8)], (1, None, None)),
        ([(7, 16), (5, 8, 16), (5, 3, 8)], (None, 0, 0)),  # an ensemble
    ],
)
def test_vmap_makes_one_call_of_a_batch_and_one_of_its_gradient(fuse, shapes, axes):
    def step(function):
        mapped = jax.vmap(function, axes)
        return jax.value_and_grad(lambda *arrays: mapped(*arrays).astype("float32").sum(), (0, 1, 2))

    arrays, ours = [each.clip(-1, 1) for each in integers(*shapes)], step(fuse(two_layers))
    assert lists(jax.jit(ours)(*arrays)) == lists(step(two_layers)(*arrays))
    program = str(jax.make_jaxpr(ours)(*arrays))
    assert program.count("gemmweave[") == 2 and "scan[" not in program


def test_each_example_may_have_a_gradient_of_its_own(fuse):
    def each(function):
        return jax.vmap(jax.grad(lambda a, x: function(x, a, b).sum()), (None, 0))

    x, a, b = (each.clip(-1, 1) for each in integers((3, 4, 16), (8, 16), (3, 8)))
    assert lists(each(fuse(two_layers))(a, x)) == lists(each(two_layers)(a, x))


@pytest.mark.parametrize("tf32", [False, True], ids=["split", "tf32"])
def test_fp32_operands_keep_their_precision_in_jit_grad_and_vmap(fuse, tf32):
    fused, fine = fuse(lambda x, w: x @ w.T, tf32=tf32), 1 + 2**-12
    x, w, seen = jnp.full((2, 8), fine, "float32"), fine * jnp.eye(8, dtype="float32"), 1 if tf32 else fine
    y, pullback = jax.vjp(jax.jit(jax.vmap(fused, (0, None))), x, w)
    dx, dw = pullback(jnp.ones_like(y))
    np.testing.assert_allclose(y, seen**2, rtol=2**-22)
    assert (dx == seen).all() and (dw == 2 * seen).all()


def test_block_scales_in_jit_grad_and_vmap(fuse):
    data, fused = Data(dtype="bf16"), fuse(scaling.linear)
    x, (w, scales) = data.normal(2, 5, 144), scaling.uneven(data, 136, 144)
    direct = wide(fused(x, w, scales))
    mapped = jax.jit(jax.vmap(fused, (0, None, None)))
    np.testing.assert_allclose(wide(np.asarray(mapped(x, w, scales))), direct, rtol=2**-7, atol=2**-7)

    quantize = jax.jit(jax.vmap(fuse(lambda x: gw.quantize(x, "e4m3", scaling.ROWS))))
    for got, wanted in zip(quantize(x), scaling.quantized(x, scaling.ROWS), strict=True):
        np.testing.assert_array_equal(wide(np.asarray(got)), wide(wanted))

    # The gradient passes straight through the quantising of x, and so is a row of the weight.
    dx = jax.jit(jax.grad(lambda x: mapped(x, w, scales)[..., 130].astype("float32").sum()))(jnp.asarray(x))
    row = scaling.restored(w, scales, scaling.TILES)[130]
    np.testing.assert_allclose(wide(np.asarray(dx)), np.broadcast_to(row, x.shape), rtol=2**-8)


def test_no_rows_give_zeros(fuse):
    fused, (x, a, b) = fuse(two_layers), base()
    assert jax.jit(jax.grad(lambda a: fused(x[:0], a, b).sum()))(a).tolist() == [[0, 0], [0, 0]]


@pytest.mark.parametrize("device", ["auto", "emulator"])
def test_shards_add_their_gradients(device):
    fused, mesh = gw.fuse(two_layers, device=device), Mesh(jax.devices("cpu")[:2], ["rows"])
    rows, whole = PartitionSpec("rows"), PartitionSpec()
    sharded = jax.shard_map(fused, mesh=mesh, in_specs=(rows, whole, whole), out_specs=rows)
    with jax.default_device(jax.devices("cpu")[0]):
        assert lists(jax.jit(jax.grad(lambda *arrays: sharded(*arrays).sum(), (0, 1, 2)))(*base())) == (DX, DA, DB)


def test_a_launch_that_fails_says_why(monkeypatch):
    monkeypatch.setattr(Executable, "workspace_bytes", lambda self, geometry: 0)  # which loads no kernel
    fused = gw.fuse(lambda x, a, b: two_layers(x, a, b) + 7, device="emulator")
    monkeypatch.setattr("gemmweave.emulator.device.Emulator.describe_failure", lambda self, status: f"status {status}")
    with jax.default_device(jax.devices("cpu")[0]), pytest.raises(Exception, match="<lambda>: status -1"):
        jax.jit(fused)(*base()).block_until_ready()


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda f, x, a, b: jax.jvp(lambda x: f(x, a, b), [x], [x]), "no forward-mode derivative"),
        (lambda f, x, a, b: jax.jit(jax.jacfwd(f))(x, a, b), "no forward-mode derivative"),
        (lambda f, x, a, b: jax.jit(lambda x: f(x, a, b, out=x))(x), "out= cannot be written inside jit"),
        (lambda f, x, a, b: jax.jit(lambda x: f.compile(x, a, b))(x), "x is a JAX tracer"),
        (lambda f, x, a, b: jax.jit(f)(x, a, b.T), "the inner sizes 2 and 1 differ"),
        (lambda f, x, a, b: jax.jit(f)(x.astype("int8"), a, b), "x: the type 'int8' is not supported"),
    ],
)
def test_what_cannot_be_done_is_refused(call, cause):
    with pytest.raises(gw.Error, match=cause):
        call(gw.fuse(two_layers), *base())


def test_a_named_tuple_comes_back_under_a_transform():
    found = jax.eval_shape(gw.fuse(lambda x: gw.topk(x, 2)), jnp.ones((3, 4)))
    assert found.values.shape == found.indices.shape == (3, 2)


@pytest.mark.parametrize("name", ["at", "block_until_ready"])
def test_hasattr_does_not_deny_a_name_of_jaxs(name):
    with pytest.raises(gw.ProgramError, match=f"{name} is not supported"):
        gw.fuse(lambda x: x * hasattr(x, name))(np.ones((2, 2), np.float32))


@pytest.mark.parametrize("function", [jnp.tanh, jax.nn.gelu, jax.nn.relu, jax.lax.stop_gradient])
def test_a_function_of_jax_is_told_what_would_work(function):
    with pytest.raises(gw.ProgramError, match="JAX's functions cannot take a traced value; use gemmweave's"):
        gw.fuse(lambda x: function(x))(base()[0])


def test_an_int_that_jit_made_an_array_is_told_what_would_work():
    fused = gw.fuse(lambda x, k: gw.topk(x, k).values)
    with pytest.raises(gw.ProgramError, match="static_argnums"):
        jax.jit(fused)(base()[0], 1)
    assert jax.jit(fused, static_argnums=1)(base()[0], 1).tolist() == [[2], [3]]
