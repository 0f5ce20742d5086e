"""What each node of Dynamo's graph changes, and which tensors share memory, as PyTorch itself reports it.

The back end works on Dynamo's graph because autograd has not yet split that into a forward and a backward half, so a
whole block can become one differentiable operator. But that graph is not functional, and a function's name does not say
what it changes. So `observe` runs it once more on fake tensors, and reads the schema of each operator that PyTorch
dispatches. Aliases show in the fake tensors' storages.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

# The keys of a node's meta.
_WRITES, _WRITTEN, _DRAWS, _UNSTABLE, _STORAGES, _MATMULS = (
    f"gemmweave_{each}" for each in ("writes", "written", "draws", "unstable", "storages", "matmuls")
)
_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)

# How many matmuls each of PyTorch's operators stands for. Attention's own, and wider convolutions, do not count.
_MATMUL_NAMES = "linear matmul mm bmm mv addmm addmv addbmm baddbmm einsum tensordot _addmm_activation _int_mm"
_MATMUL_NAMES += " _scaled_mm _scaled_mm_v2 _grouped_mm _scaled_grouped_mm _scaled_grouped_mm_v2"
_MATMUL_COUNTS = dict.fromkeys(_MATMUL_NAMES.split(), 1)
_MATMUL_COUNTS |= {"_native_multi_head_attention": 2, "_transformer_encoder_layer_fwd": 4}


def observe(module: Any) -> None:
    """Notes in each node what the functions below tell."""
    observer = _Observer(module)
    inputs = [observer.copy(_value(node)) for node in module.graph.find_nodes(op="placeholder")]
    fresh_symbols_ignored = observer.fake_mode.shape_env.ignore_fresh_unbacked_symbols()
    with _modes_restored(), observer.fake_mode, enable_python_dispatcher(), fresh_symbols_ignored:
        observer.run(*inputs)
    for node in module.graph.nodes:
        node.meta[_UNSTABLE] = any(id(each) in observer.reshaped for each in _tensors(_value(node)))


def example(node: Any) -> Any:
    """The fake tensor that a node gives. None if it gives no tensor, or one whose shape is changed in place later."""
    value = _value(node) if isinstance(node, Node) and not node.meta.get(_UNSTABLE) else None
    return value if isinstance(value, torch.Tensor) else None


def symbol(node: Any) -> Any:
    """The symbolic size or float that a node gives, or None."""
    value = _value(node) if isinstance(node, Node) else None
    return value if isinstance(value, torch.SymInt | torch.SymFloat) else None


def writes(node: Node) -> bool:
    """Whether the node may change a tensor that existed before it."""
    return bool(node.meta.get(_WRITES))


def written(node: Node) -> set[StorageWeakRef]:
    """The memory that the node is known to change."""
    return set(node.meta.get(_WRITTEN, ()))


def matmul_count(node: Node) -> int:
    """The matmuls that PyTorch runs for the node. Those of a checkpoint are counted in its body."""
    if _MATMULS in node.meta:
        return int(node.meta[_MATMULS])
    inner = (each for body in _bodies(node) for each in body.graph.nodes)
    return _MATMUL_COUNTS.get(getattr(node.target, "__name__", node.target), 0) + sum(map(matmul_count, inner))


def matmuls_in(operator: Any, args: Any) -> int:
    name = getattr(operator, "overloadpacket", operator).__name__
    if name in ("convolution", "conv1d", "conv2d", "conv3d"):
        return int(all(type(size) is int and size == 1 for size in args[1].shape[2:]))
    return _MATMUL_COUNTS.get(name, 0)


def checkpointed(node: Node) -> list[Any]:
    """The graph of what the node checkpoints, if it does. It is observed with the graph around it."""
    return _bodies(node) if getattr(node.target, "__name__", "") == "tag_activation_checkpoint" else []


def _bodies(node: Node) -> list[Any]:
    names = (each.target for each in node.all_input_nodes if each.op == "get_attr")
    return [each for name in names if isinstance(each := getattr(node.graph.owning_module, name, None), GraphModule)]


def has_effects(node: Node) -> bool:
    """Whether the node does more than give a value: writes, draws random numbers, or switches a mode like autocast."""
    gives_values = any(isinstance(each, (torch.Tensor, *_SYMBOLS, int, float)) for each in tree_leaves(_value(node)))
    return node.op.startswith("call") and (writes(node) or node.meta.get(_DRAWS) or not gives_values)


def storages(node: Node) -> set[StorageWeakRef]:
    """The memory of all the tensors that the node gives."""
    return set(node.meta.get(_STORAGES, ()))


def _value(node: Node) -> Any:
    return node.meta.get("example_value")


def _tensors(value: Any) -> list[Any]:
    return [each for each in tree_leaves(value) if isinstance(each, torch.Tensor)]


def _storages(value: Any) -> set[StorageWeakRef]:
    return {StorageWeakRef(each.untyped_storage()) for each in _tensors(value) if torch._C._has_storage(each)}


def _metadata(tensor: Any) -> Any:
    dense = tensor.layout is torch.strided and not tensor.is_nested
    place = (tensor.stride(), tensor.storage_offset()) if dense else ()
    return (tensor.shape, tensor.dtype, tensor.requires_grad, place), _storages(tensor)


def _differs(before: Any, tensor: Any) -> bool:
    """Whether the tensor's metadata changed. It compares text, since to compare symbolic sizes would guard them."""
    layout, memory = _metadata(tensor)
    return (str(layout), memory) != (str(before[0]), before[1])


@contextmanager
def _modes_restored() -> Iterator[None]:
    """A graph may leave grad mode or autocast switched."""
    with torch.set_grad_enabled(torch.is_grad_enabled()):
        modes = [(kind, torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda")]
        try:
            yield
        finally:
            for kind, enabled, dtype in modes:
                torch.set_autocast_enabled(kind, enabled)
                torch.set_autocast_dtype(kind, dtype)


class _Schemas(TorchDispatchMode):  # type: ignore[misc]
    """Notes what the operators beneath one node declare."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.written: list[Any] = []
        self.draws, self.matmuls = False, 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if isinstance(operator, torch._ops.OpOverload):
            # SchemaInfo adds the few writes that schemas leave out, such as a batch norm's to its statistics.
            info, names = torch._C._SchemaInfo(operator._schema), (each.name for each in operator._schema.arguments)
            given = dict(zip(names, args, strict=False)) | kwargs
            info.add_argument_values({name: value for name, value in given.items() if isinstance(value, bool)})
            self.written += [value for name, value in given.items() if info.is_mutable(name)]
            self.draws |= torch.Tag.nondeterministic_seeded in operator.tags
            self.matmuls += matmuls_in(operator, args)
        else:
            self.written += [args, kwargs]
        return operator(*args, **kwargs)


class _Observer(Interpreter):  # type: ignore[misc]
    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.fake_mode = detect_fake_mode()
        self.reshaped: set[int] = set()  # the ids of Dynamo's fake tensors whose metadata a node changes

    def copy(self, value: Any) -> Any:
        return tree_map_only(torch.Tensor, self.fake_mode.from_tensor, value)

    def run_node(self, node: Node) -> Any:
        result = self._run(node)
        node.meta[_STORAGES] = _storages(result)
        return result

    def _run(self, node: Node) -> Any:
        if node.op in ("placeholder", "output"):
            return super().run_node(node)
        if node.op == "get_attr":
            return self.copy(super().run_node(node))
        if (node.op, node.target) == ("call_method", "item"):  # which a fake tensor may refuse a second time
            return _value(node)
        if node.op == "call_module" or isinstance(node.target, torch._ops.HigherOrderOperator):
            node.meta[_WRITES] = True  # it has no schema
            for body in checkpointed(node):
                observe(body)
                node.meta[_MATMULS] = 0
            return self.copy(_value(node))

        inputs = {each: _tensors(self.env[each]) for each in node.all_input_nodes}
        before = {each: list(map(_metadata, tensors)) for each, tensors in inputs.items()}
        memory = _storages(list(inputs.values()))
        with _Schemas() as schemas:
            result = super().run_node(node)
        changed = [each for each, tensors in inputs.items() if any(map(_differs, before[each], tensors))]
        self.reshaped |= {id(tensor) for each in changed for tensor in _tensors(_value(each))}
        # A write to a tensor that the node made itself is no effect. One without a storage could be any tensor.
        outside = (not (found := _storages(each)) or found & memory for each in _tensors(schemas.written))
        node.meta[_WRITES], node.meta[_DRAWS] = bool(changed) or any(outside), schemas.draws
        node.meta[_WRITTEN] = _storages(schemas.written) & memory
        node.meta[_MATMULS] = 0 if node.target is torch.nn.functional.scaled_dot_product_attention else schemas.matmuls

        # Numbers and sizes that depend on data would be new symbols here, of which PyTorch knows nothing.
        known = _value(node)
        return self.copy(known) if isinstance(known, _SYMBOLS) or _depends_on_data(known) else result


def _depends_on_data(value: Any) -> bool:
    symbolic = (each for each in tree_leaves(value) if isinstance(each, (torch.Tensor, *_SYMBOLS)))
    return any(map(free_unbacked_symbols, symbolic))
