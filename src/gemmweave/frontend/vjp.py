"""The function that `gw.vjp` fuses. It traces the forward function, and differentiates what that recorded."""

import inspect
import keyword
from collections.abc import Callable, Sequence
from typing import Any

from gemmweave.errors import ArgumentError, ProgramError, suggest
from gemmweave.frontend.grouping import with_groups_checked
from gemmweave.frontend.recorder import Recorder
from gemmweave.frontend.signature import check_result, leaves, mapped
from gemmweave.frontend.tensor import Number, Tensor
from gemmweave.ir.nodes import Cast, Load, Node
from gemmweave.ir.shapes import Dim
from gemmweave.transforms.adjoints import ZERO, expanded
from gemmweave.transforms.arguments import specializing
from gemmweave.transforms.gradient import NO_GRAD_REFUSAL, check_differentiable, fixed_axes, gradients, prepared
from gemmweave.transforms.rewrite import rewrite_nodes

Kind = inspect.Parameter


class VectorJacobianProduct:
    """Takes the forward function's arguments, and the gradients of its results by the keyword `grad_name`."""

    def __init__(self, forward: Callable[..., Any], wrt: str | Sequence[str], grad_name: str) -> None:
        name, signature = getattr(forward, "__name__", "program"), inspect.signature(forward)
        names = (wrt,) if isinstance(wrt, str) else tuple(wrt) if isinstance(wrt, tuple | list) else ()
        if not (names and all(isinstance(each, str) for each in names)):
            shown = mapped(wrt, lambda each: "<array>" if hasattr(each, "shape") else each)
            raise ArgumentError(
                f"gw.vjp: wrt is {shown!r}; give the name of a parameter of {name}, or a tuple of them. The arrays go "
                "to the function that gw.vjp returns"
            )
        for each in (each for each in names if each not in signature.parameters):
            raise ArgumentError(
                f"gw.vjp: {name} has no parameter {each!r}; {suggest(each, list(signature.parameters))}"
            )
        if not (isinstance(grad_name, str) and grad_name.isidentifier()) or keyword.iskeyword(grad_name):
            raise ArgumentError(f"gw.vjp: grad_name is {grad_name!r}; give a name that a parameter may have")
        if grad_name in (*signature.parameters, "out"):
            raise ArgumentError(f"gw.vjp: {name} takes `{grad_name}` already; choose another name with grad_name")
        self.forward, self.wrt, self.grad_name, self.__name__ = forward, names, grad_name, f"{name}_vjp"
        parameters = [*signature.parameters.values(), Kind(grad_name, Kind.KEYWORD_ONLY)]
        self.__signature__ = inspect.Signature(parameters)

    def __call__(self, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        bound = self.__signature__.bind(*args, **kwargs)
        bound.apply_defaults()
        given, wanted = bound.arguments.pop(self.grad_name), tuple(bound.arguments[name] for name in self.wrt)
        arrays = [each for each in leaves(wanted) if _is_array(each)]
        for name in (name for name in self.wrt if not any(map(_is_array, leaves(bound.arguments[name])))):
            raise ArgumentError(f"gw.vjp: `{name}` holds no array; for a number's gradient, pass it as an array")
        recorder, originals = arrays[0].recorder, [each.made for each in arrays]
        results = recorder.watcher.run(self.forward, bound.args, bound.kwargs)
        check_result(self.__name__.removesuffix("_vjp"), results)
        if recorder.stops_gradients:
            raise ProgramError(NO_GRAD_REFUSAL)
        found = iter(_gradients(recorder, self._paired(results, given), originals))
        return tuple(mapped(wanted, lambda each: Tensor(recorder, next(found)) if _is_array(each) else None))

    def _paired(self, results: Any, given: Any) -> list[tuple[Tensor, Tensor]]:
        """Each result that has a gradient, with that gradient."""
        if given is None or results is None:
            return []
        if isinstance(results, Tensor):
            if not (_is_array(given) or (type(given) is Number and not results.node.shape)):
                found = "a number" if type(given) is Number else repr(given)
                raise ArgumentError(
                    f"`{self.grad_name}` has {found} for the result `{results}`; give an array of its shape, or None"
                )
            shape, own = (each.recorder.shape_now(each.node) for each in (results, given))
            if shape != own:
                raise ArgumentError(
                    f"`{given}` has shape {own}, and the result `{results}` has {shape}; they must match"
                )
            return [(results, given)]
        if _is_array(given) and len(results) == 1 and not isinstance(results, dict):
            given = (given,)
        keys = list(results) if isinstance(results, dict) else range(len(results))
        is_alike = isinstance(given, dict if isinstance(results, dict) else tuple | list) and len(given) == len(keys)
        if not is_alike or (isinstance(given, dict) and given.keys() != results.keys()):
            raise ArgumentError(f"`{self.grad_name}` must be nested like the {len(keys)} results, with None for any")
        return [pair for key in keys for pair in self._paired(results[key], given[key])]


def _is_array(value: Any) -> bool:
    return issubclass(type(value), Tensor) and not issubclass(type(value), Number)


def _gradients(recorder: Recorder, pairs: Sequence[tuple[Tensor, Tensor]], originals: Sequence[Node]) -> list[Node]:
    """The gradient of each of these whole arguments, in its type."""
    values, given = [result.node for result, _ in pairs], [gradient.node for _, gradient in pairs]
    values = values if recorder.takes_gradient else with_groups_checked(values, recorder)
    recorder.takes_gradient = True
    recorder.read_axes |= fixed_axes([*values, *originals], recorder.shapes, known=recorder.read_axes)
    for value, gradient in zip(values, given, strict=True):
        for size, own in zip(value.shape, gradient.shape, strict=True):
            if not isinstance(size, Dim) or size.sources <= recorder.read_axes:
                recorder.read_size(own)

    fixed = rewrite_nodes([*values, *given, *originals], specializing(recorder.read_axes, recorder.shapes))
    loads = [each for each in map(fixed.get, originals) if isinstance(each, Load)]
    for load in loads:
        check_differentiable(load.argument)
    values, given = prepared([fixed[each] for each in values]), [fixed[each] for each in given]
    found = gradients(values, given, [load.argument for load in loads])
    return [Cast(each or expanded(ZERO, load), load.dtype) for each, load in zip(found, loads, strict=True)]
