"""The command line, as it behaves on a machine without a GPU."""

import json
import os
import py_compile
import re
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import gemmweave as gw
from gemmweave import progress
from gemmweave.cli.job import Job
from gemmweave.tune import tuner
from tests.support import ROOT
from tests.support.cli import Outcome
from tests.support.harness import Data

EXAMPLES = ROOT / "examples"
ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(Path(gw.__file__).parents[1])}

LEAKY = {"tp": "LeakyRelu", "bias": {"addbias": True}, "args": [["float", "slope", 0.5]]}
NET = [{"mnk": [10000, 32, 16], "epilogue": LEAKY}, {"mnk": [10000, 8, 32]}]

MODEL = """
import gemmweave as gw
from tests.support import ROOT

@gw.fuse
def two(x, a, b, scale):
    h = gw.relu(x @ a.T)
    return h @ b.T * scale, h.to("bf16")

compiled = two.compile(gw.Spec((40, 16), "fp16"), gw.Spec((32, 16), "fp16"), gw.Spec((8, 32), "fp16"), 2.0)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("net.json").write_text(json.dumps(NET))
    Path("model.py").write_text(MODEL)


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], env=os.environ | ENVIRONMENT, capture_output=True, text=True)
    return Outcome(done.returncode, done.stdout, done.stderr)


def net_arrays(m=20):
    data = Data(dtype="fp32")
    shapes = {"x": (m, 16), "w0": (32, 16), "bias0": (32,), "w1": (8, 32)}
    return {name: data.integers(*shape) for name, shape in shapes.items()}


def net_result(x, w0, bias0, w1, slope0=0.5):
    z = x @ w0.T + bias0
    return np.where(z < 0, slope0 * z, z) @ w1.T


# run


def test_without_a_gpu_or_pytorch_the_example_runs_on_the_emulator_and_states_its_cap():
    script = "import sys; sys.modules['torch'] = None; from gemmweave import progress; progress.PATIENCE = 3600; "
    script += "import gemmweave.__main__"
    done = python("-c", script, "run", EXAMPLES / "mlp.json")
    assert (done.status, done.err) == (0, "")
    assert done.line("kernel").startswith("1 wgmma kernel for sm_90")
    capped = int(re.fullmatch(r"no GPU .*emulator; M is capped at (\d+)", done.line("device"))[1])
    assert done.line("check").startswith(f"passed: all {capped * 16} elements")
    assert re.match(r"[\d.]+ \w+, \S+ TFLOP/s .*on the CPU", done.line("time"))


def test_without_a_compiler_numpy_computes_and_says_so(cli, monkeypatch):
    monkeypatch.setenv("CXX", "/nonexistent")
    done = cli("run net.json")
    assert done.status == 0
    assert "wgmma kernel" in done.line("kernel")
    assert "NumPy computes the result, and the kernel is not run" in done.line("device")
    assert done.line("check").startswith("passed: all 80000 ")
    assert "no C++ compiler" in cli("info").line("emulator")
    assert "needs a C++17 compiler" in cli("run net.json --device emulator").err


def test_sizes_that_are_asked_of_the_emulator_are_not_capped(cli):
    done = cli("run net.json --device emulator --m 1100 --batch 2 --arch sm_80 --copy sync")
    assert done.status == 0
    assert "M=1100, batch 2" in done.line("program")
    assert "mma.sync kernel for sm_80" in done.line("kernel")
    assert done.line("check").startswith(f"passed: all {2 * 1100 * 8} ")


def test_no_rows(cli):
    assert cli("run net.json --m 0").line("check").startswith("passed: all 0 ")


def test_tune_covers_each_range_that_is_asked_for_and_explain_uses_it(cli, monkeypatch):
    monkeypatch.setattr(tuner, "PROPOSALS", 2)
    monkeypatch.setattr(tuner, "NEIGHBOURS", 0)
    done = cli("tune net.json --emulator --m 100 110 --m-min 20 --m-max 40 --output team.json")
    assert done.status == 0 and "GEMMWEAVE_TUNING" in done.out
    assert [entry["m"] for entry in json.loads(Path("team.json").read_text())["entries"]] == [
        [17, 32],
        [33, 48],
        [97, 128],
    ]
    Path("team.json").write_text(Path("team.json").read_text().replace('"emulator"', '"Some GPU"'))
    assert "tuned" not in cli("explain net.json --m 100").out
    monkeypatch.setenv("GEMMWEAVE_TUNING", "team.json")
    assert "tuned, for M from 97 to 128" in cli("explain net.json --m 100").out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "tuning needs the GPU"),
        ("--emulator --m-min 9", "--m-min needs an --m-max"),
        ("--emulator --budget 0", "budget is 0"),
        ("--emulator --output net.json", "no tuning file.*Nothing was overwritten"),
        ("--emulator --output .", "cannot read the file"),
    ],
)
def test_tune_refuses_before_it_starts(cli, arguments, cause):
    done = cli(f"tune net.json {arguments}")
    assert done.status == 2 and re.search(cause, done.err)
    assert json.loads(Path("net.json").read_text()) == NET


def test_a_chain_that_no_kernel_covers_runs_only_where_numpy_is_asked_for(cli):
    refused, on_numpy = (cli(f"run net.json --arch sm_75 --copy tma {device}") for device in ("", "--device cpu"))
    assert refused.status == 2
    assert "sm_75 has none" in refused.err
    assert on_numpy.status == 0
    assert on_numpy.line("kernel").startswith("none: ")


@pytest.mark.parametrize("fault", [1.0, np.nan])
@pytest.mark.parametrize("m", [20, 10000])
def test_one_wrong_element_fails_the_run_and_saves_nothing(cli, monkeypatch, fault, m):
    right = Job.__call__

    def wrong(job):
        (y,) = right(job)
        y[-1, -1] += fault
        return (y,)

    monkeypatch.setattr(Job, "__call__", wrong)
    done = cli(f"run net.json --device cpu --m {m} --output y.npy")
    assert done.status == 1
    assert done.line("check").startswith(f"FAILED: 1 of {m * 8} ")
    assert not Path("y.npy").exists()


# --inputs and --output


@pytest.mark.parametrize("device", ["cpu", "emulator"])
def test_the_users_arrays_are_cast_and_the_result_is_saved(cli, device):
    arrays = net_arrays()
    np.savez("in.npz", **arrays | {"x": arrays["x"].astype(np.float64), "w1": arrays["w1"].astype(int)}, slope0=2)
    assert cli(f"run net.json --inputs in.npz --output y.npy --device {device}").status == 0
    assert np.load("y.npy").dtype == np.float16
    np.testing.assert_array_equal(np.load("y.npy"), net_result(**arrays, slope0=2))


def test_a_capped_run_still_saves_every_row_of_the_users_data(cli):
    arrays = net_arrays(3000)
    np.savez_compressed("in.npz", **arrays)
    done = cli("run net.json --inputs in.npz --output y.npy")
    assert "capped" in done.line("device")
    assert "all 3000 rows computed by NumPy" in done.line("saved")
    np.testing.assert_array_equal(np.load("y.npy"), net_result(**arrays))


def test_bf16_arrays_are_read_though_npz_forgets_their_type(cli):
    types = {"A_tp": "bf16", "B_tp": "bf16", "C_tp": "bf16"}
    Path("bf16.json").write_text(json.dumps([{"mnk": [4, 4, 4], **types}] * 2))
    x = np.arange(16).reshape(4, 4).astype(ml_dtypes.bfloat16)
    np.savez("in.npz", x=x, w0=np.eye(4), w1=2 * np.eye(4))
    assert cli("run bf16.json --inputs in.npz --output y.npy --device cpu").status == 0
    assert np.load("y.npy").dtype == np.float32
    np.testing.assert_array_equal(np.load("y.npy"), 2 * x.astype(np.float32))


def identity_config(dtype):
    Path("same.json").write_text(json.dumps([{"mnk": [4, 4, 4], "A_tp": dtype, "B_tp": dtype, "C_tp": dtype}]))


@pytest.mark.parametrize("config", ["fp16", "bf16", "e4m3", "e5m2"])
@pytest.mark.parametrize("stored", ["bfloat16", "float8_e5m2"])
def test_types_that_the_file_identifies_give_their_values_and_so_does_the_output(cli, stored, config):
    identity_config(config)
    x = np.asfortranarray(np.arange(-8, 8).reshape(4, 4) / 2)
    np.savez_compressed("in.npz", x=x.astype(getattr(ml_dtypes, stored)), w0=np.eye(4))
    assert cli("run same.json --inputs in.npz --output y.npy --device cpu").status == 0
    np.savez("again.npz", x=np.load("y.npy"), w0=np.eye(4))
    assert cli("run same.json --inputs again.npz --output y.npy --device cpu").status == 0
    np.testing.assert_array_equal(np.load("y.npy"), x)


@pytest.mark.parametrize(
    ("stored", "config"),
    [("float8_e4m3fn", "e5m2"), ("float8_e4m3fn", "e4m3"), ("float8_e4m3fnuz", "e4m3"), ("V2", "bf16"), ("V1", "e4m3")],
)
def test_bytes_of_no_stated_type_are_not_guessed_at(cli, stored, config):
    identity_config(config)
    np.savez("in.npz", x=np.zeros((4, 4), getattr(ml_dtypes, stored, stored)), w0=np.eye(4))
    assert_one_message(cli("run same.json --inputs in.npz --device cpu"), r"does not say its type.*x.astype\(")


def test_inputs_that_saturate_are_reported(cli):
    identity_config("e4m3")
    np.savez("in.npz", x=np.full((4, 4), 1000), w0=np.eye(4))
    done = cli("run same.json --inputs in.npz --device cpu")
    assert done.status == 0 and "warning: in.npz: x holds values beyond e4m3's largest, 448" in done.err


# No command replaces a file that it reads

READER = """
import numpy as np
import gemmweave as gw
from tests.support import ROOT
import empty_neighbour, cached_neighbour

gw.load("net.json")
np.load("table.npy")
compiled = gw.fuse(lambda x, w: x @ w.T).compile(gw.Spec((8, 16), "fp16"), gw.Spec((8, 16), "fp16"))
"""


@pytest.fixture
def reader():
    """A program that reads files in several ways."""
    Path("reader.py").write_text(READER)
    Path("empty_neighbour.py").touch()
    Path("cached_neighbour.py").write_text("WIDTH = 16")
    py_compile.compile("cached_neighbour.py")
    np.save("table.npy", np.arange(3))
    yield "reader.py:compiled"
    for name in ("empty_neighbour", "cached_neighbour"):
        sys.modules.pop(name, None)


def assert_kept(cli, command, file, cause="would replace the inputs"):
    before = Path(file).read_bytes()
    assert_one_message(cli(command), cause)
    assert Path(file).read_bytes() == before


@pytest.mark.parametrize("name", ["net.json", "folder/../net.json", "soft", "hard", "here/net.json"])
def test_run_keeps_its_config_by_any_name(cli, name):
    Path("folder").mkdir()
    Path("soft").symlink_to("net.json")
    Path("hard").hardlink_to("net.json")
    Path("here").symlink_to(".")
    assert_kept(cli, f"run net.json --device cpu --output {name}", name)


@pytest.mark.parametrize("file", ["reader.py", "empty_neighbour.py", "cached_neighbour.py", "net.json", "table.npy"])
def test_run_keeps_all_that_a_python_program_reads(cli, reader, file):
    assert_kept(cli, f"run {reader} --device cpu --output {file}", file)


def test_run_keeps_the_tuning_file(cli, monkeypatch):
    Path("team.json").write_text('{"version": 1, "entries": []}')
    monkeypatch.setenv("GEMMWEAVE_TUNING", "team.json")
    assert_kept(cli, "run net.json --device cpu --output team.json", "team.json", "is the tuning file")


def test_run_leaves_a_pipe_a_pipe(cli):
    os.mkfifo("pipe")
    assert_one_message(cli("run net.json --device cpu --output pipe"), "a device or a pipe")
    assert Path("pipe").is_fifo()


def test_tune_keeps_an_empty_module_and_a_file_with_its_locks_name(cli, reader):
    assert_kept(cli, f"tune {reader} --emulator --budget 0.01 --output empty_neighbour.py", "empty_neighbour.py")
    Path("net.lock").write_text(json.dumps(NET))
    assert_kept(cli, "tune net.lock --emulator --budget 0.01 --output net", "net.lock", "in the way")


# fp32


@pytest.fixture
def fp32_net():
    Path("fp32.json").write_text('[{"mnk": [64, 16, 16], "A_tp": "fp32", "B_tp": "fp32", "C_tp": "fp32"}]')
    return "fp32.json"


@pytest.mark.parametrize("device", ["cpu", "emulator"])
@pytest.mark.parametrize(("flag", "wanted"), [("", 1 + 2**-12), ("--tf32", 1)])
def test_run_rounds_fp32_operands_only_under_tf32(cli, fp32_net, device, flag, wanted):
    np.savez("in.npz", x=np.full((64, 16), 1 + 2**-12), w0=np.eye(16))
    assert cli(f"run {fp32_net} --device {device} --inputs in.npz --output y.npy {flag}").status == 0
    assert (np.load("y.npy") == wanted).all()


def test_explain_generate_and_tune_take_tf32(cli, fp32_net, tuning_file):
    specs = gw.Spec((64, 16), "fp32"), gw.Spec((16, 16), "fp32")
    for flag, tf32 in (("", False), ("--tf32", True)):
        source = gw.load(fp32_net, tf32=tf32).compile(*specs).source
        assert cli(f"explain {fp32_net} --source {flag}").out.strip() == source.strip()
        assert cli(f"generate {fp32_net} out --target onednn {flag}").status == 0
        assert ("as_tf32(" in Path("out/fp32_api.cpp").read_text()) == tf32
    assert cli(f"tune {fp32_net} --emulator --budget 0.01 --tf32").status == 0
    (entry,) = json.loads(tuning_file.read_text())["entries"]
    assert "v2 = v0 @ v1.T in tf32" in entry["program"]
    assert_one_message(cli(f"explain {fp32_net} --arch sm_75"), "needs sm_80")


def test_without_the_flag_a_python_program_keeps_its_own_tf32(cli):
    Path("model.py").write_text(MODEL.replace("fp16", "fp32").replace("2.0)", "2.0, tf32=True)"))
    assert cli("explain model.py:compiled --source") == cli("explain model.py:compiled --source --tf32")


# Python programs


def test_a_python_program_with_two_outputs(cli):
    done = cli("run model.py:compiled --m 33 --output y.npz")
    assert done.status == 0
    assert done.line("program").startswith("two, M=33")
    with np.load("y.npz") as saved:
        assert {name: array.shape for name, array in saved.items()} == {"y0": (33, 8), "y1": (33, 32)}


def test_a_python_program_imports_its_neighbours(cli):
    Path("project").mkdir()
    Path("project/neighbouring_model.py").write_text(MODEL)
    Path("project/entry.py").write_text("from neighbouring_model import compiled")
    assert cli("explain project/entry.py:compiled").out.startswith("two for sm_90")


def test_the_python_example(cli):
    done = cli("explain", f"{EXAMPLES / 'block.py'}:compiled")
    assert done.out.startswith("block for sm_90, at M=4096: fused into 1 kernel")


# explain, info and help


def test_explain_follows_its_options(cli):
    done = cli("explain net.json --arch sm_80 --copy sync --m 64 --batch 3")
    assert done.out.startswith("net for sm_80, at M=64, batch 3: fused into 1 kernel")
    assert done.line("  w0").startswith("copy sync")


def test_explain_prints_the_source_and_nothing_else(cli):
    specs = [gw.Spec(array.shape, "fp16") for array in net_arrays(10000).values()]
    assert cli("explain net.json --source").out.strip() == gw.load("net.json").compile(*specs).source.strip()


def test_info(cli, monkeypatch):
    monkeypatch.setenv("GEMMWEAVE_CACHE", "/some/where")
    done = cli("info")
    assert done.line("gemmweave").startswith(gw.__version__)
    assert re.fullmatch(r"\d+\.\d+", done.line("NVRTC"))
    assert done.line("GPU") == "none: the test hides it"
    assert done.line("cache") == "/some/where, at most 512 MB"
    assert cli("--version") == (0, f"{gw.__version__}\n", "")


@pytest.mark.parametrize("command", ["run", "explain", "generate", "tune", "info"])
def test_help_shows_an_example(cli, command):
    assert f"Example: gemmweave {command}" in cli(f"{command} --help").out


# Bad input


def assert_one_message(done, cause):
    assert done.status == 2
    assert re.fullmatch(f"error: .*{cause}.*\n", done.err)


BAD_COMMANDS = {
    "run absent.json": "absent.json: cannot read the file",
    "explain model.py": "model.py:name",
    "explain absent.py:f": "absent.py: there is no such file",
    "explain model.py:compile": "did you mean 'compiled'",
    "explain broken.py:f": "broken.py raised ZeroDivisionError",
    "explain model.py:compiled --batch 2": "--batch applies to configs",
    "explain net.json --arch sm_70": "arch is 'sm_70'",
    "explain net.json --copy dma": "copy is 'dma'",
    "explain net.json --arch sm_80 --copy tma": "sm_80 has none",
    "run net.json --device cuda": "--device cuda needs a GPU",
    "run net.json --inputs absent.npz": "cannot read absent.npz",
    "run net.json --inputs net.json": "net.json is damaged or no .npz file",
    "run net.json --inputs cut.npz": "cut.npz is damaged",
    "run net.json --inputs one.npy": "holds a single array",
    "run net.json --inputs in.npz --m 4": "--m and --batch cannot go with --inputs",
    "run net.json --inputs in.npz --output in.npz": "would replace the inputs",
    "run net.json --output absent/y.npy": "in no existing folder",
    "run net.json --output .": "is a folder",
}


@pytest.mark.parametrize("command", BAD_COMMANDS)
def test_a_bad_command_gets_one_message(cli, command):
    np.savez("in.npz", **net_arrays())
    np.save("one.npy", np.ones(3))
    Path("cut.npz").write_bytes(Path("in.npz").read_bytes()[:1000])
    Path("broken.py").write_text("1 / 0")
    assert_one_message(cli(command), BAD_COMMANDS[command])


BAD_ARRAYS = {
    "lacks w1": {"w1": None},
    "holds 'bais0'.*did you mean 'bias0'": {"bais0": np.ones(32)},
    r"w0 has shape \(16, 32\)": {"w0": np.ones((16, 32))},
    r"x has shape \(\)": {"x": 1.0},
    "x has the type complex": {"x": np.ones((4, 16), complex)},
    "x holds values beyond fp16's largest": {"x": np.full((4, 16), 1e6)},
    "slope0 has shape.*a single number": {"slope0": np.ones(2)},
    "no .npz file of numeric arrays": {"x": np.array([{}])},
}


@pytest.mark.parametrize("cause", BAD_ARRAYS)
def test_bad_arrays_get_one_message(cli, cause):
    np.savez(
        "in.npz", **{name: array for name, array in (net_arrays() | BAD_ARRAYS[cause]).items() if array is not None}
    )
    assert_one_message(cli("run net.json --inputs in.npz"), cause)


@pytest.mark.parametrize("option", ["--m -1", "--m many", "--batch 0", "--device tpu", "--rows 4"])
def test_a_bad_option_is_named(cli, option):
    done = cli(f"run net.json {option}")
    assert done.status == 2
    assert option.split()[0] in done.err


def test_a_real_process_prints_no_traceback():
    Path("net.json").write_text('{"0": {"mnk": [1, 2]}}')
    assert_one_message(python("-m", "gemmweave", "run", "net.json"), r"net.json: 0.mnk: .*\[M, N, K\]")


def test_a_method_means_what_it_did_when_the_program_was_compiled(cli):
    Path("swap.py").write_text(
        "import gemmweave as gw\n"
        "layer = gw.fuse(lambda x, w: x @ w.transpose(0, 1))\n"
        "compiled = layer.compile(gw.Spec((40, 16), 'fp16'), gw.Spec((32, 16), 'fp16'))\n"
    )
    assert cli("run swap.py:compiled --device cpu").line("check").startswith("passed: all 1280 elements")


def test_long_work_says_so_in_a_pipe(cli, monkeypatch, capsys):
    def export(*_, **__):
        """Lasts until the first line is there."""
        deadline = time.monotonic() + 60
        while not (lines := capsys.readouterr().err) and time.monotonic() < deadline:
            time.sleep(0.01)
        assert lines.startswith("generating")

    monkeypatch.setattr(progress, "PATIENCE", 0)
    monkeypatch.setattr(Job, "compile", lambda _: SimpleNamespace(export=export))
    assert cli("generate net.json out").status == 0


def test_generate_writes_a_project(cli, tmp_path):
    (config := tmp_path / "net.json").write_text('[{"mnk": [64, 32, 16]}]')
    assert cli(f"generate {config} {tmp_path}/out --target onednn --name mine").status == 0
    assert "mine_run" in (tmp_path / "out" / "mine_api.h").read_text()
    assert "one of cuda, onednn" in cli(f"generate {config} {tmp_path}/out --target sycl").err
