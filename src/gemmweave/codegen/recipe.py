"""How to launch a kernel, as data. runtime/native/launcher.c executes it."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

from gemmweave.codegen.names import Names
from gemmweave.codegen.wgmma import HEADER, Shape, wgmma_header
from gemmweave.ir.graph import Graph, Load, Output, Port, Scalar, Weight
from gemmweave.plan.kernel import Grid, Scratch
from gemmweave.plan.memory import Tile, padded
from gemmweave.plan.program import Plan

RUN_TIME = -1


class FieldKind(IntEnum):
    """Sorted by alignment, so that a parameter struct in this order has no gaps."""

    TENSOR_MAP = 0
    TENSOR = 1
    SCRATCH = 2
    SIZE = 3
    SCALAR = 4
    DEPTH = 5


FIELD_BYTES = {
    FieldKind.TENSOR_MAP: 128,
    FieldKind.TENSOR: 32,
    FieldKind.SCRATCH: 8,
    FieldKind.SIZE: 8,
    FieldKind.SCALAR: 4,
    FieldKind.DEPTH: 4,
}


class Field(NamedTuple):
    """One member of a kernel's parameter struct, as gw_field in launcher.h."""

    kind: FieldKind
    offset: int = 0
    port: int = 0  # with `pitch`, a Location; or the index of a scratch region
    pitch: int = 0
    transposed: bool = False  # a tensor's strides change places; a tensor map's inner axis is the rows
    element_bytes: int = 0
    # For a tensor map. A depth is given in `cols` too.
    rows: int = 0
    cols: int = 0
    box_inner: int = 0
    box_outer: int = 0


class Text(NamedTuple):
    """A kernel's source in parts, since an export holds many kernels in one translation unit."""

    heading: str
    header: str  # of the device library
    shapes: tuple[Shape, ...]  # of its wgmmas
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
        """Generated ones, beside the device library."""
        return {HEADER: wgmma_header(self.text.shapes)} if self.text.shapes else {}


class Parameters:
    """Collects a kernel's parameter struct. Each method returns the expression for a member."""

    def __init__(self, graph: Graph, names: Names, program: Plan) -> None:
        self._graph, self._names, self._program = graph, names, program
        self._members: dict[Field, tuple[str, str]] = {Field(FieldKind.SIZE): ("gw::Size", "size")}
        self._member_names = Names()

    def scalar(self, port: Scalar) -> str:
        return self._add_port(port, Field(FieldKind.SCALAR), "float")

    def tensor(self, port: Load | Output, swapped: bool = False) -> str:
        field = Field(FieldKind.TENSOR, transposed=swapped, element_bytes=port.dtype.size)
        return self._add_port(port, field, f"gw::Tensor<{port.dtype.cuda}>")

    def tensor_map(self, port: Load | Output, tile: Tile, swapped: bool = False) -> str:
        field = Field(
            FieldKind.TENSOR_MAP,
            transposed=tile.transposed != swapped,
            element_bytes=port.dtype.size,
            rows=port.shape[-2] if isinstance(port, Weight) else RUN_TIME,
            cols=port.value.width if isinstance(port, Output) else port.width,
            box_inner=tile.panel,
            box_outer=tile.box,
        )
        return self._add_port(port, field, "gw::TensorMap")

    def scratch(self, region: Scratch) -> str:
        return self._add(Field(FieldKind.SCRATCH, port=self._program.scratch_index(region)), "gw::u8*", "scratch")

    def depth(self, k: int) -> str:
        """The K of a kernel that is compiled for any."""
        return self._add(Field(FieldKind.DEPTH, cols=k), "int", "k")

    def _add_port(self, port: Port, field: Field, c_type: str) -> str:
        return self._add(field._replace(**self._program.locate(self._graph, port)._asdict()), c_type, self._names[port])

    def _add(self, field: Field, c_type: str, name: str) -> str:
        self._members[field] = c_type, self._member_names.give(field, name)
        return f"p.{self._members[field][1]}"

    def _ordered(self) -> list[Field]:
        return sorted(self._members, key=lambda field: field.kind)

    def layout(self) -> tuple[tuple[Field, ...], int]:
        """The fields with their offsets, and the struct's size."""
        fields, end = [], 0
        for field in self._ordered():
            fields.append(field._replace(offset=end))
            end += FIELD_BYTES[field.kind]
        return tuple(fields), padded(end, {FieldKind.TENSOR_MAP: 64, FieldKind.TENSOR: 8}[fields[0].kind])

    def declaration(self) -> list[str]:
        members = [f"  {' '.join(self._members[field])};" for field in self._ordered()]
        return ["struct Params {", *members, "};", f"static_assert(sizeof(Params) == {self.layout()[1]});"]
