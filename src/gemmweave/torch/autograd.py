"""A training step of a fused function, as one node of PyTorch's autograd."""

from collections.abc import Sequence
from typing import Any

import torch

from gemmweave.api.training import Saved, Step


class _Fused(torch.autograd.Function):  # type: ignore[misc]
    """It takes the arrays that need a gradient, so that autograd knows them, and all flat arguments as one object."""

    @staticmethod
    def forward(context: Any, step: Step, arguments: Sequence[Any], *_: torch.Tensor) -> tuple[Any, ...]:
        arrays = step.forward(arguments)
        results = arrays[: len(step.differentiable)]
        kept = [slot for slot in step.needed_later if isinstance(arguments[slot], torch.Tensor)]
        context.save_for_backward(*[arguments[slot] for slot in kept], *[arrays[each] for each in step.forward.targets])
        context.step, context.kept = step, kept
        context.numbers = {slot: arguments[slot] for slot in step.needed_later if slot not in kept}
        context.set_materialize_grads(False)
        if not all(step.differentiable):
            context.mark_non_differentiable(
                *(y for y, has in zip(results, step.differentiable, strict=True) if not has)
            )
        return results

    @staticmethod
    def backward(context: Any, *given: Any) -> tuple[Any, ...]:
        step, tensors, kept = context.step, context.saved_tensors, context.kept
        creates_graph = torch.is_grad_enabled()
        is_retained = torch._C._autograd._get_current_graph_task_keep_graph()
        use = Saved.IGNORES if creates_graph else Saved.KEEPS if is_retained else Saved.SPENDS
        backward = step.backward(tuple(each is not None for each in given), _asked_for(context), use)
        slots = context.numbers | dict(zip(kept, tensors, strict=False))
        slots.update(enumerate([*map(packed, given), *tensors[len(kept) :]], step.count))
        found = dict(zip(backward.targets, backward(slots), strict=True)) if backward else {}
        return None, None, *map(found.get, step.wanted)


def packed(gradient: Any) -> Any:
    """Autograd often passes an expanded number or a strided view, which a kernel would gather again for each tile."""
    if gradient is None or gradient.is_contiguous() or (gradient.ndim == 2 and gradient.mT.is_contiguous()):
        return gradient
    return gradient.contiguous()


def _asked_for(context: Any) -> tuple[int, ...]:
    """The arguments whose gradients this run of autograd will use. `grad(y, x)` has none for a weight's."""

    def is_used(node: Any) -> bool:
        try:
            return bool(torch._C._will_engine_execute_node(node))
        except RuntimeError:  # which it raises for a leaf that `grad` was asked for
            return True

    return tuple(
        slot for slot, (node, _) in zip(context.step.wanted, context.next_functions, strict=True) if is_used(node)
    )


def run(step: Step, arguments: Sequence[Any]) -> tuple[Any, ...]:
    """A sum over all rows needs leading axes that two strides can walk, which those of three axes always are."""
    arguments = [each.contiguous() if getattr(each, "ndim", 0) > 3 else each for each in arguments]
    results: tuple[Any, ...] = _Fused.apply(step, arguments, *[arguments[slot] for slot in step.wanted])
    return results
