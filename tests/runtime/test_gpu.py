"""Real libraries' arrays, streams, graphs and threads."""

import resource
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import gemmweave as gw
from gemmweave.runtime import cuda
from tests.support.harness import Data, capturing
from tests.support.programs import biased_chain, biased_integers, convnext_block, forms, relu_chain

pytestmark = pytest.mark.gpu
WIDTHS = [32, 64, 16]


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    return torch


def case(m=500, seed=0, dtype="fp16"):
    arrays = biased_integers(Data(seed, dtype), m, WIDTHS)
    return arrays, gw.fuse(biased_chain)(*arrays)


def to_gpu(torch, arrays):
    return [torch.from_numpy(each).cuda() for each in arrays]


def test_pytorch_allocates_nothing_but_the_output(torch):
    arrays, expected = case(4096)
    fused, tensors = gw.fuse(biased_chain), to_gpu(torch, arrays)
    fused(*tensors)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    y = fused(*tensors)
    assert torch.cuda.max_memory_allocated() - before == y.nbytes
    assert np.array_equal(y.cpu().numpy(), expected)


def test_a_call_is_one_kernel(torch):
    fused, tensors = gw.fuse(biased_chain), to_gpu(torch, case()[0])
    fused(*tensors)
    graph = torch.cuda.CUDAGraph(keep_graph=True)
    with capturing(torch, graph):
        fused(*tensors)
    from cuda.bindings import driver

    assert driver.cuGraphGetNodes(graph.raw_cuda_graph())[2] == 1


def test_cupy_on_its_current_stream():
    cupy = pytest.importorskip("cupy")
    arrays, expected = case()
    with cupy.cuda.Stream(non_blocking=True):
        y = gw.fuse(biased_chain)(*map(cupy.asarray, arrays))
        assert isinstance(y, cupy.ndarray)
        assert np.array_equal(y.get(), expected)


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_jax(dtype):
    jax = pytest.importorskip("jax")
    arrays, expected = case(dtype=dtype)
    fused, (x, *parameters) = gw.fuse(biased_chain), map(jax.numpy.asarray, arrays)
    y = fused(x + 1 - 1, *parameters)
    assert isinstance(y, jax.Array)
    assert np.array_equal(np.asarray(y * 1), expected)
    with pytest.raises(gw.ArgumentError, match="cannot change"):
        fused(x, *parameters, out=y)


def test_mixed_devices_are_refused(torch):
    x, *parameters = case()[0]
    with pytest.raises(gw.ArgumentError, match="is on cuda:0 and x on the host"):
        gw.fuse(biased_chain)(x, *to_gpu(torch, parameters))


def test_the_first_call_may_be_captured_and_a_replay_sees_new_values(torch):
    def unseen(x, *parameters):
        return biased_chain(x, *parameters)

    fused, tensors = gw.fuse(unseen), to_gpu(torch, case()[0])
    graph = torch.cuda.CUDAGraph()
    with capturing(torch, graph):
        y = fused(*tensors)
    arrays, expected = case(seed=1)
    for tensor, array in zip(tensors, arrays, strict=True):
        tensor.copy_(torch.from_numpy(array))
    graph.replay()
    assert np.array_equal(y.cpu().numpy(), expected)


def test_new_threads_with_streams_of_their_own(torch):
    fused, cases = gw.fuse(biased_chain), [case(m, seed=m) for m in (30, 300, 3000, 3001)]
    tensors = [to_gpu(torch, arrays) for arrays, _ in cases]
    torch.cuda.synchronize()

    def work(arguments):
        with torch.cuda.stream(torch.cuda.Stream()):
            return [fused(*arguments) for _ in range(50)][-1].cpu().numpy()

    with ThreadPoolExecutor(4) as pool:
        assert all(np.array_equal(y, expected) for y, (_, expected) in zip(pool.map(work, tensors), cases, strict=True))


def test_operands_written_by_the_kernel_just_before(torch):
    """A dependent launch starts early, so it must wait before it reads anything."""
    fused, identity = gw.fuse(biased_chain), torch.eye(16, device="cuda", dtype=torch.half)
    zero, one = identity.new_zeros(16), identity.new_ones(16)
    x, bias = identity.new_zeros(2000, 16), identity.new_zeros(1, 16)
    graph, y = torch.cuda.CUDAGraph(), torch.empty_like(x)
    fused(x, identity, bias[0], identity, zero), fused(bias, identity, zero, identity, one)
    with capturing(torch, graph):
        for _ in range(20):
            fused(bias, identity, zero, identity, one, out=bias)
            fused(x, identity, bias[0], identity, zero, out=y)
            fused(y, identity, zero, identity, zero, out=x)
    for _ in range(100):
        x.zero_(), bias.zero_()
        graph.replay()
        assert bool((x == sum(range(21))).all())


@pytest.mark.parametrize(("batch", "m"), [(1, 12_582_912), (70_000, 3)])
def test_sizes_beyond_a_grids_limits(torch, batch, m):
    def integers(*shape):
        return torch.randint(-2, 3, shape, device="cuda").half()

    x, w1, w2 = integers(batch, m, 16), integers(batch, 16, 16), integers(batch, 8, 16)
    y = gw.fuse(lambda x, w1, w2: gw.relu(x @ w1.mT) @ w2.mT)(x, w1, w2)
    assert torch.equal(y, (torch.relu(x.float() @ w1.float().mT) @ w2.float().mT).half())


def test_more_than_two_to_the_31_elements(torch):
    x, w = (torch.randint(-2, 3, (rows, 64), device="cuda").bfloat16() for rows in (76_000, 28_672))
    y = gw.fuse(lambda x, w: x @ w.T)(x, w)
    for rows in (slice(200), slice(-1200, None)):
        assert torch.equal(y[rows], (x[rows].float() @ w.float().T).bfloat16())


@pytest.mark.parametrize("arch", [None, "sm_80"])
def test_split_k_replayed_on_two_streams_at_once(torch, arch):
    fused = gw.fuse(lambda x, w: (x @ w.T).to("fp32"), arch=arch)
    x, w = torch.randn(1, 7168, device="cuda").half(), torch.randn(384, 7168, device="cuda").half()
    assert fused.compile(x, w).plan.kernels[0].split_k > 1
    first = fused(x, w)
    torch.testing.assert_close(first, (x.double() @ w.double().T).float(), atol=2e-3, rtol=0)
    graphs, changed = [torch.cuda.CUDAGraph() for _ in range(2)], torch.zeros(2, device="cuda")
    for index, graph in enumerate(graphs):
        with capturing(torch, graph):
            changed[index] += (fused(x, w) != first).sum()
    streams = [torch.cuda.Stream() for _ in graphs]
    for _ in range(1000):
        for graph, stream in zip(graphs, streams, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
    torch.cuda.synchronize()
    assert changed.tolist() == [0, 0]


def test_a_gemm_sees_x_bias_and_scale_rewritten_just_before(torch):
    fused = gw.fuse(lambda x, w, b, scale: x @ w.T * scale + b)
    identity = torch.eye(64, device="cuda", dtype=torch.half)
    zero, one = identity.new_zeros(64), identity.new_ones(64)
    states = [identity.new_zeros(8, 64) for _ in range(2)]
    results = identity.new_zeros(40, 8, 64)

    def steps():
        for step, result in enumerate(results):
            state = fused(states[step % 2], identity, one, one[0], out=states[1 - step % 2])
            fused(state, identity, state[1], state[2, 0], out=result)

    steps(), fused(states[0], identity, zero, one[0])
    graph = torch.cuda.CUDAGraph()
    with capturing(torch, graph):
        steps()
    count = torch.arange(1, 41, device="cuda").half()[:, None, None]
    for _ in range(250):
        states[0].zero_()
        graph.replay()
        assert bool((results == count * count + count).all())


def test_rows_are_not_overwritten_before_a_norm_has_read_them(torch):
    """With one tile in flight and busy schedulers, the next tile's TMA can overtake the loads of this one."""
    plan = {"warpgroups": 4, "slice": 32, "paired": [2], "parked": False, "overlap": False, "stages": 1}
    fused = gw.fuse(convnext_block, plan=plan)
    tensors = [torch.randn(shape, device="cuda").bfloat16() for shape in forms(400_000)["convnext 96"][1]]
    first = fused(*tensors)
    assert all(torch.equal(fused(*tensors), first) for _ in range(200))


def test_several_kernels_replayed_with_their_workspace(torch):
    fused = gw.fuse(relu_chain, plan={"cuts": [1, 2]})
    x = torch.zeros(3000, 512, device="cuda", dtype=torch.half)
    weights = [torch.eye(512, device="cuda").half().roll(1, 0)] * 3
    graph = torch.cuda.CUDAGraph()
    with capturing(torch, graph):
        y = fused(fused(x, *weights), *weights)
    for _ in range(100):
        x.uniform_()
        graph.replay()
        assert torch.equal(y, x.roll(6, 1))


@pytest.mark.parametrize("library", ["cupy", "jax.numpy"])
def test_a_workspace_from_other_libraries(library):
    module = pytest.importorskip(library)
    x, w = Data().integers(3, 2048), Data(1).integers(64, 2048)
    y, largest = gw.fuse(lambda x, w: (x @ w.T, gw.absmax(x @ w.T)), plan={"split_k": 4})(*map(module.asarray, (x, w)))
    expected = x.astype(np.float32) @ w.astype(np.float32).T
    assert y.tolist() == expected.tolist()
    assert float(largest) == np.abs(expected).max()


@pytest.mark.parametrize("warm", [False, True])
def test_a_graph_that_cupy_captured_keeps_its_workspace(warm):
    cupy = pytest.importorskip("cupy")
    fused, stream = gw.fuse(relu_chain, plan={"cuts": [1]}), cupy.cuda.Stream(non_blocking=True)
    with stream:
        x, w = cupy.ones((1024, 128), cupy.float16), cupy.eye(128, dtype=cupy.float16)
        y = fused(x, w, w) * 0 if warm else cupy.zeros_like(x)
        stream.begin_capture(cupy.cuda.runtime.streamCaptureModeThreadLocal)
        fused(x, w, w, out=y)
        graph = stream.end_capture()
        later = [cupy.full(size, 7, cupy.uint8) for size in (1 << 18, 1 << 18, 1 << 19, 1 << 20)]
        for value in (2, 3):
            x.fill(value)
            graph.launch(stream)
            assert bool((y == value).all()) and all(bool((each == 7).all()) for each in later)


CAPTURED_THROUGH_DLPACK = """
import cupy, gemmweave as gw

class Foreign:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__
    __dlpack__ = None

fused, stream = gw.fuse(lambda x, w: x @ w.T), cupy.cuda.Stream(non_blocking=True)
with stream:
    x, w, y = (Foreign(cupy.ones((64, 64), cupy.float16)) for _ in range(3))
    fused(x, w, out=y)
    stream.begin_capture()
    fused(x, w, out=y)
"""


def test_arrays_whose_calls_wait_cannot_be_captured():
    pytest.importorskip("cupy")
    done = subprocess.run([sys.executable, "-c", CAPTURED_THROUGH_DLPACK], capture_output=True, text=True)
    assert "gemmweave.errors.ArgumentError: x cannot be read through DLPack" in done.stderr


def test_tuning_leaves_the_arrays_alone_and_is_never_slower(torch):
    x, w, c = (torch.ones(64, 64, device="cuda").half() for _ in range(3))
    compiled = gw.fuse(lambda x, w, c: x @ w.T + c).compile(x, w, c, out=c).tune(budget=8)
    assert bool((compiled(x, w, c, out=c) == 65).all())
    assert compiled.tunings[0].best <= compiled.tunings[0].default


def test_repeated_calls_follow_the_current_stream_from_c(torch, monkeypatch):
    fused, (arrays, expected) = gw.fuse(biased_chain), case(400)
    x, *parameters = to_gpu(torch, arrays)
    fused(x, *parameters)
    torch.cuda.synchronize()
    monkeypatch.setattr(fused, "_call_slowly", None)
    with torch.cuda.stream(torch.cuda.Stream()):
        later = torch.zeros_like(x[:390])
        torch.cuda._sleep(20_000_000)
        assert np.array_equal(fused(later.copy_(x[:390]), *parameters).cpu().numpy(), expected[:390])


def test_a_million_calls_with_a_changing_m_grow_no_memory(torch):
    arrays, expected = case(256)
    fused, (x, *parameters) = gw.fuse(biased_chain, plan={"cuts": [1]}), to_gpu(torch, arrays)  # with a workspace
    inputs = [x[:m] for m in range(1, 257)]

    def memory_after(rounds):
        for _ in range(rounds):
            for each in inputs:
                y = fused(each, *parameters)
        assert np.array_equal(y.cpu().numpy(), expected)
        host = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
        return host, (torch.cuda.memory_reserved(), torch.cuda.memory_allocated(), len(cuda.cuda_device(0)._functions))

    (host, device), (later_host, later_device) = memory_after(40), memory_after(4000)
    assert later_host - host < 1_000_000 and later_device == device


def test_the_command_line_needs_no_framework():
    script = "import sys; sys.modules.update(torch=None, cupy=None, jax=None); from gemmweave.cli import main; main()"
    arguments = ["run", "examples/mlp.json", "--m", "5000", "--batch", "2", "--device", "cuda"]
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "passed: all 160000 elements" in done.stdout
