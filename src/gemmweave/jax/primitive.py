"""The JAX primitive that stands for a fused function. Its one parameter is the traced program, as text.

`jax.custom_vjp` would not do. Under `vmap` it maps the backward pass, which makes a weight's gradient for each example
and only then adds them up. A primitive of our own becomes the batched program first, and is differentiated as that.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, NoReturn

import jax
from jax import numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import NamedSharding, PartitionSpec

from gemmweave.api.arguments import read_arguments
from gemmweave.api.fused import Fused
from gemmweave.api.stored import RECENT_PROGRAMS, store, stored_function
from gemmweave.api.training import Pass, Saved, Step
from gemmweave.errors import ArgumentError, Error
from gemmweave.frontend.recorder import Caller
from gemmweave.frontend.trace import Given, Trace
from gemmweave.ir.dtypes import as_dtype
from gemmweave.ir.spec import Spec
from gemmweave.jax import ffi
from gemmweave.runtime.libraries import library_of
from gemmweave.transforms.batching import batched

fused_p = Primitive("gemmweave")
linear_p = Primitive("gemmweave_linear")  # from the arguments' tangents to the results'. Only its transpose can run
fused_p.multiple_results = linear_p.multiple_results = True


def record(function: Fused, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Makes a call among whose arguments is a tracer."""
    if kwargs["out"] is not None:
        raise ArgumentError("out= cannot be written inside jit, grad or vmap; leave it away and use the result")
    signature = function._signature
    given = signature.flatten(args, {name: value for name, value in kwargs.items() if name != "out"})
    given = list(map(_as_array, given, signature.names(given)))
    values = read_arguments(signature, list(map(_spec_of, given, signature.names(given))))
    trace = function._traces.find(values, Caller(dialect="numpy"))
    function._outputs(values, trace)  # which raises what the call would, with the user's own names
    # A number becomes an array, as it does in `jit`'s own arguments, so that XLA compiles no program for each value.
    numbers = [slot for slot, each in enumerate(values) if isinstance(each, Given)]
    slots = [jnp.float32(values[slot]) if slot in numbers else each for slot, each in enumerate(given)]
    return trace.returned(_bind(store(function, trace, numbers), slots))


def _as_array(value: Any, name: str) -> Any:
    if not (library := library_of(value)):
        return value
    if library.name not in ("JAX", "NumPy"):
        raise ArgumentError(f"{name} comes from {library.name}, and JAX is tracing; convert it with jnp.from_dlpack")
    array = jnp.asarray(value)
    return array.astype(jnp.float32) if array.weak_type and array.dtype == jnp.float64 else array  # a Python float


def _spec_of(value: Any, name: str) -> Any:
    return Spec(value.shape, as_dtype(value.dtype, name)) if library_of(value) else value


def _bind(text: str, slots: Any) -> list[Any]:
    """Inside `shard_map` all arrays must vary over the same devices. JAX then sums a shared weight's gradients."""
    arrays = [slots[slot] for slot in stored_function(text).arrays]
    axes = frozenset().union(*(jax.typeof(each).manual_axis_type.varying for each in arrays))
    for place, each in enumerate(arrays):
        if missing := axes - jax.typeof(each).manual_axis_type.varying:
            arrays[place] = jax.lax.pcast(each, tuple(missing), to="varying")
    return list(fused_p.bind(*arrays, text=text))


def _describe(*avals: Any, text: str) -> list[Any]:
    whole, varying = NamedSharding(avals[0].sharding.mesh, PartitionSpec()), avals[0].manual_axis_type
    types = ffi.result_types(text, avals)
    return [jax.core.ShapedArray(each.shape, each.dtype, sharding=whole, manual_axis_type=varying) for each in types]


def _lowered(platform: str, *arrays: Any, text: str) -> Any:
    return ffi.call(text, arrays, platform)


@lru_cache(RECENT_PROGRAMS)
def _jitted(text: str) -> Any:
    return jax.jit(partial(fused_p.bind, text=text))


fused_p.def_abstract_eval(_describe)
fused_p.def_impl(lambda *arrays, text: _jitted(text)(*arrays))
for _platform in ("cpu", "cuda"):
    mlir.register_lowering(fused_p, mlir.lower_fun(partial(_lowered, _platform)), platform=_platform)


# vmap.


def _mapped(arrays: Sequence[Any], axes: Sequence[int | None], *, text: str) -> tuple[Sequence[Any], list[int | None]]:
    arrays = [each if axis is None else jnp.moveaxis(each, axis, 0) for each, axis in zip(arrays, axes, strict=True)]
    program, places = stored_function(text), [place for place, axis in enumerate(axes) if axis is not None]
    with suppress(Error):
        whole = store(program, _batched(text, tuple(program.arrays[place] for place in places)))
        results = fused_p.bind(*arrays, text=whole)
        ranks = (len(each.value.shape) for each in program.graph.outputs)
        return results, [0 if each.ndim > rank else None for each, rank in zip(results, ranks, strict=True)]

    def one(mapped: Mapping[int, Any]) -> Any:
        return fused_p.bind(*(mapped.get(place, each) for place, each in enumerate(arrays)), text=text)

    # Such as a weight's gradient for each example, which no one program makes.
    results = jax.lax.map(one, {place: arrays[place] for place in places})
    return results, [0] * len(results)


@lru_cache(RECENT_PROGRAMS)
def _batched(text: str, slots: tuple[int, ...]) -> Trace:
    program = stored_function(text)
    graph, old = batched(program.graph, slots), program.trace
    return Trace.of(graph, program.slot_count, is_gradient=old.is_gradient, written=old.written and graph)


batching.primitive_batchers[fused_p] = _mapped


# grad.


def _run(one_pass: Pass, slots: Any) -> list[Any]:
    results = _bind(store(one_pass.function, one_pass.function.trace), slots)
    return [*results, *(slots[slot] for slot in one_pass.passed_on)]


def _linearized(arrays: Sequence[Any], tangents: Sequence[Any], *, text: str) -> tuple[list[Any], list[Any]]:
    """Runs the forward pass, which saves. The backward pass is the transpose of what gives the results' tangents."""
    program = stored_function(text)
    given = {slot: each for slot, each in zip(program.arrays, tangents, strict=True) if not isinstance(each, ad.Zero)}
    step = program._step(program.trace, tuple(given), ffi.argument_specs(text, arrays))
    slots = program.arguments(arrays, [])
    made = _run(step.forward, slots)
    results = made[: len(step.differentiable)]
    kept = {slot: slots[slot] for slot in step.needed_later}
    kept |= {slot: made[place] for slot, place in enumerate(step.forward.targets, step.count + len(results))}
    typed = [(jax.typeof(each).to_tangent_aval(), has) for each, has in zip(results, step.differentiable, strict=True)]
    types = tuple(each for each, has in typed if has)
    found = iter(linear_p.bind(*kept.values(), *given.values(), step=step, kept=tuple(kept), types=types))
    return results, [next(found) if has else ad.Zero(each) for each, has in typed]


def _transposed(gradients: Sequence[Any], *arrays: Any, step: Step, kept: tuple[int, ...], types: Any) -> list[Any]:
    places = (place for place, has in enumerate(step.differentiable) if has)
    given = {place: each for place, each in zip(places, gradients, strict=True) if not isinstance(each, ad.Zero)}
    flags = tuple(place in given for place in range(len(step.differentiable)))
    backward = step.backward(flags, step.wanted, Saved.KEEPS)
    slots = dict(zip(kept, arrays, strict=False)) | {step.count + place: each for place, each in given.items()}
    found = dict(zip(backward.targets, _run(backward, slots), strict=True)) if backward else {}
    return [*[None] * len(kept), *map(found.get, step.wanted)]


def _refuse_forward_mode(*_: Any, **__: Any) -> NoReturn:
    raise ArgumentError("a fused function has no forward-mode derivative; use jax.grad, jax.vjp or jax.jacrev")


ad.primitive_jvps[fused_p] = _linearized
ad.primitive_transposes[linear_p] = _transposed
linear_p.def_abstract_eval(lambda *_, types, **__: types)
linear_p.def_impl(_refuse_forward_mode)
mlir.register_lowering(linear_p, _refuse_forward_mode)
batching.primitive_batchers[linear_p] = ad.primitive_jvps[linear_p] = _refuse_forward_mode
