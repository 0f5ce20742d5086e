"""The disk cache: hits, damage, folders that cannot be written, and processes that race."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import gemmweave as gw
from gemmweave.runtime import nvrtc
from gemmweave.runtime.cache import cache_folder, cached
from tests.support import ROOT
from tests.support.programs import chain_specs, relu_chain


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMWEAVE_CACHE", str(tmp_path / "new" / "cache"))
    return tmp_path / "new" / "cache"


@pytest.fixture
def builds(monkeypatch):
    """Grows each time that NVRTC runs."""
    seen, real = [], nvrtc._compile
    monkeypatch.setattr(nvrtc, "_compile", lambda *arguments: seen.append(arguments) or real(*arguments))
    return seen


def compile_afresh(arch="sm_80"):
    """With a new function, which remembers nothing."""
    return gw.fuse(relu_chain, arch=arch).compile(*chain_specs(16, (16, 16, 16))).explain()


def test_a_hit_does_not_compile_and_keeps_the_compilers_report(folder, builds):
    assert compile_afresh() == compile_afresh()
    assert len(builds) == 1 and len(list(folder.iterdir())) == 2  # the plan and the kernel


def test_another_architecture_or_a_changed_header_is_a_miss(folder, builds, monkeypatch):
    compile_afresh()
    compile_afresh("sm_75")
    edited = {name: text + "\n// edited\n" for name, text in nvrtc.library_headers().items()}
    monkeypatch.setattr(nvrtc, "library_headers", lambda: edited)
    compile_afresh()
    assert len(builds) == 3


DAMAGE = {
    "empty": lambda content: b"",
    "cut short": lambda content: content[: len(content) // 2],
    "cut in its checksum": lambda content: content[:10],
    "one bit": lambda content: content[:-1] + bytes([content[-1] ^ 1]),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_built_again_and_mended(folder, builds, damage):
    expected = compile_afresh()
    for entry in folder.iterdir():
        entry.write_bytes(DAMAGE[damage](entry.read_bytes()))
    assert compile_afresh() == compile_afresh() == expected
    assert len(builds) == 2


def test_a_folder_that_cannot_be_written_costs_only_time(tmp_path, monkeypatch, builds):
    (tmp_path / "file").touch()  # permissions would not stop root
    monkeypatch.setenv("GEMMWEAVE_CACHE", str(tmp_path / "file" / "cache"))
    assert compile_afresh() == compile_afresh()
    assert len(builds) == 2


def test_an_entry_that_cannot_be_replaced_leaves_no_litter(folder):
    cached(["key"], lambda: b"content")
    (entry,) = folder.iterdir()
    entry.unlink()
    entry.mkdir()
    assert cached(["key"], lambda: b"again") == b"again"
    assert list(folder.iterdir()) == [entry]


def test_a_failed_build_is_not_remembered(folder):
    with pytest.raises(ZeroDivisionError):
        cached(["key"], lambda: 1 / 0)
    assert cached(["key"], lambda: b"content") == b"content"


def test_the_parts_of_a_key_do_not_run_together(folder):
    assert [cached(["ab", "c"], lambda: b"1"), cached(["a", "bc"], lambda: b"2")] == [b"1", b"2"]


def test_the_entries_used_longest_ago_go_and_the_users_files_stay(folder, monkeypatch):
    monkeypatch.setenv("GEMMWEAVE_CACHE_MB", "1")
    folder.mkdir(parents=True)
    (folder / "weights.bin").write_bytes(bytes(2 << 20))
    built = []
    for key in "abcadacb":  # three fit
        cached([key], lambda key=key: built.append(key) or bytes(300_000))
        for entry in folder.iterdir():  # a file's clock may be too coarse to tell these apart
            os.utime(entry, (0, entry.stat().st_mtime - 10))
    assert "".join(built) == "abcdb"
    assert len(list(folder.iterdir())) == 4 and (folder / "weights.bin").exists()


def test_small_entries_keep_the_bound_without_a_scan_each(folder, monkeypatch):
    monkeypatch.setenv("GEMMWEAVE_CACHE_MB", "1")
    scans, listdir = [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: scans.append(path) or listdir(path))
    for index in range(600):
        cached([str(index)], lambda: bytes(2000))
    assert len(scans) < 150 and sum(each.stat().st_size for each in folder.iterdir()) <= 1.01 * 2**20


def test_a_bound_that_is_no_number(folder, monkeypatch):
    monkeypatch.setenv("GEMMWEAVE_CACHE_MB", "2 GB")
    with pytest.raises(gw.ArgumentError, match="GEMMWEAVE_CACHE_MB is '2 GB'"):
        cached(["key"], bytes)


def test_where_the_cache_is(folder, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "/xdg")
    monkeypatch.setenv("HOME", "/home/someone")
    assert cache_folder() == folder
    monkeypatch.delenv("GEMMWEAVE_CACHE")
    assert cache_folder() == Path("/xdg/gemmweave")
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert cache_folder() == Path("/home/someone/.cache/gemmweave")


RACER = """
import sys
import gemmweave as gw
from tests.support import ROOT
from gemmweave.runtime.cache import cached
from tests.support.programs import chain_specs, relu_chain

print("ready", flush=True)
sys.stdin.read()
for index in range(50):
    content = bytes([index]) * 100_000
    assert cached([str(index)], lambda: content) == content
print(gw.fuse(relu_chain, arch="sm_80").compile(*chain_specs(16, (16, 16, 16))).explain(), end="")
"""


@pytest.mark.sample(0)
def test_eight_processes_share_one_empty_cache(folder):
    path = os.pathsep.join([str(Path(gw.__file__).parents[1]), str(ROOT)])
    environment = os.environ | {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": ""}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    racers = [subprocess.Popen([sys.executable, "-c", RACER], env=environment, **pipes) for _ in range(8)]
    ready = [racer.stdout.readline() for racer in racers]
    for racer in racers:
        racer.stdin.close()  # the starting signal
    reports = set()
    for racer in racers:
        with racer:
            reports.add(racer.stdout.read())
    assert ready == ["ready\n"] * 8
    assert [racer.returncode for racer in racers] == [0] * 8
    assert len(reports) == 1 and "fused into 1 kernel" in reports.pop()
    assert [entry.suffix for entry in folder.iterdir()] == [".bin"] * 52


def test_a_warm_start_searches_for_no_plan_and_imports_little(tmp_path):
    script = """
import sys, gemmweave as gw
from gemmweave.partition import search
if sys.argv[1] == "warm":
    search._Search = None
shapes = (64, 512), (1024, 512), (512, 1024)
fused = gw.fuse(lambda x, a, b: gw.gelu(x @ a.T) @ b.T, arch="sm_90")
compiled = fused.compile(*(gw.Spec(each, "bf16") for each in shapes))
assert not {"ml_dtypes", "rich", "filelock", "typer"} & set(sys.modules)
print(compiled.explain())
"""
    environment = os.environ | {"GEMMWEAVE_CACHE": str(tmp_path), "PYTHONPATH": str(Path(gw.__file__).parents[1])}
    cold, warm = (
        subprocess.run(
            [sys.executable, "-c", script, start], env=environment, stdout=subprocess.PIPE, check=True
        ).stdout
        for start in ("cold", "warm")
    )
    assert warm == cold and b"Cut here: the plan pins" not in warm
