"""Random functions with their gradients, and what those graphs mean when nothing is rounded."""

import numpy as np
import torch

import gemmweave as gw
from gemmweave.frontend.signature import leaves
from gemmweave.ir.meaning import as_stored, compute, row_count
from gemmweave.ir.nodes import Cast, ancestors
from gemmweave.ir.routing import LOOKING_UP, GroupOuterSum
from gemmweave.transforms.lower import lower, peeled
from gemmweave.transforms.phases import Phase
from tests.support.harness import Data
from tests.support.random_language import as_float64, random_steps

MORE_KINDS = "broadcast norm common_activation tied batched part_of_a_weight linear"


def unrounded(fused, *args, **kwargs):
    """The results in float64, with every cast to a float left out."""
    return unrounded_trace(fused._traces.find(fused._read(args, kwargs)), fused._signature.flatten(args, kwargs))


@np.errstate(all="ignore")
def unrounded_trace(trace, flat):
    slots, returned = dict(enumerate(flat)), range(len(flat), len(flat) + len(trace.graph.outputs))
    for graph, targets, _ in trace.phases or [Phase(trace.graph, tuple(returned))]:
        values, rows = {}, 1
        if any(isinstance(node, (*LOOKING_UP, GroupOuterSum)) for node in graph.nodes):  # they have a meaning as loads
            graph = lower(graph, {slot: np.shape(each) for slot, each in slots.items()})
            rows = row_count(graph, slots)
        for node in ancestors(peeled(y).value for y in graph.outputs):
            inputs = [values[each] for each in node.inputs]
            is_rounding = isinstance(node, Cast) and node.dtype.is_float
            values[node] = inputs[0] if is_rounding else compute(node, inputs, slots, np.float64, rows)
        slots |= {
            slot: as_stored(y, values[y.value]) for slot, y in zip(targets, map(peeled, graph.outputs), strict=True)
        }
    return [slots[slot] for slot in returned]


class RandomGradient:
    """A random function of float arrays and other arrays, and its first and second derivatives."""

    def __init__(self, seed):
        steps, arrays = random_steps(seed, MORE_KINDS)
        data, is_float = Data(seed + 1), [each.dtype == np.float16 for each in arrays]

        def function(floats, others, rounded=lambda h: h.half()):
            floats, others = iter(floats), iter(others)
            return steps([next(floats if each else others) for each in is_float], rounded)

        self._function = function
        self.floats = [each for each in arrays if each.dtype == np.float16]
        self.others = [each for each in arrays if each.dtype != np.float16]
        results = function(as_float64(self.floats), as_float64(self.others), lambda h: h)
        self.grad = tuple(data.normal(*each.shape) if each.is_floating_point() else None for each in results)
        self.second_grad = ([data.normal(*each.shape) for each in self.floats],)
        self.forward = gw.fuse(lambda floats, others: function(floats, others))
        self.first = gw.vjp(self.forward, "floats")
        self.second = gw.vjp(self.first, ("floats", "grad"), grad_name="second_grad")

    def autograd(self):
        """Both derivatives by PyTorch, in float64."""
        floats = [each.requires_grad_() for each in as_float64(self.floats)]
        results = self._function(floats, as_float64(self.others), lambda h: h)
        pairs = [(y, torch.tensor(g).double()) for y, g in zip(results, self.grad, strict=True) if g is not None]
        given = [g.requires_grad_() for _, g in pairs]
        first = _gradients(pairs, floats)
        second = _gradients(zip(first, as_float64(leaves(self.second_grad)), strict=True), [*floats, *given])
        return ([each.detach().numpy() for each in found] for found in (first, second))


def _gradients(pairs, inputs):
    total = sum((y * g).sum() for y, g in pairs) + 0 * inputs[0].sum()
    return torch.autograd.grad(total, inputs, create_graph=True, materialize_grads=True)
