"""The wgmma wrappers that one kernel uses. The header counts as part of include/ptx/."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from gemmweave.target.instructions import Mma

HEADER = "ptx/wgmma_shapes.cuh"


class MmaShape(NamedTuple):
    mma: Mma
    n: int
    in_registers: bool = True  # the left operand; else a descriptor gives its place in shared memory


def wgmma_header(shapes: Iterable[MmaShape]) -> str:
    overloads = defaultdict(list)
    for shape in dict.fromkeys(each._replace(mma=each.mma.issued) for each in shapes):
        overloads[f"Wgmma<{shape.n}, {shape.mma.left.cuda}, {shape.mma.right.cuda}>"].append(_issue(shape))
    wrappers = "\n".join(f"template <>\nstruct {name} {{\n{''.join(each)}}};\n" for name, each in overloads.items())
    return f"#pragma once\n\n#include <ptx/ptx.cuh>\n\nnamespace gw::ptx {{\n\n{wrappers}\n}}  // namespace gw::ptx\n"


def _issue(shape: MmaShape) -> str:
    """One wrapper. Its asm operands are the accumulators, the left operand, the right one, and the flags."""
    count = shape.n // 2
    types = ".".join(dtype.cuda.removeprefix("gw::") for dtype in (shape.mma.left, shape.mma.right))
    left = [f'"r"(a[{index}])' for index in range(4)] if shape.in_registers else ['"l"(a)']
    flags = ["TransposedB"] if shape.in_registers else ["TransposedA", "TransposedB"]
    inputs = [*left, '"l"(b)', '"r"(int(accumulate))', *(f'"n"(int({flag}))' for flag in flags)]
    numbers = [f"%{index}" for index in range(count + len(inputs))]
    a, (b, accumulate, *transposes) = ", ".join(numbers[count:][: len(left)]), numbers[count + len(left) :]
    operands = [f"{{{a}}}" if shape.in_registers else a, b, "p", "1", "1"]
    if shape.mma.transposes:
        operands += transposes
    left_type, accumulators = "const u32*" if shape.in_registers else "u64", ", ".join(numbers[:count])
    return f"""\
  template <{", ".join(f"bool {flag}" for flag in flags)}>
  static GW_DEVICE void issue(float (&d)[{count}], {left_type} a, u64 b, bool accumulate) {{
    asm volatile(
        "{{ .reg .pred p; setp.ne.b32 p, {accumulate}, 0;\\n"
        "wgmma.mma_async.sync.aligned.m64n{shape.n}k{shape.mma.k}.f32.{types} {{{accumulators}}},\\n"
        "{", ".join(operands)}; }}"
        : {", ".join(f'"+f"(d[{index}])' for index in range(count))}
        : {", ".join(inputs)});
  }}
"""
