"""The torch.compile back end: `torch.compile(model, backend="gemmweave")`.

effects.py asks PyTorch what each node changes, readers.py and scaled.py read each as an Action, and runs.py finds
those that can fuse. program.py makes a fused function of a run, at the precision that precision.py finds. gain.py says
whether that is faster, and rewrite.py puts it in the run's place.
"""

import types
from collections.abc import Mapping, Sequence
from dataclasses import fields
from difflib import get_close_matches
from typing import Any

import torch

from gemmweave.errors import ArgumentError
from gemmweave.kernels.planning.options import Options
from gemmweave.torch.compiler.report import Tally
from gemmweave.torch.compiler.rewrite import fuse_runs


def backend(
    module: Any, example_inputs: Sequence[Any], *, mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Any:
    """Takes the options of `gw.fuse`. The mode and all other options are Inductor's."""
    from torch import _inductor as inductor

    ours, theirs = _split(options or {})
    fuse_runs(module, ours)
    return inductor.compile(module, list(example_inputs), (inductor.list_mode_options(mode) if mode else {}) | theirs)


def explain(model: Any, /, *inputs: Any, options: Mapping[str, Any] | None = None, **keywords: Any) -> str:
    """What the back end would fuse in `model(*inputs, **keywords)`, what it would not, and why. Runs the model once."""
    (ours, _), tally = _split(options or {}), Tally()

    def run() -> Any:
        return model(*inputs, **keywords)

    # Dynamo keeps its results with the code, and stops compiling code that it has seen too often.
    fresh = types.FunctionType(run.__code__.replace(), run.__globals__, closure=run.__closure__)
    # Unless told not to, it takes sizes unlike the last call's for dynamic.
    compiled = torch.compile(
        fresh, backend=lambda graph, _: tally.counted(graph, fuse_runs(graph, ours)), dynamic=False
    )
    with tally:
        compiled()
    return tally.report()


def _split(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    from torch._inductor import config, list_options

    names = [each.name for each in fields(Options)]
    ours = {name: value for name, value in options.items() if name in names}
    theirs = {name: value for name, value in options.items() if name not in names}
    Options().changed(**ours)
    for name in (name for name in theirs if not hasattr(config, str(name))):
        nearest = get_close_matches(str(name), [*names, *list_options()], n=1)
        guess = f"did you mean {nearest[0]!r}? Use" if nearest else "use"
        raise ArgumentError(
            f"unknown option {name!r}; {guess} one of {', '.join(names)}, or of torch._inductor.list_options()"
        )
    # A whole model keeps the saved arrays of all its layers at once, so their memory counts for more.
    return {"recompute": "activations"} | ours, theirs
