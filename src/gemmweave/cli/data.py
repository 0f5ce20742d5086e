"""A job's arrays: random ones, or the user's own, and the file for its result."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gemmweave.cli.archive import read_archive
from gemmweave.cli.job import Job
from gemmweave.errors import ArgumentError, suggest
from gemmweave.files import check_unread, replacing
from gemmweave.ir.dtypes import INTEGERS, UINT8, Numbers
from gemmweave.ir.spec import Spec
from gemmweave.tune.data import route_at_random, weight_scales
from gemmweave.tune.saved import tuning_file


def with_random_arrays(job: Job) -> Job:
    random, arrays = np.random.default_rng(0), {}
    scales = {index: scale for call in job.calls for index, scale in weight_scales(call.graph).items()}
    for index, (name, spec) in enumerate(job.arguments.items()):
        if isinstance(spec, Spec):
            arrays[name] = _as_specified(spec.dtype.random(random, spec.shape, scales.get(index, 1)), spec)
    filled = job.given(arrays)
    for call in job.calls:  # whose further values are temporaries
        route_at_random(call.graph, [*filled.arguments.values(), *call.values[len(job.arguments) :]])
    return filled


def with_arrays_from(job: Job, path: Path) -> Job:
    stored = read_archive(path)
    for name in stored:
        if name not in job.arguments:
            raise ArgumentError(
                f"{path} holds {name!r}, which the program does not take; {suggest(name, job.arguments)}"
            )
    if missing := [name for name in job.arrays if name not in stored]:
        raise ArgumentError(f"{path} lacks {', '.join(missing)}; the program takes {', '.join(job.arguments)}")
    return job.given({name: _convert(array, job.arguments[name], f"{path}: {name}") for name, array in stored.items()})


def _convert(array: Numbers, wanted: Any, name: str) -> Any:
    if array.dtype.kind not in "fiub":
        raise ArgumentError(f"{name} has the type {array.dtype}; save it as float32")
    if not isinstance(wanted, Spec):
        if array.size != 1:
            raise ArgumentError(f"{name} has shape {array.shape}; it must be a single number")
        return array.item() if array.dtype.kind in "iu" else float(array.item())
    if wanted.dtype is UINT8 and array.dtype != np.uint8:
        raise ArgumentError(f"{name} has the type {array.dtype}; save a mask as uint8")
    converted = _as_specified(
        array.astype(np.float64 if array.itemsize > 4 or wanted.dtype in INTEGERS else np.float32), wanted
    )
    if np.any(np.isfinite(array) & ~np.isfinite(converted)):
        raise ArgumentError(f"{name} holds values beyond {wanted.dtype}'s largest, {float(wanted.dtype.limits.max):g}")
    if wanted.dtype.is_fp8 and np.any(np.abs(array.astype(np.float64)) > (largest := float(wanted.dtype.limits.max))):
        warnings.warn(f"{name} holds values beyond {wanted.dtype}'s largest, {largest:g}, which saturate", stacklevel=1)
    return converted


def _as_specified(values: Numbers, spec: Spec) -> Numbers:
    rounded = spec.dtype.round(values)
    return rounded.mT.copy().mT if spec.order == "col" and rounded.ndim > 1 else rounded.copy()


def check_destination(path: Path) -> None:
    """Raises unless the result can go to this file without harm."""
    if path.is_dir() or not path.parent.is_dir():
        raise ArgumentError(f"--output {path} " + ("is a folder" if path.is_dir() else "is in no existing folder"))
    if path.exists() and not path.is_file():
        raise ArgumentError(f"--output {path} is a device or a pipe; name a file")
    if os.path.realpath(path) == os.path.realpath(tuning_file()):
        raise ArgumentError(f"--output {path} is the tuning file, which every run reads; name another file")
    check_unread(path)


def save(path: Path, results: Sequence[Numbers]) -> None:
    """Writes the results. Types that NumPy's files cannot name are widened to float32, which is exact."""
    check_destination(path)  # again, since the program may have read more files while it ran
    named = (np.float16, np.uint8, np.bool_, np.int32, np.int64)
    plain: list[Any] = [each if each.dtype in named else each.astype(np.float32) for each in results]
    try:
        with replacing(path) as file:
            if len(plain) == 1:
                np.save(file, plain[0])
            else:
                np.savez(file, **{f"y{index}": result for index, result in enumerate(plain)})
    except OSError as error:
        raise ArgumentError(f"cannot write {path}: {error.strerror}") from None
