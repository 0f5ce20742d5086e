"""The torch.compile back end, with something quicker in Inductor's place, and tensors to test with."""

import torch

from gemmweave.ir.tolerance import FP8_BLOCK, SUM_STEP
from gemmweave.torch.compiler.rewrite import fuse_runs


def integers(*shape, device="cpu", dtype=torch.half):
    """Sparse and small, so that little of what is computed from them rounds."""
    return (torch.randint(-2, 3, shape) * (torch.rand(shape) < 4 / shape[-1])).to(device, dtype)


class Backend:
    """It notes what became of each matmul."""

    def __init__(self, rest="aot_eager", **options):
        self.graphs, self.outcomes, self._options = 0, [], options
        self._rest = torch._dynamo.lookup_backend(rest)

    def __call__(self, module, inputs):
        self.outcomes += fuse_runs(module, self._options)
        compiled = self._rest(module, inputs)
        self.graphs += 1  # PyTorch may start again in the line above, once it knows which floats it must fix
        return compiled

    @property
    def runs(self):
        """How many matmuls each fused run has."""
        return [len(each.matmuls) for each in self.outcomes if each.passes]

    @property
    def reasons(self):
        return [each.reason for each in self.outcomes if not each.passes]


def block_scaled(*shape, block=(128, 128), device="cpu"):
    """Codes, and scales that differ between the blocks, so that a wrong block's shows. They are powers of two."""
    counts = (-(-size // (each or size)) for size, each in zip(shape[-2:], block, strict=True))
    scales = 2.0 ** torch.randint(-10, -7, (*shape[:-2], *counts))
    return (32 * torch.randn(shape)).to(device, torch.float8_e4m3fn), scales.to(device)


def restored(codes, scales, block=(128, 128)):
    """In float64."""
    scales, (rows, cols) = scales.detach().float().double(), codes.shape[-2:]
    spread = scales.repeat_interleave(block[0] or rows, -2).repeat_interleave(block[1] or cols, -1)
    return codes.detach().double() * spread[..., :rows, :cols]


def fp8_product(x, w, bias=None):
    """`x @ w.T + bias` in float64, and how far an FP8 GEMM's fp32 result may be from it, as in ir/tolerance.py."""
    value = x @ w.T
    sums = SUM_STEP * (x.shape[-1] / 16 * value.abs() + 8 * (x.abs() @ w.abs().T))
    slack = sums + FP8_BLOCK * ((x**2 @ w.T**2).sqrt() + value.abs())
    return value if bias is None else value + bias.double(), slack


def assert_within(got, value, slack):
    """Rounding keeps order, so a right result lies between the rounded ends of the interval."""
    assert got.shape == value.shape
    assert (((value - slack).to(got.dtype) <= got) & (got <= (value + slack).to(got.dtype))).all()
