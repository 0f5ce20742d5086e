"""How to launch a kernel, as data. runtime/native/launcher.c executes it."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from gemmweave.codegen.names import Names
from gemmweave.ir.graph import Graph, Load, Output, Port, Scalar, Weight
from gemmweave.plan.memory import Tile, padded

RUN_TIME_ROWS = -1


class FieldKind(IntEnum):
    """Sorted by alignment, so that a parameter struct in this order has no gaps."""

    TENSOR_MAP = 0
    TENSOR = 1
    SIZE = 2
    SCALAR = 3


FIELD_BYTES = {FieldKind.TENSOR_MAP: 128, FieldKind.TENSOR: 32, FieldKind.SIZE: 8, FieldKind.SCALAR: 4}


class Field(NamedTuple):
    """One member of a kernel's parameter struct, as gw_field in launcher.h."""

    kind: FieldKind
    offset: int = 0
    port: int = 0
    # For a tensor map:
    element_bytes: int = 0
    rows: int = 0
    cols: int = 0
    transposed: bool = False
    box_inner: int = 0
    box_outer: int = 0


@dataclass(frozen=True)
class Kernel:
    name: str
    arch: str
    source: str
    headers: Mapping[str, str]  # generated ones, beside the device library
    fields: tuple[Field, ...]
    parameter_bytes: int
    threads: int
    shared_bytes: int
    dependent: bool  # it may start while the kernel before it is finishing
    # One block for each tile, up to max_blocks. Beyond that blocks take several tiles each, and with a
    # `share` there are as many whole waves of blocks as leave each at least that many.
    tile_rows: int
    max_blocks: int
    share: int


class Parameters:
    """Collects a kernel's parameter struct. Each method returns the expression for a member."""

    def __init__(self, graph: Graph, names: Names) -> None:
        self._graph, self._names = graph, names
        self._members: dict[Field, tuple[str, str]] = {Field(FieldKind.SIZE): ("gw::Size", "size")}
        self._member_names = Names()

    def scalar(self, port: Scalar) -> str:
        return self._add(port, Field(FieldKind.SCALAR), "float")

    def tensor(self, port: Load | Output) -> str:
        return self._add(port, Field(FieldKind.TENSOR), f"gw::Tensor<{port.dtype.cuda}>")

    def tensor_map(self, port: Load | Output, tile: Tile) -> str:
        rows = port.shape[-2] if isinstance(port, Weight) else RUN_TIME_ROWS
        cols = port.value.width if isinstance(port, Output) else port.width
        field = Field(FieldKind.TENSOR_MAP, 0, 0, port.dtype.size, rows, cols, tile.transposed, tile.panel, tile.box)
        return self._add(port, field, "gw::TensorMap")

    def _add(self, port: Port, field: Field, c_type: str) -> str:
        field = field._replace(port=self._graph.ports.index(port))
        self._members[field] = c_type, self._member_names.give(field, self._names[port])
        return f"p.{self._members[field][1]}"

    def layout(self) -> tuple[tuple[Field, ...], int]:
        """The fields with their offsets, and the struct's size."""
        fields, end = [], 0
        for field in sorted(self._members):
            fields.append(field._replace(offset=end))
            end += FIELD_BYTES[field.kind]
        return tuple(fields), padded(end, {FieldKind.TENSOR_MAP: 64, FieldKind.TENSOR: 8}[fields[0].kind])

    def declaration(self) -> list[str]:
        members = [f"  {' '.join(self._members[field])};" for field in sorted(self._members)]
        return ["struct Params {", *members, "};", f"static_assert(sizeof(Params) == {self.layout()[1]});"]
