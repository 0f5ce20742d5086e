"""The wgmma wrappers that one kernel uses. The header counts as part of include/ptx/."""

from collections.abc import Iterable
from typing import NamedTuple

from gemmweave.ir.dtypes import DType

HEADER = "ptx/wgmma_shapes.cuh"


class Shape(NamedTuple):
    n: int
    a: DType
    b: DType


def wgmma_header(shapes: Iterable[Shape]) -> str:
    wrappers = "\n".join(map(_wrapper, dict.fromkeys(shapes)))
    return f"#pragma once\n\n#include <ptx/ptx.cuh>\n\nnamespace gw::ptx {{\n\n{wrappers}\n}}  // namespace gw::ptx\n"


def _wrapper(shape: Shape) -> str:
    count = shape.n // 2
    types = ".".join(dtype.cuda.removeprefix("gw::") for dtype in (shape.a, shape.b))
    sums = ", ".join(f"%{index}" for index in range(count))
    outputs = ", ".join(f'"+f"(d[{index}])' for index in range(count))
    a0, a1, a2, a3, b, accumulate, transpose = (f"%{count + index}" for index in range(7))
    return f"""\
template <>
struct Wgmma<{shape.n}, {shape.a.cuda}, {shape.b.cuda}> {{
  template <bool TransposedB>
  static GW_DEVICE void issue(float (&d)[{count}], const u32* a, u64 b, bool accumulate) {{
    asm volatile(
        "{{ .reg .pred p; setp.ne.b32 p, {accumulate}, 0;\\n"
        "wgmma.mma_async.sync.aligned.m64n{shape.n}k16.f32.{types} {{{sums}}},\\n"
        "{{{a0}, {a1}, {a2}, {a3}}}, {b}, p, 1, 1, {transpose}; }}"
        : {outputs}
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(accumulate)), "n"(int(TransposedB)));
  }}
}};
"""
