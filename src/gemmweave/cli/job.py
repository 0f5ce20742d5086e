"""A program named on the command line, with the arguments to call it on."""

import runpy
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np

from gemmweave.api.arguments import Value
from gemmweave.api.compiled import Compiled
from gemmweave.api.fused import Fused
from gemmweave.api.traces import Traces
from gemmweave.errors import ArgumentError, Error, suggest
from gemmweave.frontend.config import read_config
from gemmweave.frontend.recorder import Caller
from gemmweave.frontend.signature import Signature, leaves
from gemmweave.frontend.trace import Trace
from gemmweave.ir.graph import Graph
from gemmweave.ir.meaning import view_of
from gemmweave.ir.spec import Spec
from gemmweave.kernels.planning.options import Options
from gemmweave.runtime.geometry import Geometry, fold, output_specs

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

    @cached_property
    def graph(self) -> Graph:
        return self._apply(self.function._graph)

    @property
    def arrays(self) -> dict[str, Any]:
        return {name: value for name, value in self.arguments.items() if hasattr(value, "shape")}

    @cached_property
    def geometry(self) -> Geometry:
        """The job's rows and batches. Its strides mean nothing, since it takes every array to be packed."""
        specs = [Spec(each.shape, each.dtype) if hasattr(each, "shape") else each for each in self.arguments.values()]
        return fold(self.graph, specs, output_specs(self.graph, specs))

    @property
    def total_rows(self) -> int:
        return self.geometry.rows * self.geometry.batches * len(self.geometry.launches)

    @property
    def flops(self) -> int:
        return 2 * self.total_rows * sum(matmul.width * matmul.weight.width for matmul in self.graph.matmuls)

    @cached_property
    def row_axes(self) -> dict[str, int]:
        return {argument.name: axis for argument, axis in self.graph.row_axes.items()}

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
        job = self.rows(0, count)
        for ends in self.graph.ends:
            if isinstance(given := job.arguments[ends.argument.name], np.ndarray):
                clipped = given.copy("K")
                np.minimum(view_of(ends, given), count, out=view_of(ends, clipped))
                job = job.given({ends.argument.name: clipped})
        return job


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
