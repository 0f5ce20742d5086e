"""The files that only a CUDA project has: kernels, their tables, the device library and the launcher."""

import os
import posixpath
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from gemmweave.errors import UnsupportedError
from gemmweave.export.catalog import PURPOSES, Case, Catalog, Request
from gemmweave.export.rendering import render
from gemmweave.export.subject import Subject
from gemmweave.kernels.codegen.wgmma import HEADER, wgmma_header
from gemmweave.runtime.cuda import CudaDevice
from gemmweave.runtime.device import Target
from gemmweave.runtime.nvrtc import compiles_for, library_headers
from gemmweave.target.architectures import GPUS, Gpu

NATIVE = Path(__file__).parents[1] / "runtime" / "native"


class Architecture(NamedTuple):
    gpu: Gpu
    fused: Sequence[Case]
    unfused: Sequence[Case]


def architectures(subject: Subject, request: Request) -> list[Architecture]:
    """The cases of each architecture that is asked for. If none is, of each that can run the program and NVRTC knows.

    The user's pins hold only for the architecture that was compiled for. A card that is at hand stands for its own
    architecture, and a typical card for each other one.
    """
    options, target, archs = request.options, request.target, request.archs
    own = target.gpu(options.arch).arch
    required, at_hand = archs or [own], isinstance(target, CudaDevice) and own == target.gpu(None).arch

    def planned(arch: str) -> Architecture | None:
        if arch not in required and not compiles_for(GPUS[arch].version):
            return None
        chosen = replace(options, arch=arch) if arch == own else replace(options, arch=arch, plan={}, copy="auto")
        card = target if at_hand and arch == own else Target()
        catalog = Catalog(subject, request._replace(options=chosen, target=card))
        try:
            return Architecture(catalog.gpu, catalog.fused(), catalog.unfused())
        except UnsupportedError:
            if arch in required:
                raise
            return None

    wanted = [arch for arch in GPUS if arch in (archs or [options.arch or arch])]
    with ThreadPoolExecutor(os.cpu_count()) as pool:  # NVRTC does not hold the interpreter's lock
        return [each for each in pool.map(planned, wanted) if each]


def cuda_files(phases: Sequence[Sequence[Architecture]], context: Mapping[str, Any]) -> dict[str, str]:
    """Each phase has the same architectures. Where there are several phases, each has a folder and a namespace."""
    files = {f"support/{name}": (NATIVE / name).read_text() for name in ("driver.h", "launcher.h", "launcher.c")}
    cases = (case for found in phases for each in found for case in (*each.fused, *each.unfused))
    shapes = [shape for case in cases for kernel in case.kernels for shape in kernel.text.shapes]
    for name, text in {**library_headers(), **({HEADER: wgmma_header(shapes)} if shapes else {})}.items():
        files[f"support/device/{name}"] = _with_relative_includes(name, text)
    for found, phase, suffix in zip(phases, context["interface"].phases, context["suffixes"], strict=True):
        fused, unfused = {each.gpu: each.fused for each in found}, {each.gpu: each.unfused for each in found}
        own = {**context, "phase": phase}
        files |= _kernel_files(f"kernels{suffix}", fused, own | {"prefix": context["name"] + suffix})
        files |= _kernel_files(f"sample/kernels{suffix}", unfused, own | {"prefix": f"unfused{suffix}"})
    return files


def _kernel_files(folder: str, cases_by_gpu: Mapping[Gpu, Sequence[Case]], context: dict[str, Any]) -> dict[str, str]:
    """One library's kernels, in a folder for each architecture: a file for each kernel, and one with their tables."""
    root = "../" * len(folder.split("/"))
    files = {"builds.cuh": render("parts/builds.cuh.jinja", context, root=root, gpus=list(cases_by_gpu))}
    for gpu, cases in cases_by_gpu.items():
        kernels = dict.fromkeys(kernel for case in cases for kernel in case.kernels)
        labels = {kernel: f"{kernel.name.partition('_')[0]}{at}" for at, kernel in enumerate(kernels)}
        own = context | {"root": f"../{root}", "gpu": gpu, "labels": labels, "purposes": PURPOSES}
        for kernel, label in labels.items():
            files[f"{gpu.arch}/{label}.cuh"] = render("parts/kernel.cuh.jinja", own, kernel=kernel, label=label)
        files[f"{gpu.arch}/cases.cuh"] = render("parts/cases.cuh.jinja", own, cases=cases)
    return {f"{folder}/{name}": text for name, text in files.items()}


def _with_relative_includes(name: str, text: str) -> str:
    """A header of the device library with its includes made relative, so that the project needs no include path."""

    def relative(include: re.Match[str]) -> str:
        path = posixpath.relpath(f"/{include[1]}", posixpath.dirname(f"/{name}"))
        return f'#include "{path}"'

    return re.sub(r"#include <(.+)>", relative, text)
