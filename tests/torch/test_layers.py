"""The layers of examples/layers.py, fused as they are: as near to float64 as eager is, and in few kernels."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

import gemmweave as gw
from examples import layers

BF16 = torch.bfloat16


def linear(k, n, gain=2.0):
    return (torch.randn(n, k) * (gain / k) ** 0.5).to(BF16), (torch.randn(n) / 10).to(BF16)


def mlp(*sizes, gain=2.0):
    return [linear(k, n, gain) for k, n in sizes]


def normal(*shape):
    return torch.randn(shape).to(BF16)


def nerf(m, width, depth):
    trunk = mlp(*((63 if at == 0 else width + 63 * (at == depth // 2 + 1), width) for at in range(depth)))
    sizes = {
        "density": (width, 1),
        "feature": (width, width),
        "view": (width + 27, width // 2),
        "colour": (width // 2, 3),
    }
    return torch.randn(m, 3), torch.randn(m, 3), trunk, {name: linear(*each) for name, each in sizes.items()}


def labels(*shape, classes):
    return torch.randint(classes, shape).masked_fill(torch.rand(shape) < 0.2, -100)


# Each layer's arguments for M rows, and the kernels that multiply when M is large.
LAYERS = {
    "nerf": (lambda m: nerf(m, 64, 4), 1),
    "siren": (lambda m: (normal(m, 2), mlp((2, 64), (64, 64), (64, 3), gain=0.01)), 1),
    "deep_sdf": (lambda m: (normal(m, 32), normal(m, 3), mlp((35, 128), (128, 93), (128, 128), (128, 1))), 1),
    # The modulation has a row for each image and not for each token, so it is a phase of its own.
    "dit_mlp": (lambda m: (normal(2, m // 2, 64), normal(2, 64), *mlp((64, 192), (64, 256), (256, 64))), 2),
    "glu": (lambda m: (normal(m, 64), linear(64, 512)[0], linear(256, 64)[0]), 1),
    "router": (lambda m: (normal(m, 128), linear(128, 8)[0]), 1),
    "language_model_loss": (
        lambda m: (normal(2, m // 2, 64), linear(64, 1000, 50)[0], labels(2, m // 2, classes=1000)),
        1,
    ),
}


def first(results):
    return results[0] if isinstance(results, tuple) else results


def floats_as(dtype, arguments):
    return tree_map_only(torch.Tensor, lambda each: each.to(dtype) if each.is_floating_point() else each, arguments)


def assert_as_near_as_eager(got, eager, exact):
    errors = [(first(each).double().cpu() - first(exact)).norm() for each in (got, eager)]
    assert errors[0] <= 1.1 * errors[1]


@pytest.mark.sample(3)
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_is_no_farther_from_float64_than_eager(place, name):
    (device, options), function, arguments = place, getattr(layers, name), LAYERS[name][0](150)
    placed = tree_map_only(torch.Tensor, lambda each: each.to(device), arguments)
    got, eager = gw.fuse(function, **options)(*placed), function(*placed)
    assert (first(got).shape, first(got).dtype) == (first(eager).shape, first(eager).dtype)
    assert_as_near_as_eager(got, eager, function(*floats_as(torch.float64, arguments)))


@pytest.mark.parametrize("arch", ["sm_90", "sm_80"])
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_is_one_kernel_where_its_widths_allow(plans_only, name, arch):
    arguments, count = LAYERS[name]
    plan = gw.fuse(getattr(layers, name), arch=arch).compile(*arguments(1 << 16)).plan
    assert sum(bool(each.problem.graph.matmuls) for each in plan.main_kernels) == count
    assert len(plan.main_kernels) == count or name in ("dit_mlp", "language_model_loss")


def test_the_papers_nerf_is_one_kernel(plans_only):
    assert len(gw.fuse(layers.nerf).compile(*nerf(1 << 18, 256, 8)).plan.main_kernels) == 1


def test_a_vocabularys_logits_never_reach_memory(plans_only):
    specs = gw.Spec((8192, 2048), "bf16"), gw.Spec((128256, 2048), "bf16"), gw.Spec((8192,), "int64")
    first_phase, *others = gw.fuse(lambda h, w, y: gw.cross_entropy(h @ w.T, y)).compile(*specs).plan.phases
    assert first_phase.workspace_bytes(8192, 1) < 128e6
    assert {output.cols for phase in (first_phase, *others) for output in phase.problem.graph.outputs} == {1}


def test_autocast_rounds_fp32_weights_and_inputs(place):
    (device, options), (x, gate_up, down) = place, floats_as(torch.float32, LAYERS["glu"][0](40))
    arguments = [(each + torch.randn_like(each) / 1000).to(device) for each in (x, gate_up, down)]
    fused, exact = gw.fuse(layers.glu, **options), layers.glu(*(each.double().cpu() for each in arguments))
    for dtype in (BF16, torch.float16, BF16):
        with torch.autocast(device, dtype):
            for _ in range(2):  # the second call takes a route
                got = fused(*arguments)
                assert got.dtype is dtype
                assert_as_near_as_eager(got, layers.glu(*arguments), exact)
    got = fused(*arguments)  # and without autocast nothing is rounded
    assert got.dtype is torch.float32
    torch.testing.assert_close(got.double().cpu(), exact, rtol=0, atol=2**-19 * float(exact.abs().max()))


@pytest.mark.parametrize("name", ["siren", "language_model_loss"])
def test_nested_arguments_and_phases_work_in_compiled_code(place, name):
    (device, options), arguments = place, LAYERS[name][0](150)
    fused, placed = (
        gw.fuse(getattr(layers, name), **options),
        tree_map_only(torch.Tensor, lambda t: t.to(device), arguments),
    )
    compiled = torch.compile(lambda *given: fused(*given) * 2, backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(*placed), fused(*placed) * 2)
