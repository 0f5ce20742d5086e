"""Nodes as the Python that a user would write, for messages, `explain` and comments."""

from collections.abc import Mapping

from gemmweave.ir.graph import Apply, Cast, Constant, Load, Matmul, Node, Norm, Scalar, ancestors

LONGEST = 200  # a value used twice is printed twice, so without a cap the text could double at each step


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
    match node:
        case Constant():
            return f"{node.value:g}"
        case Scalar():
            return node.name
        case Load():
            return node.label
        case Cast():
            return f"{inputs[0]}.to({node.dtype.name!r})"
        case Matmul():
            return f"{inputs[0]} @ {inputs[1]}.T".removesuffix(".T.T")
        case Norm():
            return f"{'layer' if node.centered else 'rms'}_norm({bare(inputs[0])})"
        case Apply(op=op) if op.name.isidentifier():
            return f"{op.name}({', '.join(map(bare, inputs))})"
        case Apply(op=op, operands=(_, right)):
            tight = isinstance(right, Matmul) and op.name in "*/"  # `a * x @ w` would multiply first
            return f"({inputs[0]} {op.name} {f'({inputs[1]})' if tight else inputs[1]})"
    return f"(-{inputs[0]})"
