"""A residual MLP block as one kernel.

python examples/block.py
gemmweave explain examples/block.py:compiled
"""

import numpy as np

import gemmweave as gw


@gw.fuse
def block(x, w1, b1, w2, b2):
    return x + gw.gelu(x @ w1.T + b1) @ w2.T + b2


shapes = [(4096, 64), (256, 64), (256,), (64, 256), (64,)]
compiled = block.compile(*(gw.Spec(shape, "fp16") for shape in shapes))

if __name__ == "__main__":
    # NumPy arrays run on the host. PyTorch, CuPy or JAX arrays on a GPU run the kernel.
    random = np.random.default_rng(0)
    y = block(*(random.normal(0, 0.1, shape).astype(np.float16) for shape in shapes))
    print(f"y is {y.dtype} of shape {y.shape}\n")
    print(compiled.explain())
