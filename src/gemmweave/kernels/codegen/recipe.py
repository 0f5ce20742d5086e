"""How to launch a kernel, as data. runtime/native/launcher.c executes it."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

from gemmweave.kernels.codegen.wgmma import HEADER, MmaShape, wgmma_header
from gemmweave.kernels.planning.plan import Grid

RUN_TIME = -1


class FieldKind(IntEnum):
    """Sorted by alignment, so that a parameter struct in this order has no gaps."""

    TENSOR_MAP = 0
    TENSOR = 1
    SCRATCH = 2
    SIZE = 3
    SCALAR = 4
    DEPTH = 5
    CONTINUES = 6


class Field(NamedTuple):
    """One member of a kernel's parameter struct, as gw_field in launcher.h."""

    kind: FieldKind
    offset: int = 0
    port: int = 0  # with `pitch`, a Location; or the index of a scratch region
    pitch: int = 0
    in_scratch: bool = False  # with a pitch: `port` is the scratch region that holds an aligned copy
    transposed: bool = False  # a tensor's strides change places; a tensor map's inner axis is the rows
    element_bytes: int = 0
    rows: int = 0  # a weight's or its gradient's, or else RUN_TIME
    # For a tensor map. A depth is given in `cols` too.
    cols: int = 0
    box_inner: int = 0
    box_outer: int = 0
    groups: int = 0  # if it has a matrix for each
    ragged: bool = False  # a tensor map that clips at the end of any group
    rounds: bool = False  # an fp32 operand that is read as TF32


class Text(NamedTuple):
    """A kernel's source in parts, since an export holds many kernels in one translation unit."""

    heading: str
    header: str  # of the device library
    shapes: tuple[MmaShape, ...]  # of its wgmmas
    definitions: str
    parameters: str
    entry: str


@dataclass(frozen=True)
class Kernel:
    name: str
    arch: str
    text: Text
    fields: tuple[Field, ...]
    parameter_bytes: int
    threads: int
    shared_bytes: int
    dependent: bool  # it may start while the kernel before it is finishing
    grid: Grid

    @cached_property
    def source(self) -> str:
        text = self.text
        includes = "".join(f"#include <{header}>\n" for header in (*self.headers, text.header))
        return (
            f"{text.heading}\n#define GW_ARCH {self.arch.removeprefix('sm_')}\n{includes}\n"
            f"namespace {{\n\n{text.definitions}\n\n}}  // namespace\n\n{text.parameters}\n\n"
            f'extern "C" {text.entry}\n'
        )

    @property
    def headers(self) -> Mapping[str, str]:
        """The generated headers that it needs beside the device library."""
        return {HEADER: wgmma_header(self.text.shapes)} if self.text.shapes else {}
