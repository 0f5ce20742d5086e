"""Puts a project together: what all targets share, and the files of its own."""

import re
from pathlib import Path
from typing import Any

from gemmweave.errors import ArgumentError, suggest
from gemmweave.export.catalog import Request
from gemmweave.export.cuda import architectures, cuda_files
from gemmweave.export.example44 import example44_context
from gemmweave.export.folder import write_folder
from gemmweave.export.interface import Interface
from gemmweave.export.phases import PhasedInterface
from gemmweave.export.program import Statements, check_exportable, has_block_scales
from gemmweave.export.rendering import render_folder
from gemmweave.export.subject import Subject
from gemmweave.ir.graph import Graph
from gemmweave.kernels.codegen.names import comment, identifier
from gemmweave.kernels.codegen.outline import Outline
from gemmweave.target.architectures import GPUS

NUMBERS = Path(__file__).parents[1] / "emulator" / "machine" / "numbers.hpp"  # the element types, on the host
TARGETS = ("cuda", "onednn")
_TAKEN_NAMES = ("default", "gw", "one", "unfused")  # their files, functions or constants would be the project's own


def export(subject: Subject, folder: Path, target: str, name: str | None, request: Request) -> None:
    if target not in TARGETS:
        raise ArgumentError(f"target is {target!r}; {suggest(target, TARGETS)}")
    for_cuda, general = target == "cuda", subject.packed(batch=2) if subject.config else subject
    graphs = [each.subject.graph for each in subject.phases] or [general.graph]
    check_exportable(subject.graph.name, graphs, for_cuda)
    name = _checked_name(name, subject.graph.name)
    interface = (PhasedInterface if subject.phases else Interface)(general, name)
    formulas = (line for graph in graphs for line in Outline(graph).formulas())
    precision = request.options.precision
    context: dict[str, Any] = {
        "name": name,
        "NAME": name.upper(),
        "target": target,
        "cuda": for_cuda,
        "config": bool(subject.config),
        "formulas": [comment(line)[3:].replace("*/", "* /").replace("/*", "/ *") for line in formulas],
        "interface": interface,
        "size_parameters": ", ".join(f"int64_t {size}" for size in interface.sizes) or "void",
        "stream_type": "struct CUstream_st*" if for_cuda else "void*",
        "stream": "stream" if for_cuda else "queue",
        "suffixes": [f"_phase{index}" for index in range(len(graphs))] if subject.phases else [""],
        "programs": [Statements(graph, precision, for_cuda=for_cuda) for graph in graphs],
        "repeats": "m" in interface.sizes and not subject.phases and _rows_repeat(graphs[0]),
    }
    files = {"support/numbers.hpp": NUMBERS.read_text()}
    if for_cuda:
        own, archs = request.target.gpu(request.options.arch).arch, request.archs
        found = [architectures(each.subject, each.request) for each in subject.phases] or [
            architectures(subject, request)
        ]
        versions = [
            each.gpu.version for each in found[0] if all(each.gpu in (own.gpu for own in other) for other in found)
        ]
        found = [[each for each in own if each.gpu.version in versions] for own in found]
        context |= {"versions": versions, "usual_version": GPUS[own if own in archs or not archs else archs[0]].version}
        files |= cuda_files(found, context)
        if subject.config:
            files |= render_folder("example44", context | example44_context(general, interface))
    else:
        context["recorded"] = Statements(general.graph, precision, recorded=True)
    write_folder(folder, files | render_folder("common", context) | render_folder(target, context))


def _rows_repeat(graph: Graph) -> bool:
    """Whether the results' rows repeat as those of the sample's data do. Groups and blocks of rows break the period."""
    return not (graph.is_routed or has_block_scales(graph))


def _checked_name(name: object, program: str) -> str:
    if name is None:
        usual = identifier(program)
        return f"{usual}_program" if usual in _TAKEN_NAMES else usual
    if not isinstance(name, str) or not re.fullmatch("[a-z][a-z0-9_]{0,47}", name) or name in _TAKEN_NAMES:
        raise ArgumentError(
            f"name is {name!r}; use up to 48 lower-case letters, digits and underscores that start with a letter, "
            f"other than {', '.join(_TAKEN_NAMES)}"
        )
    return name
