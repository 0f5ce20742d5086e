"""Whether a node's inputs go together, given the shapes of one call."""

from typing import NoReturn

from gemmweave.errors import ProgramError
from gemmweave.ir.formula import formula
from gemmweave.ir.nodes import Apply, Contract, Load, Node, ancestors
from gemmweave.ir.routing import Grouped
from gemmweave.ir.scaling import BLOCK, Rescaled, blocks_in
from gemmweave.ir.shapes import Shapes, can_broadcast, concrete
from gemmweave.ir.shaping import Concat
from gemmweave.ir.spec import swap_last


def check_shapes(node: Node, shapes: Shapes) -> None:
    match node:
        case Apply():
            given = {each: concrete(each.shape, shapes) for each in node.inputs if each.shape}
            if not can_broadcast(*given.values()):
                listed = " and ".join(f"`{formula(each)}` of shape {shape}" for each, shape in given.items())
                is_routed = any(isinstance(each, Grouped) for each in ancestors(node.inputs))
                hint = "; for each expert's own, index it as in `bias[by]`" if is_routed else ""
                raise ProgramError(f"{node.op.name}: {listed} do not broadcast{hint}")
        case Concat():
            given = {each: concrete(each.shape, shapes) for each in node.inputs}
            if len({shape[:-1] for shape in given.values()}) > 1:
                listed = " and ".join(f"`{formula(each)}` of shape {shape}" for each, shape in given.items())
                raise ProgramError(f"concat: {listed} differ in more than the axis that is joined")
        case Contract():
            check_factors(*node.factors, shapes)
        case Rescaled():
            values, scales = (concrete(each.shape, shapes) for each in node.inputs)
            own = (BLOCK,) if node.block_rows == 1 else (node.block_rows, BLOCK)
            wanted = (*values[: -len(own)], *map(blocks_in, values[-len(own) :], own))
            if scales != wanted:
                hint = "; is a .mT missing?" if len(scales) > 1 and swap_last(scales) == wanted else ""
                raise ProgramError(
                    f"`{formula(node.values)}` has shape {values}, so with blocks of ({node.block_rows}, {BLOCK}) its "
                    f"scales must have {wanted}; `{formula(node.scales)}` has {scales}{hint}"
                )
        case Grouped():
            (entries, *_), (groups,) = (concrete(each.shape, shapes) for each in node.inputs)
            if entries != groups:
                raise ProgramError(f"`{formula(node.table)}` has {entries} entries, and there are {groups} groups")
        case Load(bits=int(count)):
            whole = Load(node.argument, node.view)
            if not 0 <= count <= (most := 8 * concrete(whole.shape, shapes)[-1]):
                raise ProgramError(f"gw.unpackbits: count is {count}; `{whole.label}` has {most} bits in each row")


def check_factors(left: Node, right: Node, shapes: Shapes) -> None:
    """Raises unless `left @ right` has a meaning."""
    a, b = concrete(left.shape, shapes), concrete(right.shape, shapes)

    def refuse(reason: str) -> NoReturn:
        raise ProgramError(f"`{formula(left)}` of shape {a} @ `{formula(right)}` of shape {b}: {reason}")

    if len(b) < 2:
        refuse("a weight needs two axes; for one column write w[:, None]")
    if len(a) < (1 if len(b) == 2 else 2):
        refuse("the left operand needs another axis")
    if a[-1] != b[-2]:
        hint = "; is a .T missing or extra?" if a[-1] == b[-1] else ""
        refuse(f"the inner sizes {a[-1]} and {b[-2]} differ{hint}")
    if not can_broadcast(a[:-2], b[:-2]):
        refuse("the batch axes do not broadcast")
