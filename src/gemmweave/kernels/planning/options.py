"""The options that users give, and their checks."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from gemmweave.errors import ArgumentError, suggest
from gemmweave.ir.accuracy import Precision
from gemmweave.target.architectures import GPUS, gpu_for
from gemmweave.target.copies import COPY_KINDS

COPIES = ("auto", *(kind.name for kind in COPY_KINDS))
RECOMPUTE = ("auto", "activations", "all")
DEVICES = ("auto", "emulator")


@dataclass(frozen=True)
class Options:
    """The options of `fuse`, `load` and `compile`."""

    arch: str | None = None
    copy: str = "auto"
    fast_accum: bool = False
    tf32: bool = False
    recompute: str = "auto"
    device: str = "auto"
    plan: Mapping[str, Any] = field(default_factory=dict)

    @property
    def precision(self) -> Precision:
        return Precision(self.fast_accum, self.tf32)

    def changed(self, **options: Any) -> Self:
        names = [each.name for each in fields(self)]
        for name in options:
            if name == "max_m":
                raise ArgumentError("max_m is no option; give it to compile, as in f.compile(x, w, max_m=4096)")
            if name not in names:
                raise ArgumentError(f"unknown option {name!r}; {suggest(name, names)}")
        pins = options.pop("plan", self.plan) or {}
        if not isinstance(pins, Mapping):
            raise ArgumentError(f"plan is {pins!r}; give a dict of the fields to pin, such as {{'stages': 2}}")
        changed = replace(self, **options, plan=dict(pins))
        if changed.arch is not None:
            _check_arch(changed.arch)
        _check("copy", changed.copy, COPIES)
        _check("recompute", changed.recompute, RECOMPUTE)
        _check("device", changed.device, DEVICES)
        for name, value in changed.precision._asdict().items():
            if not isinstance(value, bool):
                raise ArgumentError(f"{name} is {value!r}; use True or False")
        return changed


def _check_arch(arch: object) -> None:
    """The name of a real architecture is no typing error, so its message says which plans such a card runs."""
    if arch not in list(GPUS) and (real := re.fullmatch(r"sm_(\d{2,3})[af]?", str(arch))):
        gpu = gpu_for(int(real[1]))
        if gpu is None:
            raise ArgumentError(f"arch is {arch!r}, but gemmweave needs the tensor cores of sm_75 or later")
        raise ArgumentError(
            f"arch is {arch!r}, which has no plans of its own; such a card runs those of {gpu.arch}, so use that"
        )
    _check("arch", arch, list(GPUS))


def _check(name: str, value: object, known: Sequence[str]) -> None:
    if value not in known:
        raise ArgumentError(f"{name} is {value!r}; {suggest(value, known)}")
