"""The experts of transformers' models, with 16-bit weights or those of an FP8 checkpoint."""

from collections.abc import Collection, Mapping
from typing import Any

from torch._dynamo.comptime import comptime
from transformers.integrations import finegrained_fp8
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

import gemmweave as gw
from gemmweave.frontend.guards import Access, Watcher
from gemmweave.ir.scaling import blocks_in
from gemmweave.kernels.planning.options import Options
from gemmweave.torch.transformers.fp8 import WHOLE, Format, frozen, is_quantized

_FLAGS = {"is_transposed": False, "has_gate": True, "has_bias": False, "is_concatenated": True}
_FLAGS |= {"has_post_expert_norm": False}  # with their defaults, since older releases lack some
_FROZEN_IN_FP8 = ("_proj", "_scale_inv", "_activation_scale")  # the ends of the names of codes and scales
_WEIGHTS = tuple(f"{name}_proj{end}" for name in ("gate_up", "up", "down") for end in ("", "_bias"))
# The starts of the names under which PyTorch's parametrizations and its pruning keep what they make a weight from.
_INGREDIENTS = ("parametrizations.", *(f"{name}_{end}" for name in _WEIGHTS for end in ("orig", "mask")))


def register(name: str = "gemmweave", **options: Any) -> None:
    """Offers an implementation of this name, whose fused functions have these options of `gw.fuse`."""
    if not isinstance(name, str):
        raise gw.ArgumentError(
            f"register got a {type(name).__name__}; give it a name, and then call the model's "
            "set_experts_implementation with that name"
        )
    if name == "eager" or getattr(ALL_EXPERTS_FUNCTIONS.get(name), "__module__", "").startswith("transformers."):
        raise gw.ArgumentError(f"register: {name!r} is one of transformers' own implementations; choose another name")
    options = {"recompute": "activations"} | options  # as in the back end, since all layers save at once
    Options().changed(**options)
    attribute = f"_fused_{name}_{id(options)}"

    def prepare(module: Any) -> None:
        if attribute not in vars(module):
            vars(module)[attribute] = gw.fuse(_Layer(module).experts, **options)

    def prepare_in_dynamo(context: Any) -> None:
        """Dynamo cannot trace `gw.fuse`, and before PyTorch 2.13 it may refuse a module as a constant argument."""
        prepare(context.get_local("module")._i_will_not_complain_if_bc_breaks_VariableTracker().value)

    def experts(module: Any, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
        comptime(prepare_in_dynamo, lambda: prepare(module))
        arrays = _arrays_of(module)
        if is_quantized(arrays["down_proj"]):
            arrays = {name: frozen(each) if name.endswith(_FROZEN_IN_FP8) else each for name, each in arrays.items()}
        return getattr(module, attribute)(hidden_states, top_k_index, top_k_weights, arrays)

    ALL_EXPERTS_FUNCTIONS.register(name, experts)
    if hasattr(finegrained_fp8, "ALL_FP8_EXPERTS_FUNCTIONS"):  # the first releases of transformers 5 lack it
        finegrained_fp8.ALL_FP8_EXPERTS_FUNCTIONS.register(name, experts)


def _arrays_of(module: Any) -> dict[str, Any]:
    """Its parameters and buffers. A weight that is computed, as under LoRA or pruning, is only an attribute."""
    stored = dict(module.named_parameters()) | dict(module.named_buffers())
    arrays = {name: each for name, each in stored.items() if not name.startswith(_INGREDIENTS)}
    computed = {name: getattr(module, name, None) for name in _WEIGHTS if name not in arrays}
    return arrays | {name: each for name, each in computed.items() if each is not None}


class _Layer:
    def __init__(self, module: Any) -> None:
        self.module, weight = module, module.down_proj
        self.format = Format.of(module, weight, type(module).__name__) if is_quantized(weight) else None

    def experts(self, x: Any, ids: Any, weights: Any, arrays: Mapping[str, Any]) -> Any:
        """The layer's own gate and norm are traced, under the watch that guards what they read."""
        watcher = x.recorder.watcher
        layer = _with_traced_arrays(self.module, arrays, watcher)
        flags = {name: watcher.read(Access.CALL, vars(layer).get, (name, usual)) for name, usual in _FLAGS.items()}
        down = arrays["down_proj"]
        by = gw.route(ids, experts=len(down))
        dtype = down.dtype if down.node.dtype.size == 2 else x.recorder.autocast() or x.dtype

        def projected(rows: Any, name: str) -> Any:
            if self.format:
                product = _fp8_product(self.format, rows, arrays, name, flags, by)
            else:
                weight = arrays[name][by]
                product = rows.to(dtype) @ (weight if flags["is_transposed"] else weight.T)
            return product + arrays[f"{name}_bias"][by] if flags["has_bias"] else product

        def own(method: str, *values: Any) -> Any:
            return watcher.run(watcher.read(Access.ATTRIBUTE, layer, method), values, {})

        hidden = projected(by.dispatch(x), "gate_up_proj" if flags["has_gate"] else "up_proj")
        if not flags["is_concatenated"]:  # it then goes through memory
            hidden = hidden.to(dtype)
        rows = projected(own("_apply_gate" if flags["has_gate"] else "act_fn", hidden), "down_proj").to(dtype)
        if flags["has_post_expert_norm"]:
            rows = own("_apply_post_expert_norm", rows, by).to(dtype)
        return by.combine(rows, weights).to(x.dtype)


def _fp8_product(format: Format, rows: Any, arrays: Mapping[str, Any], name: str, flags: Any, by: Any) -> Any:
    codes, scales = arrays[name], arrays[f"{name}_scale_inv"]
    if format.block == WHOLE:
        scales = scales.reshape(len(codes), -1, 1)
    if flags["is_transposed"]:
        codes, scales = codes.mT, scales if format.block == WHOLE else scales.mT
    # Ungated experts have their activations' scale under the gated name.
    x_scale = arrays.get(f"{'down_proj' if name == 'down_proj' else 'gate_up_proj'}_activation_scale")
    if name == "gate_up_proj" and flags["is_concatenated"] and _has_scales_by_halves(format, codes, scales):
        halves = zip(codes.chunk(2, 1), scales.chunk(2, 1), strict=True)
        return gw.concat([format.product(rows, *half, x_scale, by) for half in halves])
    return format.product(rows, codes, scales, x_scale, by)


def _has_scales_by_halves(format: Format, codes: Any, scales: Any) -> bool:
    """Whether the gate's and the up projection's blocks each start at their own first row.

    transformers joins the two matrices of a checkpoint, and their scales likewise. That matters only where the gate
    ends within a block. A checkpoint may also store them joined, with blocks that run across.
    """
    width = codes.shape[1] // 2
    height = format.block[0] or 2 * width
    if width % height == 0 or scales.shape[1] != 2 * blocks_in(width, height):
        return False
    if scales.shape[1] == blocks_in(2 * width, height):
        raise gw.UnsupportedError(
            f"gate_up_proj has two halves of {width} rows, and its {scales.shape[1]} rows of scales may be those of "
            f"each half or of the whole; use experts whose width is a multiple of {height}"
        )
    return True


def _with_traced_arrays(module: Any, arrays: Mapping[str, Any], watcher: Watcher) -> Any:
    """A twin of the module with these parameters and buffers. It shares all else, so guards see a later change."""
    members = {name: each for name, each in arrays.items() if "." not in name}
    for child in {name.partition(".")[0] for name in arrays} - members.keys():
        own = {name.partition(".")[2]: each for name, each in arrays.items() if name.startswith(f"{child}.")}
        members[child] = _with_traced_arrays(watcher.read(Access.ITEM, module._modules, child), own, watcher)
    # Pruning sets its weight anew before each call, and peft its parametrizations. A guard on those would never hold.
    state = _without(vars(module), members, watcher)
    if "parametrizations" in module._modules:
        children = _without(module._modules, ["parametrizations"], watcher)
        state = _without(state, ["_modules"], watcher) | {"_modules": children}
    kind = type(module)
    twin: Any = object.__new__(type(kind.__name__, (kind,), members | {"__module__": kind.__module__}))
    object.__setattr__(twin, "__dict__", state)
    return twin


def _without(entries: dict[str, Any], names: Collection[str], watcher: Watcher) -> dict[str, Any]:
    """The dict itself if it has none of these names, and else a guarded copy of the rest."""
    if entries.keys().isdisjoint(names):
        return entries
    watcher.read(Access.CALL, len, (entries,))
    return {name: watcher.read(Access.ITEM, entries, name) for name in entries if name not in names}
