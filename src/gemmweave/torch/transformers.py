"""The experts of transformers' models. After this import, a model takes `experts_implementation="gemmweave"`."""

from collections.abc import Mapping
from typing import Any

import torch
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

import gemmweave as gw
from gemmweave.frontend.guards import Access, Watcher
from gemmweave.kernels.planning.options import Options

_FLAGS = {"is_transposed": False, "has_gate": True, "has_bias": False, "is_concatenated": True}
_FLAGS |= {"has_post_expert_norm": False}  # with their defaults, since older releases lack some


def register(name: str = "gemmweave", **options: Any) -> None:
    """Offers an implementation of this name, whose fused functions have these options of `gw.fuse`."""
    options = {"recompute": "activations"} | options  # as in the back end, since all layers save at once
    Options().changed(**options)
    attribute = f"_fused_{name}_{id(options)}"

    @torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
    def prepare(module: Any) -> None:
        if attribute not in vars(module):
            vars(module)[attribute] = gw.fuse(_Layer(module).experts, **options)

    def experts(module: Any, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
        prepare(module)
        arrays = dict(module.named_parameters()) | dict(module.named_buffers())
        return getattr(module, attribute)(hidden_states, top_k_index, top_k_weights, arrays)

    ALL_EXPERTS_FUNCTIONS.register(name, experts)


class _Layer:
    def __init__(self, module: Any) -> None:
        self.module = module

    def experts(self, x: Any, ids: Any, weights: Any, arrays: Mapping[str, Any]) -> Any:
        """The layer's own gate and norm are traced, under the watch that guards what they read."""
        watcher = x.recorder.watcher
        layer = _with_traced_arrays(self.module, arrays, watcher)
        flags = {name: watcher.read(Access.CALL, vars(layer).get, (name, usual)) for name, usual in _FLAGS.items()}
        by = gw.route(ids, experts=len(layer.down_proj))
        dtype = layer.down_proj.dtype if layer.down_proj.node.dtype.size == 2 else x.recorder.autocast() or x.dtype

        def projected(rows: Any, name: str) -> Any:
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


def _with_traced_arrays(module: Any, arrays: Mapping[str, Any], watcher: Watcher) -> Any:
    """A twin of the module with these parameters and buffers. It shares all else, so guards see a later change."""
    members = {name: each for name, each in arrays.items() if "." not in name}
    for child in {name.partition(".")[0] for name in arrays} - members.keys():
        own = {name.partition(".")[2]: each for name, each in arrays.items() if name.startswith(f"{child}.")}
        members[child] = _with_traced_arrays(watcher.read(Access.ITEM, module._modules, child), own, watcher)
    kind = type(module)
    twin: Any = object.__new__(type(kind.__name__, (kind,), members | {"__module__": kind.__module__}))
    object.__setattr__(twin, "__dict__", vars(module))
    return twin


register()
