"""Long runs with changing sizes: memory stays level, and compiling stops."""

import gc
import random
import resource
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import gemmweave as gw
from gemmweave.emulator import emulator
from gemmweave.runtime import cuda

SIZES = range(1, 130)


def block(x, up, bias, down):
    return x + gw.relu(x @ up.T + bias) @ down.T


def assert_level(torch, device, warm_up, work):
    """A leak of one Python object in a hundred calls, or of 40 bytes in each of 100,000, would fail a long run."""

    def usage():
        gc.collect()
        sys._clear_type_cache()  # which holds up to 4,096 of the names that PyTorch's C++ has looked up
        loaded = len((cuda.cuda_device(0) if device == "cuda" else emulator())._functions)
        on_device = torch.cuda.memory_allocated() if device == "cuda" else 0
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
        return sys.getallocatedblocks(), resident, (loaded, on_device)

    warm_up()
    objects, resident, exact = usage()
    work()
    later_objects, later_resident, later_exact = usage()
    assert later_objects - objects < 100 and later_resident - resident < 4_000_000 and later_exact == exact


@pytest.mark.sweep
def test_ten_thousand_training_steps(torch, place):
    (device, options), draws = place, random.Random(0)
    fused, x = gw.fuse(block, **options), torch.randn(max(SIZES), 16, device=device)
    parameters = [(0.2 * torch.randn(shape, device=device)).requires_grad_() for shape in [(32, 16), (32,), (16, 32)]]
    optimizer, losses = torch.optim.Adam(parameters, 1e-2), {}

    @torch.enable_grad()
    def train(sizes):
        for m in sizes:
            with torch.autocast(device, torch.bfloat16):
                loss = (fused(x[:m], *parameters) - x[:m].abs()).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses[m] = loss.item()

    train([max(SIZES)])
    first = losses[max(SIZES)]
    assert_level(torch, device, lambda: train(2 * [*SIZES]), lambda: train(draws.choices(SIZES, k=10_000)))
    assert losses[max(SIZES)] < first / 10


@pytest.mark.parametrize("calls", [400, pytest.param(100_000, marks=pytest.mark.sweep)])
def test_serving_from_several_threads(torch, place, calls):
    (device, options), draws = place, random.Random(0)
    shapes = [(max(SIZES), 16), (32, 16), (32,), (16, 32)]
    x, *parameters = (torch.randint(-2, 3, shape, device=device).half() for shape in shapes)
    fused, expected = gw.fuse(block, **options), x + (x @ parameters[0].T + parameters[1]).relu() @ parameters[2].T

    def serve(sizes):
        return all(torch.equal(fused(x[:m], *parameters), expected[:m]) for m in sizes)

    with ThreadPoolExecutor(4) as pool:

        def from_four_threads(draw):
            assert all(pool.map(serve, [draw() for _ in range(4)]))

        assert_level(
            torch,
            device,
            lambda: from_four_threads(lambda: SIZES),
            lambda: from_four_threads(lambda: draws.choices(SIZES, k=calls // 4)),
        )
