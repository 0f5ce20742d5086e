"""A job's arrays: random ones, or the user's own, and the file for its result."""

import math
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gemmweave.cli.job import Job
from gemmweave.errors import ArgumentError, suggest
from gemmweave.files import replacing
from gemmweave.ir.dtypes import FP16, UINT8, Numbers
from gemmweave.ir.spec import Spec


def with_random_arrays(job: Job) -> Job:
    """Weights are scaled so that values keep their size from layer to layer."""
    random = np.random.default_rng(0)
    depths = {matmul.weight.argument.name: matmul.weight.width for matmul in job.graph.matmuls}
    arrays = {}
    for name, spec in job.arrays.items():
        scale = 1 / math.sqrt(depths.get(name) or 1)
        arrays[name] = _as_specified(spec.dtype.random(random, spec.shape, scale), spec)
    return job.given(arrays)


def with_arrays_from(job: Job, path: Path) -> Job:
    stored = _read_archive(path)
    for name in stored:
        if name not in job.arguments:
            raise ArgumentError(
                f"{path} holds {name!r}, which the program does not take; {suggest(name, job.arguments)}"
            )
    if missing := [name for name in job.arrays if name not in stored]:
        raise ArgumentError(f"{path} lacks {', '.join(missing)}; the program takes {', '.join(job.arguments)}")
    return job.given({name: _convert(array, job.arguments[name], f"{path}: {name}") for name, array in stored.items()})


def _read_archive(path: Path) -> dict[str, Numbers]:
    try:
        archive = np.load(path, allow_pickle=False)
        if not isinstance(archive, np.lib.npyio.NpzFile):
            raise ArgumentError(
                f"{path} holds a single array; save them by name, with numpy.savez(file, x=..., w0=...)"
            )
        with archive:
            return {name: np.asarray(archive[name]) for name in archive.files}
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror or error}") from None
    except (ValueError, EOFError, zipfile.BadZipFile, zipfile.zlib.error):  # type: ignore[attr-defined]
        raise ArgumentError(
            f"{path} is damaged or no .npz file of numeric arrays; write one with numpy.savez"
        ) from None


def _convert(array: Numbers, wanted: Any, name: str) -> Any:
    if isinstance(wanted, Spec) and wanted.dtype is not FP16 and array.dtype == f"V{wanted.dtype.size}":
        array = array.view(wanted.dtype.numpy).astype(np.float32)  # .npz drops the names of ml_dtypes' types
    if array.dtype.kind not in "fiub":
        raise ArgumentError(f"{name} has the type {array.dtype}; save it as float32")
    if not isinstance(wanted, Spec):
        if array.size != 1:
            raise ArgumentError(f"{name} has shape {array.shape}; it must be a single number")
        return float(array.item())
    if wanted.dtype is UINT8 and array.dtype != np.uint8:
        raise ArgumentError(f"{name} has the type {array.dtype}; save a mask as uint8")
    converted = _as_specified(array.astype(np.float64 if array.itemsize > 4 else np.float32), wanted)
    if np.any(np.isfinite(array) & ~np.isfinite(converted)):
        raise ArgumentError(f"{name} holds values beyond {wanted.dtype}'s largest, {float(wanted.dtype.limits.max):g}")
    return converted


def _as_specified(values: Numbers, spec: Spec) -> Numbers:
    rounded = spec.dtype.round(values)
    return rounded.mT.copy().mT if spec.order == "col" and rounded.ndim > 1 else rounded.copy()


def check_destination(path: Path, inputs: Path | None) -> None:
    """Before the work, not after it."""
    if path.is_dir() or not path.parent.is_dir():
        raise ArgumentError(f"--output {path} " + ("is a folder" if path.is_dir() else "is in no existing folder"))
    if inputs and path.exists() and inputs.exists() and path.samefile(inputs):
        raise ArgumentError(f"--output {path} would replace the inputs; name another file")


def save(path: Path, results: Sequence[Numbers]) -> None:
    """Types that NumPy's files cannot name are widened to float32, which is exact."""
    plain = [result if result.dtype in (np.float16, np.uint8) else result.astype(np.float32) for result in results]
    try:
        with replacing(path) as file:
            named: dict[str, Any] = {f"y{index}": result for index, result in enumerate(plain)}
            np.save(file, plain[0]) if len(plain) == 1 else np.savez(file, **named)
    except OSError as error:
        raise ArgumentError(f"cannot write {path}: {error.strerror}") from None
