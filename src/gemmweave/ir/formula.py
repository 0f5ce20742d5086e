"""Nodes as the Python that a user would write, for messages, `explain` and comments."""

from collections.abc import Mapping

from gemmweave.ir.composites import Composite
from gemmweave.ir.dtypes import UINT8
from gemmweave.ir.nodes import (
    Apply,
    Cast,
    Constant,
    Contract,
    Iota,
    Literal,
    Load,
    Node,
    OuterSum,
    Over,
    Reduce,
    Scalar,
    Transpose,
    ancestors,
)
from gemmweave.ir.routing import Combine, Dispatch, Gathered, Grouped, GroupLoad, GroupOuterSum, Routed
from gemmweave.ir.scaling import BlockScales, Dequantized, Quantized, Rescaled, ScaledContract
from gemmweave.ir.shaping import Concat, Merge, Viewed

LONGEST = 200  # a value used twice is printed twice, so without a cap the text could double at each step
_KEPT = ", keepdims=True)"


def formula(root: Node, names: Mapping[Node, str] | None = None) -> str:
    """`root` as an expression, down to the arguments and to the other nodes that have `names`."""
    names = {node: name for node, name in (names or {}).items() if node is not root}
    texts = dict(names)
    for node in ancestors([root], stop=names.__contains__):
        if node not in names:
            text = _text(node, [texts[child] for child in node.inputs])
            texts[node] = text if len(text) <= LONGEST else "(...)"
    return bare(texts[root])


def bare(text: str) -> str:
    """An expression without the brackets around the whole of it."""
    depth = 0
    for at, character in enumerate(text):
        depth += (character == "(") - (character == ")")
        if depth == 0:
            return text[1:-1] if 0 < at == len(text) - 1 else text
    return text


def _text(node: Node, inputs: list[str]) -> str:
    # `@` is printed without brackets, so it needs them before a method, and after `*` or `/`.
    pairs = zip(node.inputs, inputs, strict=True)
    atoms = [f"({text})" if isinstance(child, Contract | OuterSum) and " @ " in text else text for child, text in pairs]
    match node:
        case Constant():
            return f"{node.value:g}"
        case Iota():
            return f"arange({node.count})"
        case Literal():
            return f"[{', '.join(f'{each:g}' for each in node.values[:3])}{', ...' if node.width > 3 else ''}]"
        case Scalar():
            return node.name
        case Gathered():
            return f"{node.label}[{node.lookups[0].label}]"
        case GroupLoad():
            return f"{node.label}[group]"
        case Load():
            return node.label
        case Cast():
            return f"packbits({bare(inputs[0])})" if node.dtype is UINT8 else f"{atoms[0]}.to({node.dtype.name!r})"
        case Transpose():
            return f"{atoms[0]}.T"
        case Viewed():
            return atoms[0] + node.view.describe(len(node.value.shape))
        case Merge(value=Reduce()) if node.is_squeeze:
            return inputs[0].replace(_KEPT, ")") if inputs[0].count(_KEPT) == 1 else f"{inputs[0]}[..., 0]"
        case Merge():
            return (
                f"{atoms[0]}.reshape({', '.join(str(each) if isinstance(each, int) else '-1' for each in node.shape)})"
            )
        case Concat():
            return f"concat([{', '.join(map(bare, inputs))}])"
        case Routed():
            return f"route({bare(inputs[0])}).{node.part.value}"
        case Dispatch() | Combine():
            return f"{type(node).__name__.lower()}({bare(inputs[0])})"
        case Grouped():
            return f"{atoms[0]}[group]"
        case GroupOuterSum():
            return f"{atoms[0]}[group].T @ {atoms[1]}[group]"
        case Quantized():
            return f"quantize({bare(inputs[0])})[{int(isinstance(node, BlockScales))}]"
        case Rescaled():
            name = "dequantize" if isinstance(node, Dequantized) else "divide_by_block"
            return f"{name}({', '.join(map(bare, inputs))})"
        case ScaledContract():
            sides = zip(inputs[:2], inputs[2:], node.block_rows, strict=True)
            return "{} @ {}.T".format(*(f"dequantize({codes}, {by})" if rows else codes for codes, by, rows in sides))
        case Contract(over=Over.COLS):
            return f"{inputs[0]} @ {atoms[1]}.T".removesuffix(".T.T")
        case Contract() | OuterSum():
            return f"{atoms[0]}.T @ {atoms[1]}"
        case Reduce(over=Over.ALL):
            return f"{node.monoid.name}({bare(inputs[0])})"
        case Reduce(over=Over.LEADING):
            return f"{atoms[0]}.sum({', '.join(map(str, node.over.axes(len(node.value.shape))))})"
        case Reduce():
            return f"{atoms[0]}.{node.monoid.name}({node.over.value}{_KEPT if node.keeps_axis else ')'}"
        case Composite():
            return f"{node.op.name}({bare(inputs[0])})"
        case Apply(op=op) if op.name.isidentifier():
            return f"{op.name}({', '.join(map(bare, inputs))})"
        case Apply(op=op, operands=(_, _)):
            return f"({inputs[0]} {op.name} {atoms[1] if op.name in '*/' else inputs[1]})"
    return f"(-{inputs[0]})"
