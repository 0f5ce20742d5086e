"""gemmweave turns a few lines of matrix algebra into fused tensor-core kernels."""

from gemmweave.api.compiled import Compiled
from gemmweave.api.fused import Fused, fuse, load, vjp
from gemmweave.errors import (
    ArgumentError,
    CompileError,
    ConfigError,
    DeviceError,
    Error,
    ProgramError,
    UnsupportedError,
)
from gemmweave.frontend.functions import gelu, layer_norm, packbits, rms_norm, unpackbits
from gemmweave.frontend.quantization import dequantize, quantize
from gemmweave.frontend.rearrange import concat
from gemmweave.frontend.reductions import absmax, cross_entropy, log_softmax, logsumexp, softmax, topk
from gemmweave.frontend.routing import groups, route
from gemmweave.ir.ops import absolute as abs
from gemmweave.ir.ops import (
    clamp,
    cos,
    elu,
    erf,
    exp,
    hardswish,
    leaky_relu,
    log,
    log1p,
    maximum,
    minimum,
    mish,
    relu,
    rsqrt,
    sigmoid,
    silu,
    sin,
    softplus,
    sqrt,
    square,
    tanh,
    where,
)
from gemmweave.ir.spec import Spec
from gemmweave.partition.plan import Plan

__version__ = "0.2.0"

__all__ = [
    "ArgumentError",
    "CompileError",
    "Compiled",
    "ConfigError",
    "DeviceError",
    "Error",
    "Fused",
    "Plan",
    "ProgramError",
    "Spec",
    "UnsupportedError",
    "abs",
    "absmax",
    "clamp",
    "concat",
    "cos",
    "cross_entropy",
    "dequantize",
    "elu",
    "erf",
    "exp",
    "fuse",
    "gelu",
    "groups",
    "hardswish",
    "layer_norm",
    "leaky_relu",
    "load",
    "log",
    "log1p",
    "log_softmax",
    "logsumexp",
    "maximum",
    "minimum",
    "mish",
    "packbits",
    "quantize",
    "relu",
    "rms_norm",
    "route",
    "rsqrt",
    "sigmoid",
    "silu",
    "sin",
    "softmax",
    "softplus",
    "sqrt",
    "square",
    "tanh",
    "topk",
    "unpackbits",
    "vjp",
    "where",
]
