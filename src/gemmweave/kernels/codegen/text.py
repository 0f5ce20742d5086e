"""Small pieces of C++ text."""

import math
from collections.abc import Iterable
from textwrap import wrap

import numpy as np

from gemmweave.ir.dtypes import FP32, Numbers
from gemmweave.kernels.planning.tiles import Tile
from gemmweave.target.copies import Copy


def literal(value: int) -> str:
    return str(value).lower()


def float_literal(value: float) -> str:
    single = FP32.round(np.asarray(value))[()]
    if not math.isfinite(single):
        return f"gw::ptx::bits_float({int(single.view(np.uint32)):#x}u)"
    return f"({single!s}f)" if np.signbit(single) else f"{single!s}f"


def indent(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" if line else "" for line in lines]


def table_function(name: str, values: Numbers) -> list[str]:
    """A function from a column to its constant. An export's host code could not see a table outside a function."""
    kind, numbers, read = "float", map(float_literal, values), "values[column]"
    if not np.isfinite(values).all():  # NVRTC has no constant expression for those
        kind, numbers, read = "gw::u32", map(hex, values.view(np.uint32)), f"gw::ptx::bits_float({read})"
    table = [f"static const {kind} values[] = {{", *indent(wrap(", ".join(numbers), 110)), "};"]
    body = [*table, f"return column < {len(values)} ? {read} : 0.0f;"]
    return [f"GW_DEVICE float {name}(int column) {{", *indent(body), "}"]


def closure(parameters: str, body: Iterable[str]) -> list[str]:
    """A lambda that is always inlined. A long one would else become a call, across which ptxas serialises wgmma."""
    return [f"[&]({parameters}) GW_INLINE {{", *indent(body), "}"]


def call_with(callee: str, *arguments: list[str]) -> list[str]:
    """The statement `callee(arguments...);`, where each argument may span lines."""
    listed = ", ".join("\n".join(lines) for lines in arguments)
    return f"{callee}({listed});".split("\n")


def tile_type(tile: Tile) -> str:
    transposed = ", true" if tile.transposed else ""
    return f"gw::Tile<{tile.dtype.cuda}, {tile.rows}, {tile.cols}, {tile.swizzle}{transposed}>"


def copy_type(copy: Copy, tile: Tile, ragged: bool = False) -> str:
    box = f"{tile.box}, gw::RaggedMap" if ragged else tile.box
    return copy.kind.cuda.format(box=box, bytes=copy.bytes, aligned=literal(copy.bytes == 16))
