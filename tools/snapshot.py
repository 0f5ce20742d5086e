"""Shows what a change does to the generated kernels. It needs no GPU.

    python -m tools.snapshot write FOLDER       the plan, recipe and source of each program, on each architecture
    python -m tools.snapshot compare OLD [NEW]  the differences between two commits, or one and the working tree

`compare` ignores names and comments. With --machine-code it compares what NVRTC makes of the sources in their place,
which is the proof for a change to the headers.
"""

import argparse
import difflib
import hashlib
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import gemmweave as gw
from gemmweave.runtime import cuda, device, nvrtc
from tools.corpus import cases

ROOT = Path(__file__).parents[1]
ARCHS = ("sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120")
CASES = dict(cases())


def write(folder: Path, every: int, machine_code: bool) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    # Hopper has the most kinds of kernel, so a sample keeps more of its cases.
    jobs = [(name, arch) for name in CASES for arch in ARCHS]
    jobs = [job for index, job in enumerate(jobs) if index % (max(every // 6, 1) if "sm_90" in job else every) == 0]
    with ProcessPoolExecutor() as pool:
        list(pool.map(partial(_write_one, folder, machine_code), *zip(*jobs, strict=True), chunksize=8))


def _write_one(folder: Path, machine_code: bool, name: str, arch: str) -> None:
    """Plans for a typical card. Spills play no part in that, so that the plan does not depend on NVRTC's version."""
    function, arguments, options = CASES[name]
    with (
        mock.patch.object(cuda, "why_no_gpu", return_value="a snapshot is of typical cards"),
        mock.patch.object(device.Target, "compile", return_value=nvrtc.Binary(b"")),
        mock.patch.dict(os.environ, GEMMWEAVE_TUNING="", XDG_DATA_HOME=str(folder)),
    ):
        try:
            compiled = gw.fuse(function, arch=arch, **options).compile(*arguments)
        except gw.Error as error:
            (folder / f"{name}.{arch}.plan").write_text(f"{type(error).__name__}\n// {error}\n")
            return
    plan, kernels = compiled.plan, compiled.plan.generate()
    lines = [repr(plan), f"workspace {plan.workspace_bytes(1000, 3)}"]
    lines += [f"// {line}" for line in compiled.explain().splitlines()]
    for kernel in kernels:
        lines.append(f"launch {kernel.threads} {kernel.shared_bytes} {kernel.dependent} {tuple(kernel.grid)}")
        lines += [f"  field {tuple(map(int, field))}" for field in kernel.fields]
    if machine_code:
        lines += [f"machine code {_machine_code(kernel)}" for kernel in kernels]
    (folder / f"{name}.{arch}.plan").write_text("\n".join(lines) + "\n")
    (folder / f"{name}.{arch}.cu").write_text(compiled.source)


def _machine_code(kernel: Any) -> str:
    binary = nvrtc.compile_kernel(kernel, int(kernel.arch.removeprefix("sm_")))
    if binary.failed:
        return "out of registers"
    disassembler = next(path for entry in sys.path for path in Path(entry).glob("nvidia/*/bin/nvdisasm"))
    with tempfile.NamedTemporaryFile() as cubin:
        Path(cubin.name).write_bytes(binary.image)
        listing = subprocess.check_output([disassembler, "--print-code", cubin.name], text=True)
    instructions = re.findall(r"/\*[0-9a-f]{4,}\*/\s+([^`;]*)", listing)
    digest = hashlib.sha256("\n".join(instructions).encode()).hexdigest()[:12]
    return f"{digest}: {len(instructions)} instructions, {binary.registers} registers, {binary.flaw or 'no flaw'}"


def compare(old: str, new: str | None, every: int, machine_code: bool) -> int:
    """Prints the differences, and returns how many files have any."""
    before, after = (_snapshot_of(commit, every, machine_code) for commit in (old, new))
    patterns = ["*.plan"] if machine_code else ["*.plan", "*.cu"]
    names = sorted({path.name for side in (before, after) for pattern in patterns for path in side.glob(pattern)})
    changed = [name for name in names if _essence(before / name) != _essence(after / name)]
    for name in changed:
        sides = (path.read_text().splitlines(True) if path.exists() else [] for path in (before / name, after / name))
        sys.stdout.writelines(difflib.unified_diff(*sides, str(before / name), str(after / name), n=0))
    print(f"{len(changed)} of {len(names)} files differ in more than names and comments")
    return len(changed)


def _snapshot_of(commit: str | None, every: int, machine_code: bool) -> Path:
    """The folder in build/ that has it. A commit's is kept for as long as the corpus stays as it is."""
    flags, source = [f"--every={every}", *(["--machine-code"] if machine_code else [])], ROOT / "src"
    tree = _git("rev-parse", f"{commit}:src") if commit else os.urandom(8)
    key = b"".join([tree, repr(flags).encode(), (ROOT / "tools" / "corpus.py").read_bytes()])
    folder = ROOT / "build" / "snapshots" / hashlib.sha256(key).hexdigest()[:12]
    if folder.exists():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        if commit:
            subprocess.run(["tar", "-x", "-C", scratch], input=_git("archive", commit, "src"), check=True)
            source = Path(scratch, "src")
        command = [sys.executable, "-m", "tools.snapshot", "write", f"{scratch}/files", *flags]
        subprocess.run(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": str(source)}, check=True)
        return Path(scratch, "files").rename(folder)


def _git(*arguments: str) -> bytes:
    return subprocess.check_output(["git", *arguments], cwd=ROOT)


def _essence(path: Path) -> list[str]:
    """Its tokens, without comments. In a source, each name becomes the number of its first appearance.

    The library's functions and element types keep their names, since those say what is computed.
    """
    text = re.sub(r"//.*|/\*.*?\*/|#include.*", "", path.read_text() if path.exists() else "")
    if path.suffix == ".plan":
        return text.split()
    # Constants are packed into lines by the length of their names, so only their values count.
    text = re.sub(r"static constexpr \w+ (.*);", lambda line: re.sub(r"\w+ =|,", "", line[1]), text)
    numbers: dict[str, str] = {"true": "true", "false": "false"}
    tokens = re.findall(r"gw::[a-z][\w:]*|\d[\w.]*|\w+|\S", text)
    return [numbers.setdefault(each, f"#{len(numbers)}") if each.isidentifier() else each for each in tokens]


def main() -> None:
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("--every", type=int, default=1, metavar="N", help="take about one case in N")
    shared.add_argument("--machine-code", action="store_true", help="compile each kernel too, for about a second")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("write", parents=[shared]).add_argument("folder", type=Path)
    comparing = commands.add_parser("compare", parents=[shared])
    comparing.add_argument("old")
    comparing.add_argument("new", nargs="?")
    given = parser.parse_args()
    if given.command == "write":
        write(given.folder, given.every, given.machine_code)
    else:
        sys.exit(bool(compare(given.old, given.new, given.every, given.machine_code)))


if __name__ == "__main__":
    main()
