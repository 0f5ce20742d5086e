"""The commands and their options."""

import sys
import warnings
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

import gemmweave
from gemmweave.api.tuning import sizes_between
from gemmweave.cli import info as machine
from gemmweave.cli.job import load_job
from gemmweave.cli.run import run_job
from gemmweave.errors import ArgumentError, Error
from gemmweave.files import noting_reads
from gemmweave.kernels.planning.options import COPIES
from gemmweave.progress import progress
from gemmweave.target.architectures import GPUS

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


Device = StrEnum("Device", ["auto", "cuda", "emulator", "cpu"])


Program = Annotated[str, typer.Argument(help="A JSON config, or file.py:name where name is the result of compile().")]
Rows = Annotated[int | None, typer.Option("--m", min=0, help="Rows of x, in place of the program's own M.")]
Batch = Annotated[int | None, typer.Option(min=1, help="For a config: this many problems, each with its own weights.")]
Arch = Annotated[str | None, typer.Option(help=f"{', '.join(GPUS)}. By default the GPU's, or else sm_90.")]
Copy = Annotated[str | None, typer.Option(help=f"How operands reach shared memory: {', '.join(COPIES)}.")]
Tf32 = Annotated[bool | None, typer.Option("--tf32", help="Round fp32 operands to TF32: faster, and less accurate.")]


def _show_version(asked: bool) -> None:
    if asked:
        print(gemmweave.__version__)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Compiles fused GEMMs into tensor-core kernels.

    Example: gemmweave run config.json
    """


@app.command()
def run(
    program: Program,
    m: Rows = None,
    batch: Batch = None,
    device: Annotated[Device, typer.Option(help="auto: a GPU, or else the emulator, or else NumPy.")] = Device.auto,
    arch: Arch = None,
    copy: Copy = None,
    tf32: Tf32 = None,
    inputs: Annotated[
        Path | None, typer.Option(help="An .npz file with x, w0, bias0, ... in place of random data.")
    ] = None,
    output: Annotated[Path | None, typer.Option(help="Where to save the result, as .npy (.npz for several).")] = None,
) -> None:
    """Compile a program, run it, check it against float64 and time it.

    Example: gemmweave run config.json --m 4096 --batch 2
    """
    job = load_job(program, m, batch, arch=arch, copy=copy, tf32=tf32)
    if not run_job(job, device.value, inputs, output, sized=m is not None or batch is not None):
        raise typer.Exit(1)


@app.command()
def explain(
    program: Program,
    m: Rows = None,
    batch: Batch = None,
    arch: Arch = None,
    copy: Copy = None,
    tf32: Tf32 = None,
    source: Annotated[bool, typer.Option("--source", help="Print the generated CUDA C++ instead.")] = False,
) -> None:
    """Show what is fused, and how. Needs no GPU.

    Example: gemmweave explain config.json --arch sm_80 --source
    """
    compiled = load_job(program, m, batch, arch=arch, copy=copy, tf32=tf32).compile()
    print(compiled.source.rstrip() if source else compiled.explain())


@app.command()
def generate(
    program: Program,
    out_dir: Annotated[Path, typer.Argument(help="The project's folder. Other files in it are left alone.")],
    target: Annotated[str, typer.Option(help="cuda, or onednn for CPUs and SYCL.")] = "cuda",
    name: Annotated[
        str | None, typer.Option(help="The prefix of its functions. By default the program's name.")
    ] = None,
    arch: Annotated[list[str] | None, typer.Option(help="Only this architecture. It may be repeated.")] = None,
    m: Annotated[
        list[int] | None, typer.Option("--m", min=1, help="Plan for these rows too. It may be repeated.")
    ] = None,
    batch: Annotated[int | None, typer.Option(min=1, help="For a config: the batch to plan for.")] = None,
    copy: Copy = None,
    tf32: Tf32 = None,
) -> None:
    """Write a standalone C++ project. Needs no GPU.

    Example: gemmweave generate config.json out --arch sm_80 --arch sm_90
    """
    job = load_job(program, m=None, batch=batch, arch=arch[-1] if arch else None, copy=copy, tf32=tf32)
    with progress("generating", shown="always"):
        job.compile().export(out_dir, target, name=name, arch=arch, m=m or None)
    print(f"Wrote {out_dir}. Its README.md says how to build it.")


@app.command()
def tune(
    program: Program,
    m: Annotated[list[int] | None, typer.Option("--m", min=1, help="Rows to tune for. It may be repeated.")] = None,
    more: Annotated[list[int] | None, typer.Argument(min=1, hidden=True, metavar="")] = None,  # --m 16 256 4096
    m_min: Annotated[int | None, typer.Option(min=1, help="With --m-max: tune each range of M between them.")] = None,
    m_max: Annotated[int | None, typer.Option(min=1)] = None,
    budget: Annotated[float | None, typer.Option(help="Seconds for all sizes. By default, 20 for each.")] = None,
    output: Annotated[Path | None, typer.Option(help="The tuning file to add to, in place of the usual one.")] = None,
    batch: Batch = None,
    arch: Arch = None,
    copy: Copy = None,
    tf32: Tf32 = None,
    emulator: Annotated[
        bool, typer.Option("--emulator", help="Only to try the steps: its times mean nothing.")
    ] = False,
) -> None:
    """Time other plans on the GPU, and save the fastest for later runs.

    Example: gemmweave tune config.json --m-min 16 --m-max 4096 --output tuning.json
    """
    if more and not m:
        raise ArgumentError(f"{more[0]} is no option; write --m {more[0]}")
    if (m_min and not m_max) or (m_max and (m_min or 1) > m_max):
        raise ArgumentError("--m-min needs an --m-max that is at least as large")
    sizes = [*(m or ()), *(more or ()), *(sizes_between(m_min or 1, m_max) if m_max else ())]
    job = load_job(program, m=None, batch=batch, arch=arch, copy=copy, tf32=tf32).on("emulator" if emulator else "auto")
    job.compile().tune(sizes or None, budget=budget, output=output)


@app.command()
def info() -> None:
    """Show the GPUs, the compilers and the cache that gemmweave finds.

    Example: gemmweave info
    """
    for label, text in machine.facts():
        print(f"{label:10}{text}")


def main() -> None:
    warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
    try:
        with noting_reads():
            app(prog_name="gemmweave")
    except (Error, MemoryError) as error:
        cause = f"out of host memory; try a smaller --m. {error}" if isinstance(error, MemoryError) else error
        print(f"error: {cause}", file=sys.stderr)
        sys.exit(2)
