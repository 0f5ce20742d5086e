"""Makes the gradients of a vocabulary's loss in the forward pass, while the logits are there.

The loss is one number, so its backward pass only has to scale them. That spares the GEMM which would make the logits
again. They wait in the workspace as bf16, and the kernels take the rows in rounds, which bounds it:

    z = h @ w.T        dz = softmax(z.to(bf16)) - ...        dw += dz.T @ h        dh = dz @ w
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from gemmweave.ir import ops
from gemmweave.ir.composites import Composite, softmax
from gemmweave.ir.dtypes import BF16, FP16
from gemmweave.ir.graph import Graph, Output
from gemmweave.ir.nodes import LOGSUMEXP, Apply, Argument, Cast, Constant, Contract, Node, Over, Reduce, ancestors
from gemmweave.transforms.chunks import probabilities_among
from gemmweave.transforms.gradient import gradients
from gemmweave.transforms.lower import peeled
from gemmweave.transforms.phases import phases_of
from gemmweave.transforms.rewrite import rewrite_nodes


def unit_gradients(graph: Graph, loss: Node, arguments: Sequence[Argument], slot_count: int) -> Mapping[Argument, Node]:
    """The arguments' gradients where that of the loss is 1, or none if the forward pass cannot make them.

    In fp16 it cannot, since they would underflow before a loss scale applies.
    """
    if loss.shape or any(each.right.dtype is FP16 for each in graph.matmuls):
        return {}
    found = gradients([loss], [Constant(1.0)], arguments)
    probabilities = probabilities_among(ancestors(filter(None, found)))
    if len(probabilities) != 1 or not (rounded := _of_rounded_logits(probabilities[0])):
        return {}
    new = rewrite_nodes(filter(None, found), given={probabilities[0]: rounded})
    unit = {each: new[node] for each, node in zip(arguments, found, strict=True) if node}
    forward = replace(graph, outputs=(*graph.outputs, *(Output(each, each.dtype) for each in unit.values())))
    return unit if _can_take_rounds(forward, slot_count, rounded.width) else {}


def _of_rounded_logits(probabilities: Node) -> Node | None:
    """For `exp(z - logsumexp(z))`. The sum is taken again, or a confident row would be off by its logit's rounding."""
    match probabilities.inputs:
        case (Apply(op=ops.subtract, operands=(logits, Reduce(value=summed, monoid=monoid))),):
            if summed is logits and monoid is LOGSUMEXP:
                return Composite(softmax, (Cast(logits, BF16),))
    return None


def _can_take_rounds(graph: Graph, slot_count: int, classes: int) -> bool:
    """Whether one phase has all the work on the logits, hands none of them on, and sums only what rounds can."""

    def is_of_logits(node: Node) -> bool:
        behind = ancestors([node], stop=lambda each: not isinstance(each, Apply | Cast | Composite))
        return any(isinstance(each, Contract) and each.shape[-1:] == node.shape[-1:] == (classes,) for each in behind)

    phases = (each.graph for each in phases_of(graph, slot_count, is_gradient=True))
    first, *others = (each for each in phases if any(map(is_of_logits, each.matmuls)))
    outputs = map(peeled, first.outputs)
    return not others and not any(is_of_logits(y.value) or y.over in (Over.ROWS, Over.ALL) for y in outputs)
