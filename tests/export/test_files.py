"""What an export writes, and what it leaves alone."""

import json
import os
import re
import resource
import shutil
from itertools import count
from pathlib import Path

import numpy as np
import pytest

import gemmweave as gw
from gemmweave.export.folder import MANIFEST, write_folder
from gemmweave.target.architectures import GPUS
from gemmweave.tune import saved
from tests.support import programs

pytestmark = pytest.mark.usefixtures("plans_only")


def compiled(dtype="fp16", function=programs.product, **options):
    return gw.fuse(function).compile(*programs.chain_specs(300, [64, 128], dtype), **options)


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def architectures(folder):
    return sorted(path.name for path in (folder / "kernels").iterdir() if path.is_dir())


@pytest.mark.parametrize("target", ["cuda", "onednn"])
def test_the_output_is_deterministic_and_holds_no_path(tmp_path, target):
    for name in "ab":
        compiled().export(tmp_path / name, target, arch="sm_90")
    files = contents(tmp_path / "a")
    assert files == contents(tmp_path / "b")
    roots = (str(tmp_path), str(Path(gw.__file__).parent))
    assert not [name for name, text in files.items() if any(root.encode() in text for root in roots)]


@pytest.mark.sample(0)
def test_every_architecture_that_has_the_types_is_included(few_kernels, tmp_path):
    compiled().export(tmp_path / "all")
    compiled("e4m3").export(tmp_path / "fp8")
    compiled(arch="sm_80").export(tmp_path / "one")
    assert architectures(tmp_path / "all") == sorted(GPUS)
    assert architectures(tmp_path / "fp8") == ["sm_100", "sm_120", "sm_89", "sm_90"]
    assert architectures(tmp_path / "one") == ["sm_80"]
    with pytest.raises(gw.UnsupportedError, match="needs sm_89"):
        compiled("e4m3").export(tmp_path / "none", arch="sm_80")
    with pytest.raises(gw.UnsupportedError, match="needs sm_80"):
        compiled("fp32").export(tmp_path / "none", arch="sm_75")
    assert not (tmp_path / "none").exists()


@pytest.mark.sweep
def test_fp32_leaves_out_the_architecture_without_tf32(few_kernels, tmp_path):
    compiled("fp32").export(tmp_path)
    assert architectures(tmp_path) == sorted(set(GPUS) - {"sm_75"})


@pytest.mark.sample(0)
def test_the_ranges_of_every_case_cover_all_sizes_once(tmp_path):
    specs = gw.Spec((3, 300, 2048), "fp16"), gw.Spec((3, 256, 2048), "fp16"), gw.Spec((256,), "fp16")
    gw.fuse(programs.linear).compile(*specs).export(tmp_path, arch="sm_90")
    for table in re.findall(r"variants\[\] = \{(.*?)\n\};", (tmp_path / "kernels/sm_90/cases.cuh").read_text(), re.S):
        ranges = [
            list(map(float, each))
            for each in re.findall(r"\{(\w+), (\w+), (\w+), (\w+),", table.replace("INT64_MAX", "inf"))
        ]
        for m in (1, 16, 17, 300, 32769, 1 << 30):
            for batch in (1, 2, 5, 300, 70_000):
                assert sum(a <= m <= b and c <= batch <= d for a, b, c, d in ranges) == 1


def test_saved_tuning_is_used_for_a_config_too(tmp_path, tuning_file):
    (tmp_path / "one.json").write_text('[{"mnk": [300, 128, 64]}]')
    specs = programs.chain_specs(5000, [64, 128])
    plan = {"schedule": "cooperative", "tile_m": 64, "tile_n": 48, "band": 7}
    saved.save(tuning_file, saved.entry_for(gw.load(tmp_path / "one.json").compile(*specs).plan.problem, "H100", plan))
    gw.load(tmp_path / "one.json").compile(*programs.chain_specs(300, [64, 128])).export(tmp_path / "out", arch="sm_90")
    files = contents(tmp_path / "out" / "kernels" / "sm_90")
    labels = re.findall(r"\{(\w+)::kernel\};  // tuned", files["cases.cuh"].decode())
    assert labels and all(b"band=7" in files[f"{label}.cuh"] for label in labels)


def test_other_files_survive_and_stale_ones_go(tmp_path):
    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels" / "notes.txt").write_text("mine")
    compiled().export(tmp_path, arch="sm_80")
    (tmp_path / "kernels" / "sm_80" / "gemm0.cuh").write_text("edited")
    compiled().export(tmp_path, arch="sm_90")
    assert contents(tmp_path / "kernels" / "sm_80") == {"gemm0.cuh": b"edited"}
    assert (tmp_path / "kernels" / "notes.txt").read_text() == "mine"
    assert not (tmp_path / "sample" / "kernels" / "sm_80").exists()


@pytest.mark.parametrize("obstacle", ["own file", "edited file", "link", "linked folder", "file for a folder"])
def test_a_file_in_the_way_stops_the_export_before_it_writes(tmp_path, obstacle):
    (out := tmp_path / "out").mkdir()
    (tmp_path / "elsewhere").mkdir()
    if obstacle == "edited file":
        compiled().export(out, "onednn")
    if obstacle.startswith("link"):
        (out / ("README.md" if obstacle == "link" else "sample")).symlink_to(tmp_path / "elsewhere")
    else:
        (out / ("support" if "folder" in obstacle else "CMakeLists.txt")).write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(gw.ArgumentError, match="Nothing was written"):
        compiled("bf16").export(out, "onednn")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("earlier", [False, True])
def test_an_export_that_ran_out_of_room_changes_nothing_and_works_again(tmp_path, earlier):
    program, out = compiled("bf16"), tmp_path / "out"
    program.export(tmp_path / "wanted", "onednn")
    if earlier:
        compiled().export(out, "onednn", name="other")
    before, limits = contents(out), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1024, limits[1]))
    try:
        with pytest.raises(gw.ArgumentError, match="File too large"):
            program.export(out, "onednn")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(out) == before
    program.export(out, "onednn")
    assert contents(out) == contents(tmp_path / "wanted")


def test_after_a_kill_at_any_step_another_export_works_and_spares_the_users_files(tmp_path, monkeypatch):
    first, second, third = ({"same": "0", "changed": each, f"{each}/own": each} for each in "123")
    out, snapshots = tmp_path / "out", (tmp_path / str(index) for index in count())
    write_folder(out, first | {"edited": "1"})
    (out / "edited").write_text("mine")

    def then_snapshot(step):
        """A copy of the folder is what a kill just after this step would leave."""

        def stepped(path, *arguments, **keywords):
            result = step(path, *arguments, **keywords)
            shutil.copytree(out, next(snapshots))
            return result

        return stepped

    with monkeypatch.context() as patched:
        for name in ("open", "write_bytes", "unlink", "replace", "rmdir"):
            patched.setattr(Path, name, then_snapshot(getattr(Path, name)))
        write_folder(out, second)
    assert len(os.listdir(tmp_path)) > 10
    for left in tmp_path.iterdir():
        write_folder(left, third)
        texts = {name: content.decode() for name, content in contents(left).items() if name != MANIFEST}
        assert texts == third | {"edited": "mine"}


def test_a_list_of_files_cannot_reach_outside_its_folder(tmp_path):
    compiled().export(tmp_path / "out", "onednn")
    manifest = json.loads((tmp_path / "out" / MANIFEST).read_text())
    assert manifest["version"] == 1
    (tmp_path / "victim").write_bytes((tmp_path / "out" / "README.md").read_bytes())
    manifest["files"] |= dict.fromkeys(("../victim", str(tmp_path / "victim")), manifest["files"]["README.md"])
    (tmp_path / "out" / MANIFEST).write_text(json.dumps(manifest))
    compiled().export(tmp_path / "out", "onednn")
    assert (tmp_path / "victim").exists()


def test_names_stay_text(tmp_path):
    def program(int, m):
        return int @ m.T

    program.__name__ = 'a */ #include "x" \\\n${b}'
    compiled(function=program).export(tmp_path, "onednn")
    assert b"a_include_x_b_input int_2;" in (tmp_path / "a_include_x_b_api.h").read_bytes()
    assert not any(b"${b}" in text for text in contents(tmp_path).values())


def test_exact_names_come_first_and_none_hides_a_type(tmp_path):
    def default(default_program_input, W, w):
        return default_program_input @ W.T @ w.T

    gw.fuse(default).compile(*programs.chain_specs(8, [16, 32, 48])).export(tmp_path, "onednn")
    header = (tmp_path / "default_program_api.h").read_text()
    assert "/* Argument 2, W */\n  default_program_input w_2; /* fp16 [32, 16] */" in header
    assert " w; /* fp16 [48, 32] */" in header and " default_program_input_2;" in header


@pytest.mark.parametrize(
    ("x", "strides"),
    [
        (np.ones(32, np.float16)[None], "{32, 1}"),
        (np.ones((0, 32), np.float16), "{32, 1}"),
        (gw.Spec((3, 0, 32), "fp16"), "{m * 32, 32, 1}"),
        (np.ones((5, 32), np.float16)[None], "{m * 32, 32, 1}"),
        (gw.Spec((1, 32), "fp16", "col"), "{1, m}"),
        (np.broadcast_to(np.ones(32, np.float16), (5, 32)), "{0, 1}"),
    ],
)
def test_default_strides_of_axes_with_one_element_or_none(tmp_path, x, strides):
    gw.fuse(lambda x, w: x @ w.T).compile(x, gw.Spec((16, 32), "fp16")).export(tmp_path, "onednn")
    assert f"a.x = {{nullptr, {strides}}};" in (tmp_path / "support" / "arguments.hpp").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"target": "sycl"}, "one of cuda, onednn"),
        ({"name": "My-Net"}, "lower-case letters"),
        ({"arch": ["sm_70"]}, "arch is 'sm_70'"),
        ({"m": 0}, "m is 0"),
    ],
)
def test_bad_options_are_named(tmp_path, arguments, message):
    with pytest.raises(gw.ArgumentError, match=message):
        compiled().export(tmp_path / "out", **arguments)
    assert not (tmp_path / "out").exists()
