"""A kernel's parameter struct, which is collected while its source is written."""

from typing import NamedTuple, Protocol

from gemmweave.ir.dtypes import TF32
from gemmweave.ir.graph import Graph, Output, Port, group_count
from gemmweave.ir.nodes import Load, Scalar, Weight
from gemmweave.kernels.codegen.names import Names
from gemmweave.kernels.codegen.recipe import RUN_TIME, Field, FieldKind
from gemmweave.kernels.planning.outputs import PartialSums, sums_an_operand
from gemmweave.kernels.planning.plan import Scratch
from gemmweave.kernels.planning.problem import Problem
from gemmweave.kernels.planning.realign import region_of
from gemmweave.kernels.planning.tiles import Tile, padded, pitch_bytes
from gemmweave.target.copies import GATHER, Copy

FIELD_BYTES = dict(zip(FieldKind, (128, 32, 8, 8, 4, 4, 4), strict=True))


class Location(NamedTuple):
    """Where a kernel's port is: among the call's ports, or, if it has a pitch, among the intermediates."""

    port: int  # an index; or, for an intermediate, how many bytes per row lie before it
    pitch: int = 0  # bytes


class Placement(Protocol):
    """Where the plan of the whole program has put each kernel's memory."""

    @property
    def round_rows(self) -> int: ...
    def locate(self, graph: Graph, port: Port) -> Location: ...
    def scratch_index(self, graph: Graph, region: Scratch) -> int: ...


def _rows(port: Port) -> int:
    if isinstance(port, Weight) or (isinstance(port, Output) and port.is_outer_sum):
        return port.height
    return RUN_TIME


class Parameters:
    """Each public method adds a member if it is new, and returns the expression for it."""

    def __init__(self, problem: Problem, names: Names, placement: Placement) -> None:
        self._problem, self._names, self._placement = problem, names, placement
        self._members: dict[Field, tuple[str, str]] = {Field(FieldKind.SIZE): ("gw::Size", "size")}
        self._member_names = Names()
        self._is_summed = sums_an_operand(problem.graph)

    def scalar(self, port: Scalar) -> str:
        return self._add_port(port, Field(FieldKind.SCALAR), "float")

    def tensor(self, port: Load | Output, swapped: bool = False) -> str:
        field = Field(FieldKind.TENSOR, transposed=swapped, element_bytes=port.dtype.size)
        return self._add_port(port, field, f"gw::Tensor<{port.dtype.cuda}>")

    def original(self, load: Load) -> str:
        """A realigned operand, where the caller has it."""
        field = Field(FieldKind.TENSOR, element_bytes=load.dtype.size)
        return self._add(self._located(load, field), f"gw::Tensor<{load.dtype.cuda}>", self._names[load])

    def operand(self, load: Load, swapped: bool = False) -> str:
        """The same for an operand of a product, in the type that the kernel holds it in."""
        dtype = self._problem.operand_type(load)
        field = Field(FieldKind.TENSOR, transposed=swapped, element_bytes=dtype.size, rounds=dtype is TF32)
        return self._add_port(load, field, f"gw::Tensor<{dtype.cuda}>")

    def tensor_map(self, port: Load | Output, tile: Tile, swapped: bool = False, ragged: bool = False) -> str:
        field = Field(
            FieldKind.TENSOR_MAP,
            transposed=tile.transposed != swapped,
            element_bytes=port.dtype.size,
            cols=port.cols,
            box_inner=tile.panel,
            box_outer=tile.box,
            ragged=ragged,
            rounds=tile.dtype is TF32 and not self._is_summed,
        )
        return self._add_port(port, field, "gw::RaggedMap" if ragged else "gw::TensorMap")

    def copied(self, load: Load, tile: Tile, copy: Copy, swapped: bool = False, ragged: bool = False) -> str:
        """What a copy of this kind reads from."""
        if copy.kind is GATHER:
            return f"gw::Gathered<{tile.dtype.cuda}>{{{self.operand(load)}, {self.tensor(load.lookups[0])}}}"
        return self.tensor_map(load, tile, swapped, ragged) if copy.kind.by_map else self.operand(load, swapped)

    def gathered(self, load: Load) -> str:
        return f"gw::Gathered<{load.dtype.cuda}>{{{self.tensor(load)}, {self.tensor(load.lookups[0])}}}"

    def ends(self, load: Load) -> str:
        """The ends of the groups for which the load has a matrix each."""
        return f"gw::Ends<{group_count(load)}>{{{self.tensor(load.lookups[0])}, p.size.rows}}"

    def scratch(self, region: Scratch) -> str:
        index = self._placement.scratch_index(self._problem.graph, region)
        return self._add(Field(FieldKind.SCRATCH, port=index), "gw::u8*", "scratch")

    def parts(self, sums: PartialSums, swapped: bool = False) -> str:
        """The copies of a sum, as the batches of a tensor."""
        strides = (1, sums.pitch) if swapped else (sums.pitch, 1)
        members = [f"(float*){self.scratch(sums.scratch)}", sums.height * sums.pitch, *strides]
        return f"gw::Tensor<float>{{{', '.join(map(str, members))}}}"

    def depth(self, k: int) -> str:
        """The K of a kernel that is compiled for any."""
        return self._add(Field(FieldKind.DEPTH, cols=k), "int", "k")

    def continues(self) -> str | None:
        """Whether an earlier round has left sums to add to. None if the kernels take all rows at once."""
        return self._add(Field(FieldKind.CONTINUES), "int", "continues") if self._placement.round_rows else None

    def _add_port(self, port: Port, field: Field, c_type: str) -> str:
        if isinstance(port, Load) and port in self._problem.realigned:
            region = self._placement.scratch_index(self._problem.graph, region_of(port))
            field = field._replace(rows=_rows(port), port=region, pitch=pitch_bytes(port), in_scratch=True)
            return self._add(field._replace(groups=group_count(port)), c_type, self._names[port])
        return self._add(self._located(port, field), c_type, self._names[port])

    def _located(self, port: Port, field: Field) -> Field:
        location = self._placement.locate(self._problem.graph, port)
        return field._replace(rows=_rows(port), groups=group_count(port), port=location.port, pitch=location.pitch)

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
