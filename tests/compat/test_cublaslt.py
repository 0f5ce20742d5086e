"""The 16 epilogues against what cuBLASLt 13.1 gave, and the rest of nvmath-python's contract."""

import dataclasses

import numpy as np
import pytest

import gemmweave as gw
from gemmweave.compat import cublaslt
from gemmweave.compat.cublaslt import Epilog, MatmulComputeType, matmul
from tests.support.epilogues import ARRAYS, REAL, SCALARS, assert_real, inputs_of, real_results, run_program
from tests.support.harness import Data, as_tuple, poisoned, wide


def test_the_enum_is_cublaslts():
    assert cublaslt.MatmulEpilog is Epilog and len(Epilog) == 16
    assert [Epilog[name] for name in ("RELU_AUX_BIAS", "DRELU_BGRAD", "GELU_AUX", "BGRADB")] == [134, 152, 160, 512]


@pytest.mark.parametrize("device", ["auto", "emulator"])
@pytest.mark.parametrize("epilog", Epilog, ids=lambda each: each.name)
def test_matmul_gives_the_real_results(epilog, device):
    results = matmul(*ARRAYS, **SCALARS, epilog=epilog, epilog_inputs=inputs_of(epilog), options={"device": device})
    d, extras = results if isinstance(results, tuple) else (results, {})
    assert_real(epilog, {"d": d, **extras})
    for key, each in {"d": d, **extras}.items():
        real = real_results(epilog)[key]
        assert (each.shape, each.strides) == (real.shape, real.strides)


@pytest.mark.parametrize("epilog", Epilog, ids=lambda each: each.name)
def test_each_program_is_one_gemm_with_the_real_results(bench, epilog):
    assert_real(epilog, run_program(bench, epilog, lambda function, *_: function))
    kernels = cublaslt.program(epilog).compile(*ARRAYS, **SCALARS, **inputs_of(epilog)).plan.kernels
    assert [type(each).__name__ for each in kernels] == ["GemmPlan", *["FinishPlan"] * epilog.name.endswith("_BGRAD")]


# These have every operation that the others are made of.
QUICK_EPILOGS = {"RELU_AUX_BIAS", "DGELU_BGRAD", "BGRADA", "BGRADB"}


@pytest.mark.parametrize("tf32", [False, True], ids=["split", "tf32"])
@pytest.mark.parametrize(
    "epilog",
    [each if each.name in QUICK_EPILOGS else pytest.param(each, marks=pytest.mark.sweep) for each in Epilog],
    ids=lambda each: each.name,
)
def test_each_program_takes_fp32(bench, epilog, tf32):
    data = Data(dtype="fp32")
    inputs = {
        name: data.normal(*each.shape) if each.dtype != np.uint8 else each for name, each in inputs_of(epilog).items()
    }
    arrays = (data.normal(*each.shape) for each in ARRAYS)
    results = as_tuple(bench.check(cublaslt.program(epilog), *arrays, keywords=SCALARS | inputs, tf32=tf32))
    assert {each.dtype.name for each in results} <= {"float32", "uint8"}


@pytest.mark.parametrize("epilog", Epilog, ids=lambda each: each.name)
def test_fp32_operands_give_the_real_results_before_their_rounding(epilog):
    def converted(array, old, new):
        return array.astype(new) if array.dtype == old else array

    inputs = {name: converted(each, np.float16, np.float32) for name, each in inputs_of(epilog).items()}
    results = matmul(*(each.astype(np.float32) for each in ARRAYS), **SCALARS, epilog=epilog, epilog_inputs=inputs)
    d, extras = results if isinstance(results, tuple) else (results, {})
    assert d.dtype == np.float32
    assert_real(epilog, {key: converted(each, np.float32, np.float16) for key, each in {"d": d, **extras}.items()})


@pytest.mark.parametrize("device", ["auto", "emulator"])
def test_the_compute_type_asks_for_tf32(device):
    a, b = np.full((16, 8), 1 + 2**-12, np.float32), np.eye(8, dtype=np.float32)
    for compute_type, wanted in ((None, a), (68, a), (77, 1), (MatmulComputeType.COMPUTE_32F_FAST_TF32, 1)):
        assert (matmul(a, b, options={"compute_type": compute_type, "device": device}) == wanted).all()


@pytest.mark.gpu
@pytest.mark.parametrize("epilog", Epilog, ids=lambda each: each.name)
def test_matmul_on_gpu_tensors(torch, epilog):
    inputs = {name: torch.tensor(each, device="cuda") for name, each in inputs_of(epilog).items()}
    arrays = (torch.tensor(each, device="cuda") for each in ARRAYS)
    results = matmul(*arrays, **SCALARS, epilog=epilog, epilog_inputs=inputs)
    d, extras = results if isinstance(results, tuple) else (results, {})
    assert_real(epilog, {key: each.cpu().numpy() for key, each in {"d": d, **extras}.items()})


@pytest.mark.parametrize("device", ["auto", "emulator"])
def test_fp8_scales_and_amax_also_where_cublaslt_refuses_them(device):
    data = Data(dtype="e4m3")
    a, b, c = data.integers(44, 64), data.integers(24, 64).T, data.integers(44, 24, dtype="bf16")
    scales = {
        "a": np.linspace(0.5, 2, 44, dtype=np.float32).round(),
        "b": np.full(24, 0.25, np.float32),
        "c": 2,
        "d": 64,
    }
    d, extras = matmul(
        a,
        b,
        c,
        alpha=0.5,
        beta=-1,
        epilog=Epilog.GELU_AUX,
        epilog_inputs={"aux_quantization_scale": np.float32(4)},
        quantization_scales=scales,
        options={"result_type": 28, "result_amax": True, "device": device},
        preferences={"epilog": {"aux_type": "e5m2", "aux_amax": True}},
    )
    z = 0.125 * scales["a"][:, None] * (wide(a) @ wide(b)) - 2 * wide(c)
    t = z / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (z + 0.044715 * z**3)))
    assert list(extras) == ["gelu_aux", "gelu_aux_amax", "result_amax"] and extras["gelu_aux"].shape == (48, 24)
    np.testing.assert_allclose(wide(d), np.clip(64 * t, -448, 448), rtol=2**-4, atol=2**-10)
    np.testing.assert_allclose(wide(extras["gelu_aux"][:44]), 4 * z, rtol=2**-3)
    np.testing.assert_allclose([extras["gelu_aux_amax"], extras["result_amax"]], [[abs(z).max()], [t.max()]], rtol=1e-5)
    assert wide(d).max() == 448


@pytest.mark.parametrize("device", ["auto", "emulator"])
def test_batches_vectors_in_place_and_a_beta_of_0(data, device):
    a, b, options = data.integers(3, 20, 16), data.integers(16, 9), {"device": device}
    product = wide(a) @ wide(b)
    d, extras = matmul(a, b, epilog="bgrada", options=options)
    assert np.array_equal(d, product) and np.array_equal(extras["bgrada"], wide(a).sum(-1, keepdims=True))
    d, extras = matmul(a, b, epilog="bgradb", options=options)
    assert np.array_equal(extras["bgradb"], np.broadcast_to(wide(b).sum(0)[:, None], (3, 9, 1)))
    assert np.array_equal(matmul(a[0, 0], b, options=options), product[0, 0])
    assert np.array_equal(matmul(a, b[:, 2], options=options), product[..., 2])
    c = np.full(product.shape, np.nan, np.float16)
    assert matmul(a, b, c, beta=0, options=options | {"inplace": True}) is c and np.array_equal(c, product)
    assert np.array_equal(matmul(a, b, c, beta=1, options=options | {"inplace": True}), 2 * product)


@pytest.mark.parametrize(("rows", "columns"), [((16,), (16,)), ((16, 1), (1, 16))])
def test_scales_for_each_row_and_column_of_a_square(data, rows, columns):
    a, b, of_a, of_b = data.integers(16, 8), data.integers(8, 16), data.integers(*rows), Data(1).integers(*columns)
    d = matmul(a, b, quantization_scales={"a": of_a, "b": of_b})
    assert np.array_equal(d, of_a.reshape(16, 1) * (a @ b) * of_b.reshape(1, 16))


def in_order(array, order):
    return array.mT.copy().mT if order == "col" else array.copy()


@pytest.mark.parametrize("device", ["auto", "emulator"])
@pytest.mark.parametrize(
    ("epilog", "of_a", "of_c", "of_d"),
    [
        *((epilog, "row", None, "row") for epilog in ("default", "relu", "gelu", "bgrada")),
        *((epilog, "row", None, "col") for epilog in ("bias", "relu_aux", "gelu_aux", "bgradb")),
        ("default", "col", None, "col"),
        ("default", "row", "col", "col"),
        ("default", "col", "row", "row"),
        ("gelu_aux", "col", "row", "row"),
    ],
)
def test_d_has_the_order_of_c_or_else_of_the_epilog_or_else_of_a(data, device, epilog, of_a, of_c, of_d):
    a, b, c = data.integers(2, 20, 16), data.integers(16, 24), data.integers(2, 20, 24)
    inputs = {"bias": data.integers(20, 1)} if epilog == "bias" else None

    def d(of_a, of_c, device):
        arrays = in_order(a, of_a), b, of_c and in_order(c, of_c)
        return as_tuple(matmul(*arrays, beta=1, epilog=epilog, epilog_inputs=inputs, options={"device": device}))[0]

    got = d(of_a, of_c, device)
    assert got.strides == in_order(c, of_d).strides
    np.testing.assert_allclose(wide(got), wide(d("col", of_c and "col", "auto")), rtol=2**-10, atol=2**-20)


@pytest.mark.parametrize("shape", [(128, 256), (44, 50)], ids=str)
def test_the_kernel_stores_a_row_major_d(bench, data, shape):
    fused = cublaslt.program("relu", order="row")
    a, b = data.integers(shape[0], 64), data.integers(shape[1], 64).T
    d = bench.check(lambda a, b: fused.__wrapped__(a, b), a, b, out=poisoned(shape, np.float16))
    assert np.array_equal(d, np.maximum(wide(a) @ wide(b), 0)) and fused.outputs(a, b)[0].order == "row"


def test_a_batched_bias_gradient_is_a_column_also_where_d_is_a_vector(data):
    matrices, vector = data.integers(3, 16, 16), data.integers(16)
    assert np.array_equal(matmul(matrices, vector, epilog="bgrada")[1]["bgrada"], matrices.sum(-1)[..., None])
    assert np.array_equal(matmul(vector, matrices, epilog="bgradb")[1]["bgradb"], matrices.sum(-2)[..., None])
    assert np.array_equal(matmul(matrices, vector, epilog="bgradb")[1]["bgradb"], np.full((3, 1, 1), vector.sum()))


def test_in_place_the_result_type_is_cs(data):
    a, c = data.integers(8, 8), np.zeros((8, 8), np.float32)
    assert np.array_equal(matmul(a, a, c, beta=0, options={"inplace": True, "result_type": "fp16"}), a @ a)


def test_dicts_of_nvmaths_own_defaults_are_accepted():
    """They are `dataclasses.asdict` of its MatmulOptions() and MatmulPlanPreferences(), in version 1.1."""
    options = dict.fromkeys(("compute_type", "scale_type", "result_type", "handle", "logger", "allocator"))
    options |= dict.fromkeys(("inplace", "result_amax", "block_scaling", "fast_accumulation"), False)
    options |= {"sm_count_target": 0, "device_id": 0, "memory_limit": "80%", "blocking": "auto"}
    preferences = {"reduction_scheme_mask": 7, "max_waves_count": 0.0, "numerical_impl_mask": 2**64 - 1, "limit": 8}
    preferences["epilog"] = {"aux_type": None, "aux_amax": False}
    got = matmul(*ARRAYS[:2], options=options, preferences=preferences, qualifiers=None, algorithm=None)
    assert np.array_equal(got, matmul(*ARRAYS[:2]))


def test_a_stream_means_nothing_to_host_arrays():
    assert np.array_equal(matmul(*ARRAYS[:2], stream=0), matmul(*ARRAYS[:2]))


@pytest.mark.gpu
@pytest.mark.parametrize("as_handle", [False, True])
def test_the_work_goes_to_the_stream_that_is_given(torch, as_handle):
    a, side = torch.ones(64, 64, dtype=torch.half, device="cuda"), torch.cuda.Stream()
    matmul(a, a)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(1 << 29)
        a.fill_(2)
    d = matmul(a, a, stream=side.cuda_stream if as_handle else side)
    torch.cuda.synchronize()
    assert (d == 256).all() and torch.cuda.current_stream() != side
    with pytest.raises(gw.ArgumentError, match="give a torch.cuda.Stream"):
        matmul(a, a, stream="side")


@pytest.mark.gpu
@pytest.mark.parametrize("as_handle", [False, True])
def test_the_work_goes_to_cupys_stream(as_handle):
    cupy = pytest.importorskip("cupy")
    a, side = cupy.ones((64, 64), cupy.float16), cupy.cuda.Stream(non_blocking=True)
    c = cupy.zeros_like(a)
    matmul(a, a, c, beta=0, options={"inplace": True})
    cupy.cuda.Device().synchronize()
    side.begin_capture(cupy.cuda.runtime.streamCaptureModeThreadLocal)  # of what goes to this stream
    matmul(a, a, c, beta=0, options={"inplace": True}, stream=side.ptr if as_handle else side)
    graph = side.end_capture()
    a.fill(2)
    cupy.cuda.Device().synchronize()
    graph.launch(side)
    side.synchronize()
    assert (c == 256).all()


@dataclasses.dataclass
class Options:
    result_amax: bool = False
    sm_count_target: int = 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"options": {"block_scaling": True}}, "option 'block_scaling' has no meaning"),
        ({"options": {"compute_type": 75}}, "option 'compute_type' is 75; use .*COMPUTE_32F_FAST_TF32"),
        ({"options": Options(sm_count_target=4)}, "'sm_count_target'"),
        ({"algorithm": object()}, "argument 'algorithm'"),
        ({"preferences": {"limit": 4}}, "preference 'limit'"),
        ({"epilog": 3}, "epilog is 3"),
        ({"epilog": Epilog.BIAS}, "BIAS needs 'bias'"),
        ({"epilog_inputs": {"bias": REAL["bias"]}}, "DEFAULT takes no 'bias'"),
        ({"epilog_inputs": {"bais": 1}}, "did you mean 'bias'"),
        ({"c": REAL["c"]}, "without beta"),
        ({"options": {"result_type": 3}}, "result_type"),
        ({"options": {"inplace": True}}, "c, which is not given"),
    ],
)
def test_what_has_no_meaning_is_refused_by_name(arguments, message):
    with pytest.raises(gw.ArgumentError, match=message):
        matmul(*ARRAYS[:2], **arguments)
    assert "result_amax" in matmul(*ARRAYS[:2], options=Options(result_amax=True))[1]
