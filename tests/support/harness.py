"""Runs a program's kernels on poisoned, guarded outputs, and judges every element."""

from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import gemmweave as gw
from gemmweave.emulator import emulator
from gemmweave.frontend.signature import leaves
from gemmweave.ir import ops
from gemmweave.ir.dtypes import as_dtype
from gemmweave.ir.nodes import Apply
from gemmweave.ir.tolerance import judge
from gemmweave.runtime import cuda
from gemmweave.runtime.buffers import Buffer
from gemmweave.runtime.device import Target
from gemmweave.runtime.geometry import fold
from gemmweave.target.architectures import GPUS

POISON = 0xFF  # NaN in every type
GUARD = 64  # elements before and after every array

# Each instruction family with each copy kind that it has.
PATHS = [
    pytest.param({"arch": arch, "copy": copy}, id=f"{arch}-{copy}")
    for arch, copies in {
        "sm_90": ("tma", "cp_async", "sync"),
        "sm_80": ("cp_async", "sync"),
        "sm_75": ("sync",),
    }.items()
    for copy in copies
]
ARCHS = ["sm_90", "sm_80", "sm_75"]
FUSED = {"cuts": []}  # one kernel, even where the planner would cut for so few rows
OPERATIONS = {name: row for name, row in vars(ops).items() if isinstance(row, ops.Op)}


def packaged(package, pattern):
    """A file that an installed package brings, or None."""
    found = find_spec(package)
    roots = found.submodule_search_locations if found else ()
    return next((path for root in roots for path in Path(root).glob(pattern)), None)


def capturing(torch, graph, **options):
    """Once a test has used JAX, a thread of XLA's polls its streams. That would spoil a capture in the global mode."""
    return torch.cuda.graph(graph, capture_error_mode="thread_local", **options)


def wide(array):
    return array.astype(np.float64)


def assert_same(got, wanted):
    """On small integers nothing rounds, so results are exact."""
    assert got.shape == wanted.shape
    np.testing.assert_array_equal(wide(got), wanted)


class Data:
    """Seeded arrays."""

    def __init__(self, seed=0, dtype="fp16"):
        self.random, self.dtype = np.random.default_rng(seed), dtype

    def normal(self, *shape, dtype=None, scale=1.0):
        return as_dtype(dtype or self.dtype).round(self.random.standard_normal(shape) * scale)

    def weight(self, *shape, dtype=None):
        return self.normal(*shape, dtype=dtype, scale=max(shape[-1], 1) ** -0.5)

    def integers(self, *shape, dtype=None, density=1.0):
        """So small that fp32 sums of them are exact in any order."""
        values = self.random.integers(-2, 3, shape) * (self.random.random(shape) < density)
        return as_dtype(dtype or self.dtype).round(np.asarray(values, np.float32))


def laid_out(array, order="row", pad=0, shift=0, step=1):
    """The same values inside poison: `pad` elements after each line, `shift` before the first, `step` apart."""
    if order == "col" and array.ndim > 1:
        return laid_out(array.mT, "row", pad, shift, step).mT
    shape = array.shape or (1,)
    wide = (*shape[:-1], shape[-1] * step + pad)
    count = int(np.prod(wide))
    buffer = np.full((count + 2 * GUARD + shift) * array.itemsize, POISON, np.uint8).view(array.dtype)
    view = buffer[GUARD + shift :][:count].reshape(wide)[..., : shape[-1] * step : step]
    view = view if array.ndim else view.reshape(())
    view[...] = array
    return view


def poisoned(shape, dtype, **layout):
    view = laid_out(np.zeros(shape, dtype), **layout)
    _bits(view)[...] = np.iinfo(_bits(view).dtype).max
    return view


def _bits(array):
    return array.view(f"u{array.itemsize}")


def _root(array):
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def _bytes(array):
    return _root(array).reshape(-1, order="A").view(np.uint8)


def as_tuple(results):
    return tuple(results) if isinstance(results, tuple | list) else (results,)


def graph_of(fused, *args, **kwargs):
    """The lowered graph that these arguments select."""
    return fused._traces.choose(fused._read(args, kwargs)).graph


def problem_of(fused, *args):
    """What the planner is given for these arguments. Nothing is compiled."""
    values = fused._read(args, {})
    graph, outputs = fused._traces.choose(values)
    geometry = fold(graph, values, outputs)
    layouts = geometry.layouts([getattr(each, "address", 0) for each in (*values, *outputs)])
    return fused._kernels.executable(graph, layouts, Target()).problem(geometry)


def operations_missing_from(functions):
    """The rows of the table that none of these elementwise functions uses."""
    fused, square = gw.fuse(lambda x, w: tuple(each(x @ w.T) for each in functions)), gw.Spec((8, 8), "fp16")
    used = {node.op for node in graph_of(fused, square, square).nodes if isinstance(node, Apply)}
    return [name for name, row in OPERATIONS.items() if row not in used]


class Bench:
    def __init__(self, device):
        self.device, self.defaults = device, {}

    def fuse(self, program, **options):
        if self.device == "gpu" and not cuda.card(0).runs(GPUS[options.get("arch", "sm_90")]):
            pytest.skip(f"{cuda.card(0).name} cannot run this plan")
        function = program._function if isinstance(program, gw.Fused) else program
        return gw.fuse(function, **self.defaults | options, device="emulator" if self.device == "emulator" else "auto")

    def check(self, program, *args, keywords=None, exact=False, out=None, out_layout=None, **options):
        """Returns the results. `exact` demands NumPy's very values, for inputs whose sums are exact."""
        if keywords:  # they become the last argument, and nested results one tuple
            function, args = program._function, (*args, keywords)
            program = lambda *args: tuple(filter(_is_given, leaves(function(*args[:-1], **args[-1]))))  # noqa: E731
            program.__name__ = function.__name__
        fused = self.fuse(program, **options)
        meaning = gw.fuse(fused._function, tf32=fused._options.tf32)
        if meaning._traces.find(meaning._read(args, {})).phases:
            return self._check_phases(fused, meaning, args, exact)
        return self._check(fused, meaning, args, exact, out, out_layout)

    def _check_phases(self, fused, meaning, args, exact):
        """Judges each phase on what the earlier ones gave. The whole program must then give those very bits."""
        ours, theirs = (each._phases_of(each._traces.find(each._read(args, {}))) for each in (fused, meaning))
        slots = dict(enumerate(fused._signature.flatten(args, {})))
        for phase, twin in zip(ours._phases, theirs._phases, strict=True):
            results = self._check(phase.function, twin.function, phase.function.inputs(slots), exact)
            slots.update(zip(phase.targets, as_tuple(results), strict=True))
        outs = tuple(poisoned(slots[slot].shape, slots[slot].dtype) for slot in ours._returned)
        self.run(fused, args, outs)
        for got, slot in zip(outs, ours._returned, strict=True):
            np.testing.assert_array_equal(wide(got), wide(slots[slot]))
        return outs if len(outs) > 1 else outs[0]

    def _check(self, fused, meaning, args, exact, out=None, out_layout=None):
        expected = as_tuple(meaning(*args))
        flat = meaning._signature.flatten(args, {})
        originals = [np.array(each) if isinstance(each, np.ndarray) else each for each in flat]
        outs = (
            as_tuple(out)
            if out is not None
            else tuple(poisoned(each.shape, each.dtype, **out_layout or {}) for each in expected)
        )
        before = [_bytes(each).copy() for each in outs]

        for completion in ("late", "early") if self.device == "emulator" else ("real",):
            for each, content in zip(outs, before, strict=True):
                _bytes(each)[:] = content
            self.run(fused, args, outs, completion)
            verdict = judge(graph_of(meaning, *args), originals, outs, fused._options.precision)
            assert verdict.mismatches == 0, f"{verdict} with {completion} completion"
            for got, wanted in zip(outs, expected, strict=True) if exact else ():
                np.testing.assert_array_equal(got.astype(np.float32), wanted.astype(np.float32))
            _check_guards(outs, before)
        return outs if len(outs) > 1 else outs[0]

    def run(self, fused, args, outs, completion="late"):
        if self.device == "emulator":
            emulator().completion = completion
        if self.device != "gpu":
            fused(*args, out=outs)
            return
        mirrors = {}

        def mirror(array):
            """The same view of a copy of the whole buffer, so that alignment and overlaps carry over."""
            if not isinstance(array, np.ndarray):
                return array
            root = _root(array)
            if id(root) not in mirrors:
                mirrors[id(root)] = Buffer.upload(cuda.cuda_device(0), _bytes(root).view(as_dtype("e4m3").numpy))
            strides = tuple(stride // array.itemsize for stride in array.strides)
            offset = array.ctypes.data - root.ctypes.data
            return replace(
                mirrors[id(root)],
                offset=offset,
                shape=array.shape,
                strides=strides,
                dtype=as_dtype(array.dtype),
            )

        given, _ = fused._signature.unflatten(list(map(mirror, fused._signature.flatten(args, {}))))
        fused(*given, out=tuple(map(mirror, outs)))
        for each in outs:
            _bytes(each)[:] = mirrors[id(_root(each))].download().view(np.uint8)


def _is_given(value):
    return value is not None


def _check_guards(outs, before):
    results = [np.array(each) for each in outs]
    after = [_bytes(each).copy() for each in outs]
    for each, content in zip(outs, before, strict=True):
        _bytes(each)[:] = content
    for each, result in zip(outs, results, strict=True):
        _bits(each)[...] = _bits(result)
    for each, content in zip(outs, after, strict=True):
        assert np.array_equal(_bytes(each), content), "memory around an output was written"
