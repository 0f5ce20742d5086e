"""Builds exported projects, and calls their C API as a fused function is called."""

import ctypes
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import gemmweave as gw
from gemmweave.emulator import compiler
from gemmweave.runtime import cuda
from gemmweave.runtime.buffers import Allocation, Buffer
from tests.support.harness import POISON, Bench

CMAKE = shutil.which("cmake", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
ONEDNN = os.environ.get("DNNLROOT", sys.prefix)
WARNINGS = "-Wall -Wextra -Werror"

needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not on the PATH")
needs_onednn = pytest.mark.skipif(
    not Path(ONEDNN, "include", "oneapi", "dnnl").is_dir(), reason="oneDNN's wheels are only for x86-64; set DNNLROOT"
)


def run(*command, cwd, expect=0, env=None):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True, env=env)
    assert done.returncode == expect, done.stdout[-3000:] + done.stderr[-6000:]
    return done.stdout + done.stderr


def build(source, *options, env=None):
    """By the steps of the project's README. Returns the build's folder."""
    folder = source / "build"
    folder.mkdir(exist_ok=True)
    run(CMAKE, "..", f"-DCMAKE_PREFIX_PATH={ONEDNN}", f"-DCMAKE_CXX_FLAGS={WARNINGS}", *options, cwd=folder, env=env)
    run("make", "-j", cwd=folder, env=env)
    return folder


def emulated_sample(source, version):
    """Builds a CUDA export's sample for one architecture, with the emulator in the place of the card."""
    shutil.copytree(compiler.HERE / "include", source / "support" / "device", dirs_exist_ok=True)
    for name in ("cuda_runtime.h", "cuda_runtime_api.h"):
        shutil.copy(Path(__file__).with_name("emulated_runtime.h"), source / name)
    for path in source.glob("**/sm_*/*.cuh"):  # the emulator passes a kernel the address of its parameters
        path.write_text(path.read_text().replace("__grid_constant__ Params", "Params&"))
    (source / "libmachine.so").write_bytes(compiler.build_machine())
    card = [
        f"-D__CUDA_ARCH__={version}0",
        *["-D__CUDA_ARCH_FEAT_SM90_ALL"] * (version == 90),
        "-I.",
        "-Isupport/device",
    ]
    (library,) = (path.with_suffix(".cu") for path in source.glob("*_api.h") if path.name != "cuda_runtime_api.h")
    units = library, "sample/unfused.cu", "sample/sample.cpp"
    flags = "-std=c++17", "-w", "-fno-strict-aliasing", *card, "-pthread", f"-Wl,-rpath,{source}"
    run("c++", "-x", "c++", *units, *flags, "-L.", "-lmachine", "-o", "emulated", cwd=source)
    return source / "emulated"


def build_parent(folder, projects, *lines, options=()):
    """A project in plain C that adds these. `projects` gives each one's folder and target."""
    added = [f"add_subdirectory({path} {target})" for path, target in projects.items()]
    linked = f"target_link_libraries(user PRIVATE {' '.join(projects.values())})"
    head = ["cmake_minimum_required(VERSION 3.21)", "project(user C)"]
    (folder / "CMakeLists.txt").write_text("\n".join([*head, *added, *lines, linked]) + "\n")
    return build(folder, *options)


class Library:
    """An export, through nothing but what its header says."""

    def __init__(self, compiled, folder, target, **options):
        compiled.export(folder / "export", target, name="it", **options)
        (folder / "user.c").write_text('#include "it_api.h"\nconst char* (*needed)(void) = it_last_error;\n')
        archs = [f"-DGPU_ARCHS={compiled.plan.arch.removeprefix('sm_')}"] * (target == "cuda")
        built = build_parent(folder, {"export": f"it_{target}"}, "add_library(user SHARED user.c)", options=archs)
        self.compiled, self.c, self.on_gpu = compiled, ctypes.CDLL(str(built / "libuser.so")), target == "cuda"
        fused = compiled._function  # the harness takes this object for it
        self._function, self._options, self._signature = fused._function, fused._options, fused._signature

        header = (folder / "export" / "it_api.h").read_text()
        rank = int(re.search(r"strides\[(\d+)\]", header)[1])
        array = type(
            "Array", (ctypes.Structure,), {"_fields_": [("data", ctypes.c_void_p), ("strides", ctypes.c_int64 * rank)]}
        )
        types = {"int64_t": ctypes.c_int64, "float": ctypes.c_float, "it_input": array, "it_output": array}
        members = re.findall(
            r"^  (\w+) (\w+);(?: /\* \w+ ?\[?(.*?)\]? \*/)?$", header.rpartition("typedef struct {")[2], re.M
        )
        self.members = {name: (kind, shape.split(", ") if shape else []) for kind, name, shape in members}
        fields = [(name, types[kind]) for kind, name, _ in members]
        self.c.it_default_args.restype = self.Args = type("Args", (ctypes.Structure,), {"_fields_": fields})
        self.c.it_last_error.restype = ctypes.c_char_p

    def args(self, *values, out):
        args, sizes, flat = self.Args(), {}, self._signature.flatten(values, {})
        named = dict(zip(map(str.lower, self._signature.names(flat)), flat, strict=True))
        named |= zip((name for name, (kind, _) in self.members.items() if kind == "it_output"), out, strict=True)
        for name, (kind, shape) in self.members.items():
            if kind == "float":
                setattr(args, name, named[name])
            elif kind != "int64_t":
                value, member = named[name], getattr(args, name)
                on_gpu = isinstance(value, Buffer)
                member.data = value.memory.address + value.offset if on_gpu else value.ctypes.data
                shift = len(value.shape) - len(shape)  # a config's arrays may come without their batch axis
                for axis, size in enumerate(shape):
                    extent, stride = (
                        (value.shape[axis + shift], value.strides[axis + shift]) if axis + shift >= 0 else (1, 0)
                    )
                    member.strides[axis] = stride if on_gpu else stride // value.itemsize
                    if not size.isdigit() and sizes.get(size, 1) == 1:
                        sizes[size] = extent
        for size, extent in sizes.items():
            setattr(args, size, extent)
        return args

    def status(self, args, workspace=None):
        """And the last error. The workspace is poisoned."""
        size = ctypes.c_size_t()
        status = self.c.it_workspace_size(ctypes.byref(args), None, ctypes.byref(size))
        if status == 0:
            memory = np.full(size.value + 16 if workspace is None else workspace, POISON, np.uint8)
            on_gpu = Allocation.of(cuda.cuda_device(0), memory) if self.on_gpu else None
            address = ctypes.c_void_p(on_gpu.address if on_gpu else memory.ctypes.data)
            status = self.c.it_run(ctypes.byref(args), None, address, ctypes.c_size_t(len(memory)))
            if on_gpu:
                cuda.cuda_device(0).synchronize(0)
        return status, self.c.it_last_error().decode()

    def __call__(self, *values, out):
        status, error = self.status(self.args(*values, out=out))
        assert status == 0, error


class ExportBench(Bench):
    """Judges exports as the kernel tests judge kernels."""

    def __init__(self, target, folder):
        super().__init__("gpu" if target == "cuda" else "host")
        self.target, self.folder, self.count = target, folder, 0

    def export(self, program, *args, **options):
        fused = program if isinstance(program, gw.Fused) else gw.fuse(program)
        self.count += 1
        (folder := self.folder / str(self.count)).mkdir()
        compiled = fused.compile(*args, **options)
        return Library(compiled, folder, self.target, arch=compiled.plan.arch)

    def fuse(self, program, **options):
        assert isinstance(program, Library) and not options
        return program
