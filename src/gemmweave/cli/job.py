"""A program named on the command line, with the arguments to call it on."""

import runpy
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np

from gemmweave.api.arguments import Value, read_arguments
from gemmweave.api.compiled import Compiled
from gemmweave.api.fused import Fused
from gemmweave.api.phases import Call
from gemmweave.api.traces import Traces
from gemmweave.errors import ArgumentError, Error, suggest
from gemmweave.frontend.config import read_config
from gemmweave.frontend.recorder import Caller
from gemmweave.frontend.signature import Signature, leaves
from gemmweave.frontend.trace import Trace
from gemmweave.ir.meaning import view_of
from gemmweave.ir.spec import Spec
from gemmweave.kernels.planning.options import Options
from gemmweave.runtime.geometry import Geometry, fold
from gemmweave.transforms.sizes import axes_of_m

T = TypeVar("T")


class _InOneDialect(Traces):
    """A job makes its own arrays. Their library must not change what a method such as `.transpose(0, 1)` means."""

    def __init__(self, signature: Signature, dialect: str) -> None:
        super().__init__(signature)
        self._caller = Caller(dialect=dialect)

    def find(self, values: Sequence[Value], caller: Caller | None = None) -> Trace:
        return super().find(values, self._caller)


@dataclass(frozen=True)
class Job:
    """A fused function and its arguments."""

    function: Fused
    arguments: Mapping[str, Any]  # every one, in order: Specs or arrays, and numbers
    dialect: str = ""  # of the arrays that the program was compiled for

    def __call__(self, **keywords: Any) -> tuple[Any, ...]:
        return tuple(each for each in leaves(self._apply(self.function, **keywords)) if each is not None)

    def compile(self) -> Compiled:
        return self._apply(self.function.compile)

    def on(self, device: str) -> Self:
        return self.with_options(device=device)

    def with_options(self, **changes: Any) -> Self:
        function = self.function._with_options(**changes)
        function._traces = _InOneDialect(function._signature, self.dialect)
        return replace(self, function=function)

    def given(self, arguments: Mapping[str, Any]) -> Self:
        return replace(self, arguments={**self.arguments, **arguments})

    def _apply(self, method: Callable[..., T], **keywords: Any) -> T:
        args, kwargs = self.function._signature.unflatten(list(self.arguments.values()))
        return method(*args, **kwargs, **keywords)

    def by_phase(self, run: Callable[["Job"], Sequence[Any]]) -> Sequence[Any]:
        """The results, where `run` gives those of a job of one phase."""
        if not self.trace.phases:
            return run(self)

        def run_phase(function: Fused, inputs: list[Any]) -> Sequence[Any]:
            return run(Job(function, {str(slot): each for slot, each in enumerate(inputs)}))

        return self.function._phases_of(self.trace).run_by(run_phase, list(self.arguments.values()))

    @cached_property
    def _values(self) -> list[Value]:
        return read_arguments(self.function._signature, list(self.arguments.values()))

    @cached_property
    def trace(self) -> Trace:
        return self.function._traces.find(self._values)

    @cached_property
    def calls(self) -> list[Call]:
        return self.function._calls(self.trace, self._values)

    @property
    def arrays(self) -> dict[str, Any]:
        return {name: value for name, value in self.arguments.items() if hasattr(value, "shape")}

    @cached_property
    def geometries(self) -> list[Geometry]:
        """Each phase's rows and batches. Their strides mean nothing, since every array is taken to be packed."""

        def packed(values: Sequence[Any]) -> list[Any]:
            return [Spec(each.shape, each.dtype) if hasattr(each, "shape") else each for each in values]

        return [fold(call.graph, packed(call.values), call.outs) for call in self.calls]

    @property
    def total_rows(self) -> int:
        """The rows of all batches, in the phase that has most of those that follow M."""
        pairs = zip(self.calls, self.geometries, strict=True)
        return max((_all_rows(geometry) for call, geometry in pairs if call.rows_per_m), default=0)

    @property
    def flops(self) -> int:
        total = 0
        for call, geometry in zip(self.calls, self.geometries, strict=True):
            per_row = sum(matmul.width * matmul.weight.width for matmul in call.graph.matmuls)
            per_row += sum(each.height * each.cols for each in call.graph.outer_sums)
            total += 2 * call.chunks * _all_rows(geometry) * per_row
        return total

    @cached_property
    def row_axes(self) -> dict[str, int]:
        axes = axes_of_m(self.trace.graph) if self.trace.phases else self.calls[0].graph.row_axes.items()
        names = list(self.arguments)
        return {names[argument.index]: axis for argument, axis in axes}

    @property
    def m(self) -> int:
        return max((int(self.arguments[name].shape[axis]) for name, axis in self.row_axes.items()), default=1)

    def rows(self, start: int, stop: int) -> Self:
        """The same job on some of its rows. Specs can also grow this way."""
        cut = {}
        for name, axis in self.row_axes.items():
            value = self.arguments[name]
            if isinstance(value, Spec):
                cut[name] = replace(value, shape=(*value.shape[:axis], stop - start, *value.shape[axis + 1 :]))
            elif value.shape[axis] > 1:
                cut[name] = value[(*[slice(None)] * axis, slice(start, stop))]
        return self.given(cut)

    def first_rows(self, count: int) -> Self:
        """The same job on its first rows. The groups that reach beyond them end there."""
        job, names = self.rows(0, count), dict(enumerate(self.arguments))
        for ends in (each for call in self.calls for each in call.graph.ends):
            name = names.get(ends.argument.index)  # a route's ends are a temporary, and follow by themselves
            if name and isinstance(given := job.arguments[name], np.ndarray):
                clipped = given.copy("K")
                np.minimum(view_of(ends, given), count, out=view_of(ends, clipped))
                job = job.given({name: clipped})
        return job


def _all_rows(geometry: Geometry) -> int:
    return geometry.rows * geometry.batches * len(geometry.launches)


def load_job(program: str, m: int | None, batch: int | None, **given: str | bool | None) -> Job:
    """`program` is a config's path or `file.py:name`. `given` has options of `gw.fuse`, or None for each default."""
    changes = {name: value for name, value in given.items() if value is not None}
    options = Options().changed(**changes)  # a bad option is reported before the program is read
    file, _, name = program.rpartition(":")
    if program.endswith(".py"):
        raise ArgumentError(f"{program} names no program; write {program}:name, where name is the result of compile()")
    if not file.endswith(".py"):
        chain = read_config(program)
        keywords = {name: default for layer in chain.layers for name, default in layer.keywords}
        return Job(Fused(chain.function(), options), {**chain.specs(m, batch), **keywords})

    if batch is not None:
        raise ArgumentError(f"--batch applies to configs; give {name}'s arguments their batch axis in {file}")
    compiled = _compiled_in(file, name)
    arguments = dict(zip(compiled._function._signature.names(compiled._arguments), compiled._arguments, strict=True))
    job = Job(compiled._function, arguments, compiled._caller.dialect).with_options(**changes)
    if m is not None and not job.row_axes:
        raise ArgumentError(f"--m cannot change {name}, which slices its rows or reads their number")
    return job if m is None else job.rows(0, m)


def _compiled_in(file: str, name: str) -> Compiled:
    if not Path(file).is_file():
        raise ArgumentError(f"{file}: there is no such file")
    sys.path.insert(0, str(Path(file).resolve().parent))  # as `python file.py` does, so it finds its neighbours
    try:
        found = {key: value for key, value in runpy.run_path(file).items() if isinstance(value, Compiled)}
    except Error:
        raise
    except Exception as error:
        raise ArgumentError(f"{file} raised {type(error).__name__}: {error}") from error
    if name not in found:
        advice = suggest(name, found) if found else f"add a line such as `{name} = function.compile(gw.Spec(...), ...)`"
        raise ArgumentError(f"{file} has no result of compile() named {name!r}; {advice}")
    return found[name]
