"""Two processes under PyTorch's engines compute what one does."""

import pytest
import torch
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.nn import functional

import gemmweave as gw
from gemmweave.torch.compiler import gain
from tests.support.backend import Backend, integers
from tests.support.ranks import RANKS, on_each_rank

EMULATED = {"device": "emulator"}


def mlp(x, up, down):
    return functional.linear(functional.linear(x, up).relu(), down)


class Block(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.up, self.down, self.function = nn.Parameter(integers(32, 16)), nn.Parameter(integers(16, 32)), function

    def forward(self, x):
        return self.function(x, self.up, self.down)


def blocks(function):
    torch.manual_seed(0)
    return nn.Sequential(Block(function), Block(function))


def data_parallel(model, mesh):
    distributed._DEFAULT_FIRST_BUCKET_BYTES = 2000  # a block each, so that Dynamo splits its graph
    return nn.parallel.DistributedDataParallel(model, bucket_cap_mb=2000 / 2**20)


def sharded(model, mesh):
    for each in (*model, model):
        fully_shard(each, mesh=mesh)
    return model


def check_rows_on_each_rank(engine, is_compiled, mesh):
    """Two steps, so that the second finds its weights gathered anew."""
    alone, ours = blocks(mlp), Backend("inductor", **EMULATED)
    model = engine(blocks(mlp if is_compiled else gw.fuse(mlp, **EMULATED)), mesh)
    run = torch.compile(model, backend=ours) if is_compiled else model
    for _ in range(2):
        x = integers(RANKS, 8, 16).clamp(-1, 1)
        run(x[mesh.get_rank()]).sum().backward()
        (alone(x).sum() / RANKS).backward()
        got = [each.grad.full_tensor() if isinstance(each, DTensor) else each.grad for each in model.parameters()]
        torch.testing.assert_close(got, [each.grad for each in alone.parameters()], rtol=0, atol=0)
    assert (set(ours.runs), ours.reasons) == ({2} if is_compiled else set(), [])


def check_columns_on_each_rank(mesh):
    """Tensor parallelism, as docs/pytorch.md shows it."""
    alone, x = blocks(mlp)[0], integers(8, 16).requires_grad_()
    wanted = torch.autograd.grad(alone(x).sum(), [x, alone.up, alone.down])
    whole, up, down = (
        distribute_tensor(each.detach(), mesh, [place]).requires_grad_()
        for each, place in ((x, Replicate()), (alone.up, Shard(0)), (alone.down, Shard(1)))
    )
    part = gw.fuse(mlp, **EMULATED)(whole.to_local(grad_placements=[Partial()]), up.to_local(), down.to_local())
    y = DTensor.from_local(part, mesh, [Partial()]).redistribute(placements=[Replicate()])
    got = [each.full_tensor() for each in (y, *torch.autograd.grad(y.to_local().sum(), [whole, up, down]))]
    torch.testing.assert_close(got, [alone(x), *wanted], rtol=0, atol=0)


def check_every_engine(rank):
    gain.relative_time = lambda program, options: 0
    mesh = init_device_mesh("cpu", (RANKS,))
    for engine in (data_parallel, sharded):
        for is_compiled in (False, True):
            torch.compiler.reset()
            check_rows_on_each_rank(engine, is_compiled, mesh)
    check_columns_on_each_rank(mesh)


@pytest.mark.sample(0)
def test_ddp_fsdp2_and_tensor_parallelism(tmp_path):
    on_each_rank(check_every_engine, tmp_path)
