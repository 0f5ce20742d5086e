"""torch.export of a module that holds a fused function."""

import io
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional

import gemmweave as gw


def block(x, layers, scale):
    (w, b), v = layers
    return {"y": x + functional.linear(x, w, b).relu() @ v.T * scale, "ids": x.argmax(-1)}


class Block(nn.Module):
    def __init__(self, function):
        super().__init__()
        shapes = (24, 16), (24,), (16, 24)
        self.w, self.b, self.v = (nn.Parameter(torch.randint(-1, 2, shape).half()) for shape in shapes)
        self.function = function

    def forward(self, x):
        return self.function(x * 2, [(self.w, self.b), self.v], 0.5)


def modules(device, options):
    fused, plain = Block(gw.fuse(block, **options)), Block(block)
    plain.load_state_dict(fused.state_dict())
    return fused.to(device), plain.to(device)


def rows(count, device="cpu"):
    return torch.randint(-1, 2, (count, 16)).to(device, torch.half)


def exported(module, device="cpu", **options):
    return torch.export.export(module, (rows(5, device),), dynamic_shapes=[{0: torch.export.Dim("m")}], **options)


@pytest.mark.parametrize("strict", [False, True])
@torch.enable_grad()
def test_a_loaded_program_runs_and_trains_at_any_m(place, strict):
    (fused, plain), device = modules(*place), place[0]
    torch.export.save(exported(fused, device, strict=strict), file := io.BytesIO())
    program = torch.export.load(io.BytesIO(file.getvalue()))
    for module in (program.module(), program.run_decompositions().module()):
        for count in (1, 70):
            x = rows(count, device)
            got, wanted = module(x), plain(x)
            torch.testing.assert_close(got, wanted, rtol=0, atol=0)
            (dw,), (exact,) = (
                torch.autograd.grad(y["y"].sum(), each.w) for y, each in ((got, module), (wanted, plain))
            )
            assert torch.equal(dw, exact)


LOAD = """
import sys, torch, gemmweave.torch
x, y = torch.load(sys.argv[2])
print(torch.equal(torch.export.load(sys.argv[1]).module()(x)["y"], y))
"""


def test_another_process_runs_it(tmp_path):
    (fused, plain), x, paths = modules("cpu", {}), rows(9), (tmp_path / "block.pt2", tmp_path / "case.pt")
    torch.export.save(exported(fused), paths[0])
    torch.save((x, plain(x)["y"]), paths[1])
    ran = subprocess.run([sys.executable, "-c", LOAD, *paths], capture_output=True, text=True)
    assert ran.stdout == "True\n", ran.stderr
