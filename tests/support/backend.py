"""The torch.compile back end, with something quicker in Inductor's place."""

import torch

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
