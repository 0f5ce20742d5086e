"""Reverse-mode differentiation, from graph to graph. The result is made of ordinary nodes, so it has a gradient too.

Each node, from the last to the first, hands its gradient to its inputs by one rule. Within an epilogue the slopes are
first multiplied with each other, and meet the gradient only where a matmul needs it:

    h = silu(g) * u        dg = dh * (u * silu'(g)).to(bf16)        du = dh * silu(g).to(bf16)

So all that the backward pass needs of a layer is one 16-bit array for each matmul, and its own epilogue is a product.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby, zip_longest
from typing import Any, NamedTuple

from gemmweave.errors import ProgramError
from gemmweave.ir import composites, ops
from gemmweave.ir.composites import Composite
from gemmweave.ir.dtypes import BF16, DType
from gemmweave.ir.formula import formula
from gemmweave.ir.nodes import (
    ABSMAX,
    ARGMAX,
    LOGSUMEXP,
    SUM,
    Apply,
    Argument,
    Cast,
    Constant,
    Contract,
    Iota,
    Load,
    Monoid,
    Node,
    OuterSum,
    Over,
    Reduce,
    Transpose,
    ancestors,
    transposed,
)
from gemmweave.ir.routing import Combine, Dispatch, GroupMatrix, GroupOuterSum, GroupRow, Part, Routed
from gemmweave.ir.scaling import BlockCodes, BlockScales, Dequantized, Divided, Rescaled, multiplied_type
from gemmweave.ir.shapes import ANY_ROWS, ArgumentAxis, Dim, Shapes, Size
from gemmweave.ir.shaping import Concat, Merge, Viewed, splitting
from gemmweave.ir.views import Axis, View
from gemmweave.transforms import marks
from gemmweave.transforms.adjoints import (
    ZERO,
    added,
    axis_by_axis,
    expanded,
    placed,
    summed_to,
    with_rank,
    with_rows_of,
)
from gemmweave.transforms.concat import without_concat
from gemmweave.transforms.rewrite import rewrite_nodes
from gemmweave.transforms.routing import into_tables
from gemmweave.transforms.slopes import SLOPES, UNBOUNDED, Expression, Gate, node_of
from gemmweave.transforms.views import columns, settled, viewed, without_view

ONE = Constant(1.0)
NO_GRAD_REFUSAL = "a fused function that has a gradient cannot use torch.no_grad and its like inside; use .detach()"
MODERATE = 64  # a constant within this factor of 1 may be rounded together with the slopes


def fixed_axes(values: Sequence[Node], shapes: Shapes, known: Collection[ArgumentAxis] = ()) -> set[ArgumentAxis]:
    """The axes whose sizes a gradient depends on: widths, and those that broadcast. The others must never be 1."""
    nodes = ancestors(values)
    widths = [node.shape[-1] for node in nodes if len(node.shape) > 1 or isinstance(node, Contract)]
    widths += [each.shape[-1] for node in nodes if isinstance(node, Contract | Composite) for each in node.inputs[:1]]
    widths += [node.right.shape[-2] for node in nodes if isinstance(node, Contract)]
    dims = {size for node in nodes for size in node.shape if isinstance(size, Dim)}
    small = {(index, axis) for dim in dims for index, axis in dim.sources if shapes[index][axis] < 2}
    # A size that meets a constant is one too.
    meetings = (sizes for node in nodes for sizes in _meetings(node))
    widths += [
        size for sizes in meetings if any(isinstance(each, int) and each != 1 for each in sizes) for size in sizes
    ]
    fixed = {axis for size in widths if isinstance(size, Dim) for axis in size.sources}.union(known) - small
    while tied := {axis for dim in dims if dim.sources & fixed for axis in dim.sources} - fixed - small:
        fixed |= tied
    return fixed | small


def _meetings(node: Node) -> Iterator[tuple[Size, ...]]:
    """The sizes that broadcast together along each of a node's axes."""
    shapes = (each.shape[:-2] if isinstance(node, Contract) else each.shape for each in node.inputs)
    return zip_longest(*map(reversed, shapes), fillvalue=1)


def prepared(values: Sequence[Node]) -> list[Node]:
    """The same values, in the form whose gradient is cheapest.

    Concatenations stay. Joined into one value, each part would be computed in the others' columns too, and a slope
    that is NaN there would spoil their gradients.
    """

    def without_needless_work(node: Node) -> Node | None:
        is_broadcast = isinstance(node, Apply) and node.op is ops.where and node.inputs[1] is node.inputs[2]
        if is_broadcast:
            return expanded(node.inputs[1], node)
        return into_tables(node) or (without_concat(node) if isinstance(node, Cast) else without_view(node))

    new = rewrite_nodes(values, without_needless_work)
    return [settled(new[value]) for value in values]


def check_differentiable(argument: Argument) -> None:
    if argument.dtype.is_fp8 or not argument.dtype.is_float:
        for_fp8 = "detach it or set requires_grad=False. To train it, pass it in 16 or 32 bits, and round it inside"
        advice = for_fp8 if argument.dtype.is_fp8 else "leave it out"
        raise ProgramError(f"`{argument.name}` is {argument.dtype}, which has no gradient; {advice}")


def depending_on(values: Sequence[Node], indices: Collection[int]) -> set[Node]:
    """The nodes that have a slope with respect to one of the arguments at these places."""
    found: set[Node] = set()
    for node in ancestors(values):
        is_wanted = isinstance(node, Load) and node.argument.index in indices
        if is_wanted or (_passes_gradients(node) and found.intersection(_differentiable_inputs(node))):
            found.add(node)
    return found


def gradients(values: Sequence[Node], given: Sequence[Node | None], arguments: Sequence[Argument]) -> list[Node | None]:
    """Each argument's gradient, unrounded, from those of the values. It is None where it is sure to be 0."""
    backward = _Backward(values, {each.index for each in arguments})
    for value, gradient in zip(values, given, strict=True):
        if gradient and not value.dtype.is_float:
            raise ProgramError(f"`{formula(value)}` is {value.dtype}, which has no gradient; give None for it")
        if gradient:
            backward.give(value, _Term(gradient))
    loaded = backward.run()
    found = [
        placed(loaded[each.index], Load(each, View.whole(len(each.shape)))) if each.index in loaded else None
        for each in arguments
    ]
    if _leading_axes_fold(ancestors(values)):
        return found
    new = rewrite_nodes(filter(None, found), axis_by_axis)
    return [each and new[each] for each in found]


def _leading_axes_fold(nodes: Sequence[Node]) -> bool:
    """Whether packed arrays are sure to give a kernel rows and batches, and no third kind of leading axis."""
    rank = max((len(node.shape) for node in nodes), default=0)
    loads = [node for node in nodes if isinstance(node, Load)]
    if rank <= 3:
        return True
    is_cut = any(len(each.shape) > 3 and each.view != View.whole(len(each.shape)) for each in loads)
    rights = {node.right for node in nodes if isinstance(node, Contract)}
    leading = ((*each.shape[:-2], 1) if each in rights else each.shape[:-1] for each in loads)
    patterns = zip_longest(*([size == 1 for size in reversed(each)] for each in leading), fillvalue=True)
    return not is_cut and len(list(groupby(each for each in patterns if not all(each)))) <= 2


def _passes_gradients(node: Node) -> bool:
    match node:
        case Apply():
            return node.op in SLOPES
        case Reduce():
            return node.monoid is not ARGMAX
        case Composite():
            return not node.op.gives_ids
        case BlockScales():
            return False
    return node.dtype.is_float


def _differentiable_inputs(node: Node) -> Sequence[Node]:
    return node.inputs[1:] if isinstance(node, Apply) and node.op is ops.where else node.inputs


class _Term(NamedTuple):
    """A part of a value's gradient, as a product that is not yet formed. It counts as broadcast to the value."""

    gradient: Node
    slope: Node = ONE  # computed from matmuls of the forward pass
    is_bounded: bool = True


class _Backward:
    def __init__(self, values: Sequence[Node], indices: Collection[int]) -> None:
        self._nodes, self._needed = ancestors(values), depending_on(values, indices)
        self._terms: dict[Node, list[_Term]] = defaultdict(list)
        self._types: dict[Node, DType | None] = {}

    def give(self, node: Node, term: _Term) -> None:
        if node in self._needed:
            self._terms[node].append(term)

    def run(self) -> Mapping[int, list[tuple[Node, View]]]:
        """The gradient of each view of each argument."""
        loaded = defaultdict(list)
        for node in (each for each in reversed(self._nodes) if each in self._terms):
            term = self._total(self._terms.pop(node))
            match node:
                case Load():
                    loaded[node.argument.index].append((expanded(self._product(term), node), node.view))
                case Cast():
                    self.give(node.value, term)
                case Apply():
                    self._elementwise(node, term)
                case GroupRow():
                    self.give(node.table, _Term(self._summed_by_group(expanded(self._product(term), node), node.ends)))
                case _:
                    for each, gradient in _RULES[type(node)](node, self._product(term), self._needed):
                        self.give(each, _Term(gradient))
        return loaded

    def _total(self, terms: Sequence[_Term]) -> _Term:
        """Terms that differ only in their slopes stay one product."""
        groups = ([each for each in terms if each.gradient is one] for one in dict.fromkeys(t.gradient for t in terms))
        merged = [
            _Term(group[0].gradient, added([each.slope for each in group]), all(each.is_bounded for each in group))
            for group in groups
        ]
        return merged[0] if len(merged) == 1 else _Term(added(list(map(self._product, merged))))

    def _elementwise(self, node: Apply, term: _Term) -> None:
        slopes = SLOPES[node.op](Expression(node), *map(Expression, node.inputs))
        for operand, slope in zip(node.inputs, slopes, strict=True):
            if slope is None or operand not in self._needed:
                continue
            own = self._times(term, node_of(slope.slope if isinstance(slope, Gate) else slope), node.op)
            if isinstance(slope, Gate):
                sides = [ZERO, self._product(own)] if slope.inverted else [self._product(own), ZERO]
                own = _Term(Apply(ops.where, (self._condition(node_of(slope.condition), node), *sides)))
            if not _is_alike(operand, node):
                own = _Term(summed_to(self._product(own), node, operand.shape))
            if operand.shape[:1] == (ANY_ROWS,):
                own = _Term(with_rows_of(self._product(own), node))
            self.give(operand, own)

    def _summed_by_group(self, gradient: Node, ends: Node) -> Node:
        """Each group's sum of its rows, as their product with a column of ones. So the terms are rounded."""
        dtype = next((operand_type(each) for each in self._nodes if isinstance(each, Contract)), BF16)
        ones = Cast(with_rows_of(ONE, gradient), dtype)
        return Merge(GroupOuterSum(_rounded(gradient, dtype), ones, ends), (1, 2))

    def _times(self, term: _Term, slope: Node, op: ops.Op) -> _Term:
        is_moderate = isinstance(slope, Constant) and 1 / MODERATE <= abs(slope.value) <= MODERATE
        if self._type_behind(slope):
            return _Term(term.gradient, _times(term.slope, slope), term.is_bounded and op not in UNBOUNDED)
        if is_moderate and term.slope is not ONE:
            return term._replace(slope=_times(term.slope, slope))
        return term._replace(gradient=_times(term.gradient, slope))

    def _product(self, term: _Term) -> Node:
        return _times(term.gradient, self._kept(term.slope) if term.is_bounded else term.slope)

    def _condition(self, condition: Node, node: Apply) -> Node:
        """A condition as the backward pass keeps it. Any but a ReLU's is made 0 or 1 first, which rounds to itself."""
        is_rounded = self._kept(condition) is not condition
        return self._kept(
            Apply(ops.not_equal, (condition, ZERO)) if is_rounded and condition is not node else condition
        )

    def _kept(self, value: Node) -> Node:
        """A value of the forward pass, in the type that it waits for the backward pass in."""
        dtype = self._type_behind(value)
        is_matrix = len(value.shape) > 1 and value.shape[-1] != 1
        return Cast(value, dtype) if dtype and is_matrix and value.dtype.size > 2 else value

    def _type_behind(self, value: Node) -> DType | None:
        """The type of the last matmul that the value is computed from, if any."""
        for node in ancestors([value], stop=self._types.__contains__):
            if node not in self._types:
                behind = next(filter(None, (self._types[each] for each in node.inputs)), None)
                self._types[node] = operand_type(node) if isinstance(node, Contract | OuterSum) else behind
        return self._types[value]


def _is_alike(operand: Node, node: Node) -> bool:
    return [size == 1 for size in operand.shape] == [size == 1 for size in node.shape]


def _times(a: Node, b: Node) -> Node:
    return b if a is ONE else a if b is ONE else Apply(ops.multiply, (a, b))


# The rules of the other nodes. Each gives the gradients of those inputs that are needed.

_Given = Iterator[tuple[Node, Node]]


def operand_type(matmul: Contract | OuterSum) -> DType:
    return BF16 if multiplied_type(matmul.right).is_fp8 else matmul.right.dtype


def _rounded(value: Node, dtype: DType) -> Node:
    if isinstance(value, Transpose):
        return transposed(_rounded(value.value, dtype))
    return value if value.dtype is dtype else Cast(value, dtype)


def _matmul(node: Contract | OuterSum, gradient: Node, needed: Collection[Node]) -> _Given:
    dtype = operand_type(node)
    left, right, dz = (_rounded(each, dtype) for each in (node.left, node.right, expanded(gradient, node)))
    if isinstance(matrix := node.right, GroupMatrix):
        yield node.left, Contract(dz, transposed(into_tables(right) or right))
        yield matrix.table, GroupOuterSum(dz, left, matrix.ends)
        return
    if isinstance(node, GroupOuterSum):
        own = GroupMatrix(dz, node.ends)
        yield from ((node.left, Contract(right, own)), (node.right, Contract(left, transposed(own))))
        return
    products: list[Node]
    if isinstance(node, OuterSum) or node.over is Over.ROWS:
        products = [Contract(right, dz), Contract(left, transposed(dz))]
    else:
        is_shared = all(size == 1 for size in right.shape[:-2])
        products = [Contract(dz, transposed(right)), OuterSum(dz, left) if is_shared else Contract(dz, left, Over.ROWS)]
    for operand, product in zip(node.inputs, products, strict=True):
        if operand in needed:
            yield operand, summed_to(product, product, operand.shape)


def _of_rows(value: Any, monoid: Monoid) -> Expression:
    return Expression(Reduce(node_of(value), monoid, Over.COLS, keeps_axis=True))


def _mean(value: Expression) -> Any:
    return _of_rows(value, SUM) * (1 / max(value.node.width, 1))


def _reduction(node: Reduce, gradient: Node, _: object) -> _Given:
    x, y, g = Expression(node.value), Expression(node), Expression(gradient)
    if node.over is Over.ROWS and len(gradient.shape) > 1:
        *batches, cols = View.whole(len(gradient.shape)).axes
        g = Expression(viewed(gradient, View((*batches, Axis(None), cols))))
    if node.monoid is SUM:
        result = g
    elif node.monoid is LOGSUMEXP:
        result = g * ops.exp(x - y)
    elif node.monoid is ABSMAX:
        is_largest = ops.absolute(x) >= y * (1 - 2**-22)  # computed again, x may differ in its last bit
        result = g * ((x > 0) - (x < 0)) * is_largest / Expression(summed_to(is_largest.node, x.node, ()))
    else:
        is_first = ops.equal(Expression(Iota(x.node.width)), _of_rows(x, ARGMAX))
        is_largest = ops.maximum(is_first, ops.equal(x, y))  # and so one always is
        is_shared = node.monoid is not marks.FIRST_MAX
        result = g * is_largest / _of_rows(is_largest, SUM) if is_shared else ops.where(is_first, g, 0)
    yield node.value, result.node


def _composite(node: Composite, gradient: Node, needed: Collection[Node]) -> _Given:
    y, g = Expression(node), Expression(expanded(gradient, node))
    if node.op is composites.softmax:
        result = y * (g - _of_rows(g * y, SUM))
    elif node.op is composites.log_softmax:
        result = g - Expression(Composite(composites.softmax, (node.rows,))) * _of_rows(g, SUM)
    elif pair := next((each for each in composites.SCALES.items() if node.op in each), None):
        normal, scale = (Expression(Composite(op, node.operands)) for op in pair)
        if node.op.reduces:
            result = normal * (g * scale * scale * (-1 / max(node.rows.width, 1)))
        else:
            result = scale * ((g - _mean(g) if node.op is composites.layer_norm else g) - y * _mean(g * y))
        if node.inputs[1] in needed:  # eps
            yield node.inputs[1], summed_to((g * y * scale * scale * -0.5).node, node, ())
    else:  # the k largest
        ids, place = composites.ids_of(node), Iota(node.rows.width)
        chosen = ([Expression(columns(each, range(k, k + 1))) for each in (ids, g.node)] for k in range(node.width))
        result = Expression(added([ops.where(ops.equal(Expression(place), id), own, 0).node for id, own in chosen]))
    yield node.rows, result.node


def _rearrangement(node: Transpose | Merge, gradient: Node, _: object) -> _Given:
    if all(size == 1 for size in gradient.shape):
        yield node.value, with_rank(gradient, min(len(gradient.shape), len(node.value.shape)))
    elif isinstance(node, Transpose):
        yield node.value, transposed(with_rank(gradient, len(node.shape)))
    else:
        yield node.value, viewed(expanded(gradient, node), splitting(node.value.shape, node.counts))


def _view(node: Viewed, gradient: Node, _: object) -> _Given:
    yield node.value, placed([(expanded(gradient, node), node.view)], node.value)


def _concatenation(node: Concat, gradient: Node, needed: Collection[Node]) -> _Given:
    for part, place in node.places:
        if part in needed:
            own = gradient if gradient.shape[-1:] in ((), (1,)) else columns(gradient, place)
            yield part, summed_to(own, with_rows_of(part, node), part.shape)


def _dispatch(node: Dispatch, gradient: Node, _: object) -> _Given:
    rows = _rounded(expanded(gradient, node), BF16 if node.dtype.is_fp8 else node.dtype)
    yield node.table, Combine(rows, node.tokens, node.places, ONE)


def _combination(node: Combine, gradient: Node, needed: Collection[Node]) -> _Given:
    """A weight's gradient is made in its choice's row, and goes to its token in the column of that choice.

    Where the rows are `h @ down[by].T` of a narrower h, the weights count as scaling h. Both of that matmul's gradients
    then gather the tokens' own, and the wide rows are neither saved nor scaled.
    """
    assert isinstance(node.tokens, Routed)
    g = Expression(Dispatch(expanded(gradient, node), node.tokens, node.places))
    if node.weights is ONE:
        yield node.table, g.node
        return
    is_own = ops.equal(Expression(Iota(node.places.width)), Expression(node.tokens.sibling(Part.SLOTS)))
    weight = _of_rows(ops.where(is_own, Expression(Dispatch(node.weights, node.tokens, node.places)), 0), SUM)
    scaled = node.table
    match node.table:
        case Cast(value=Contract(left=h, right=GroupMatrix()) as product) if h.width <= node.width:
            (_, dh), of_table = _matmul(replace(product, left=(Expression(h) * weight).node), g.node, needed)
            scaled, g = h, Expression(dh)
            yield of_table
    yield scaled, (g * weight).node
    by_choice = ops.where(is_own, _of_rows(g * Expression(scaled), SUM), 0)
    yield node.weights, Combine(by_choice.node, node.tokens, node.places, ONE)


def _rescaling(node: Rescaled, gradient: Node, needed: Collection[Node]) -> _Given:
    """Quantising passes gradients through. So where codes meet their own scales again, nothing is scaled."""
    if node.scales in needed:
        raise ProgramError(f"the block scales `{formula(node.scales)}` have no gradient; detach them")
    match node.values:
        case BlockCodes() as codes if codes.scales is node.scales:
            yield codes.value, gradient
        case Cast(value=Divided() as divided) if divided.scales is node.scales:
            yield divided.values, gradient
        case _:
            yield node.values, replace(node, values=expanded(gradient, node))


def _codes(node: BlockCodes, gradient: Node, _: object) -> _Given:
    yield node.value, Divided(expanded(gradient, node), node.scales, 1)


_RULES: Mapping[type, Any] = {
    **dict.fromkeys((Contract, OuterSum, GroupOuterSum), _matmul),
    **dict.fromkeys((Dequantized, Divided), _rescaling),
    BlockCodes: _codes,
    Dispatch: _dispatch,
    Combine: _combination,
    **dict.fromkeys((Transpose, Merge), _rearrangement),
    Reduce: _reduction,
    Composite: _composite,
    Viewed: _view,
    Concat: _concatenation,
}
