"""Config files: every key and default, files as people save them, and files that are wrong."""

import inspect
import json
import math
import re
import time
from contextlib import suppress
from itertools import pairwise

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings

import gemmweave as gw
from gemmweave.frontend.config import read_config
from tests.support.fuzzing import FUZZ, damaged, texts
from tests.support.harness import graph_of, wide
from tests.support.programs import chain_specs


@pytest.fixture
def write(tmp_path):
    """Saves bytes or text as they are, and anything else as JSON."""

    def write(content, name="net.json"):
        text = content if isinstance(content, str | bytes) else json.dumps(content)
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return tmp_path / name

    return write


def layer(n=6, k=8, tp=None, bias=None, args=None, types=None, **keys):
    epilogue = {"tp": tp, "bias": bias and {"addbias": True, "bias_tp": bias}, "args": args}
    epilogue = {key: value for key, value in epilogue.items() if value}
    keys |= dict(zip(("A_tp", "B_tp", "C_tp"), types.split(), strict=True)) if types else {}
    return {"mnk": [5, n, k], **({"epilogue": epilogue} if epilogue else {}), **keys}


def full_config():
    """Every key, and a value other than the default wherever there is one."""
    common = {"types": "fp16 fp16 fp16", "Acc_tp": "fp16", "A_format": "Row", "C_format": "Row"}
    return {
        "0": layer(256, 8, "LeakyRelu", "vec", [["float", "slope", 0.25]], B_format="Col", **common),
        "1": layer(4, 256, "GeluTanh", "mat", B_format="Row", **common),
    }


def parameters(function):
    return str(inspect.signature(function))


# Keys and defaults


def test_only_mnk_is_needed(write, data):
    spelt_out = layer(types="fp16 fp16 fp16", Acc_tp="fp16", A_format="Row", B_format="Col", C_format="Row")
    spelt_out["epilogue"] = {"tp": "Identity", "bias": {"addbias": False, "bias_tp": "vec"}, "args": []}
    assert read_config(write({"0": layer()})) == read_config(write({"version": 1, "0": spelt_out}))
    x, w = data.integers(11, 8), data.integers(6, 8)  # M is only the default size
    y = gw.load(write({"0": layer()}))(x, w)
    assert y.dtype == np.float16
    np.testing.assert_array_equal(y, wide(x) @ wide(w).T)


def test_the_first_layers_m_is_the_default_size(write):
    chain = read_config(write([layer(), {"mnk": [99, 4, 6]}]))
    assert chain.specs()["x"].shape == (5, 8)
    assert [spec.shape for spec in chain.specs(7, batch=2).values()] == [(2, 7, 8), (2, 6, 8), (2, 4, 6)]


def test_the_signature(write):
    layers = [
        layer(8, 8, "LeakyRelu", "vec", [["float", "alpha", 1.5], ["int", "spare", 2]]),
        layer(8, 8, "Swiglu", "vec", types="fp16 fp16 e4m3"),
        layer(8, 8, "Geglu", types="e4m3 e4m3 bf16"),
    ]
    assert parameters(gw.load(write(layers))) == (
        "(x, w0, bias0, gate1, up1, gate_bias1, up_bias1, gate2, up2, *, alpha0=1.5, spare0=2.0, scale2=1.0)"
    )


def test_numbered_layers_go_in_numeric_order(write):
    layers = {str(index): layer(index + 2, index + 1) for index in range(12)}
    as_text = dict(sorted(layers.items()))  # "10" before "2"
    assert [each.n for each in read_config(write(as_text)).layers] == list(range(2, 14))


def test_named_layers_and_lists_go_in_the_files_order(write):
    first, second = layer(6, 8), layer(4, 6)
    expected = read_config(write({"0": first, "1": second}))
    assert read_config(write({"stem": first, "head": second})) == expected
    assert read_config(write([first, second])) == expected
    assert read_config(write({"20": second, "7": first})) == expected


@pytest.mark.parametrize("names", [("second", "first"), ("a", "B"), ("2", "10")], ids=str)
def test_the_error_says_where_only_example_44s_order_chains(write, names):
    later, earlier = names
    with pytest.raises(
        gw.ConfigError, match=f'K is 8.*sorted as text, as example 44 runs them: "{earlier}", "{later}"'
    ):
        read_config(write({"version": 1, later: layer(4, 6), earlier: layer(6, 8)}))
    with pytest.raises(gw.ConfigError, match="they must be equal$"):
        read_config(write({later: layer(4, 7), earlier: layer(6, 8)}))


def gelu(v):
    return v * (1 + math.erf(v / math.sqrt(2))) / 2


def silu(v):
    return v / (1 + math.exp(-v))


@pytest.mark.parametrize(
    ("tp", "arg", "meaning"),
    [
        ("Identity", None, lambda v: v),
        ("Relu", None, lambda v: max(v, 0)),
        ("Relu", 0.5, lambda v: max(v, 0.5)),
        ("LeakyRelu", None, lambda v: v),
        ("LeakyRelu", 1.3, lambda v: v if v > 0 else 1.3 * v),
        ("Gelu", None, gelu),
        ("GeluTanh", None, lambda v: v * (1 + math.tanh(math.sqrt(2 / math.pi) * (v + 0.044715 * v**3))) / 2),
        ("Silu", None, silu),
        ("Sigmoid", None, lambda v: 1 / (1 + math.exp(-v))),
        ("Tanh", None, math.tanh),
    ],
)
def test_activations_follow_the_bias_in_the_last_layer_too(write, tp, arg, meaning):
    chain = gw.load(write([layer(1, 1, tp, "vec", arg and [["float", "a", arg]], C_tp="fp32")]))
    x = np.arange(-4, 4, 0.5, np.float16)[:, None]
    y = chain(x, np.ones((1, 1), np.float16), np.array([0.25], np.float32))
    np.testing.assert_allclose(y[:, 0], [meaning(v + 0.25) for v in x[:, 0].tolist()], rtol=1e-5)


def test_an_arg_is_a_run_time_keyword_with_the_files_value_as_its_default(write):
    chain = gw.load(write([layer(1, 1, "LeakyRelu", args=[["half", "leak", 0.5], ["float", "other", 9]])]))
    one = np.ones((1, 1), np.float16)
    assert [chain(-one, one).item(), chain(-one, one, leak0=3).item()] == [-0.5, -3]


@pytest.mark.parametrize(("tp", "activation"), [("Swiglu", silu), ("Geglu", gelu)])
def test_a_gated_layer_activates_the_gate(write, data, tp, activation):
    x, gate, up, gate_bias, up_bias = arrays = [data.normal(*shape) for shape in [(5, 8), (6, 8), (6, 8), (6,), (6,)]]
    expected = np.vectorize(activation)(wide(x) @ wide(gate).T + gate_bias) * (wide(x) @ wide(up).T + up_bias)
    np.testing.assert_allclose(gw.load(write([layer(tp=tp, bias="vec")]))(*arrays), expected, rtol=1e-3, atol=1e-5)


def test_an_fp8_layer_scales_its_sum_then_adds_a_bf16_bias_and_saturates(write):
    chain = gw.load(write([layer(2, 4, bias="vec", types="e4m3 e5m2 e4m3")]))
    x, w = np.ones((1, 4), ml_dtypes.float8_e4m3fn), np.ones((2, 4), ml_dtypes.float8_e5m2)
    bias = np.array([1, 1000], ml_dtypes.bfloat16)
    assert chain(x, w, bias).dtype == x.dtype
    assert wide(chain(x, w, bias)).tolist() == [[5, 448]]
    assert wide(chain(x, w, bias, scale0=0.5)).tolist() == [[3, 448]]


def test_each_layer_rounds_to_its_c_tp_and_sums_in_fp32_whatever_acc_tp_says(write):
    layers = [layer(1, 257, types="fp16 fp16 bf16", Acc_tp="fp16"), layer(1, 1, types="bf16 bf16 fp32")]
    x = np.ones((1, 257), np.float16)
    assert gw.load(write(layers))(x, x, np.ones((1, 1), ml_dtypes.bfloat16)).item() == 256
    x = np.ones((1, 4099), np.float16)
    assert gw.load(write([layer(1, 4099, Acc_tp="fp16", C_tp="fp32")]))(x, x).item() == 4099


@pytest.mark.parametrize("tf32", [False, True])
def test_any_layer_may_be_fp32(bench, write, data, tf32):
    layers = [
        layer(24, 16, "Relu", "vec", types="fp16 fp16 fp32"),
        layer(32, 24, "Swiglu", "vec", types="fp32 fp32 fp32"),
        layer(16, 32, types="float float32 bf16"),
        layer(8, 16, types="bf16 bf16 fp32"),
    ]
    path = write(layers)
    arrays = [data.weight(*each.shape, dtype=each.dtype) for each in read_config(path).specs().values()]
    assert [each.dtype.name for each in arrays[1:]] == ["float16", *["float32"] * 6, "bfloat16"]
    assert bench.check(gw.load(path), *arrays, tf32=tf32).dtype == np.float32


def test_formats(write, data):
    path = write([layer(A_format="Col", B_format="Row", C_format="Col")])
    assert read_config(path).specs() == {"x": gw.Spec((5, 8), "fp16", "col"), "w0": gw.Spec((8, 6), "fp16")}
    x, w = data.integers(5, 8), data.integers(8, 6)
    y = gw.load(path)(x, w)
    assert y.flags.f_contiguous
    np.testing.assert_array_equal(y, wide(x) @ wide(w))


def test_biases_per_batch_and_shared_even_when_the_batch_equals_m(write, data):
    vec, mat = gw.load(write([layer(bias="vec")])), gw.load(write([layer(bias="mat")]))
    for batch in (1, 5, 3):
        x, w = data.integers(batch, 5, 8), data.integers(batch, 6, 8)
        sums = wide(x) @ wide(w).mT
        vectors, matrices = data.integers(batch, 6), data.integers(batch, 5, 6)
        np.testing.assert_array_equal(vec(x, w, vectors), sums + vectors[:, None])
        np.testing.assert_array_equal(vec(x, w, vectors[0]), sums + vectors[0])
        np.testing.assert_array_equal(mat(x, w, matrices), sums + matrices)
        np.testing.assert_array_equal(mat(x, w, matrices[0]), sums + matrices[0])


def test_bias_tp_without_addbias_adds_no_bias(write):
    assert parameters(gw.load(write([layer(epilogue={"bias": {"addbias": False, "bias_tp": "mat"}})]))) == "(x, w0)"


def test_a_loaded_chain_runs_as_a_kernel(write, data, bench):
    path = write(full_config())
    arrays = [data.weight(*spec.shape) for spec in read_config(path).specs(m=70, batch=2).values()]
    bench.check(gw.load(path), *arrays)


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "cause"),
    [
        ("x", (5, 9), "fp16", r"x has shape \(5, 9\).*\(\.\.\., 8\)"),
        ("x", (5, 8), "bf16", "x is bf16, but the config says fp16"),
        ("w0", (8, 6), "fp16", r"w0 has shape \(8, 6\).*\(\.\.\., 6, 8\)"),
        ("bias0", (6,), "fp32", "bias0 is fp32"),
        ("bias0", (5, 6), "fp16", r"bias0 has shape \(5, 6\); a vec bias is \(6,\)"),
    ],
)
def test_arrays_that_differ_from_the_config_are_refused(write, data, name, shape, dtype, cause):
    arrays = {"x": data.normal(5, 8), "w0": data.normal(6, 8), "bias0": data.normal(6)}
    with pytest.raises(gw.ArgumentError, match=cause):
        gw.load(write([layer(bias="vec")]))(**arrays | {name: data.normal(*shape, dtype=dtype)})


# Files as people save them

CLEAN = json.dumps(full_config(), indent=2)

SAME_AS_CLEAN = {
    "BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16 big-endian without a BOM": CLEAN.encode("utf-16-be"),
    "CRLF and tabs": CLEAN.replace("\n", "\r\n").replace("  ", "\t"),
    "upper case": CLEAN.upper().replace("TRUE", "true").replace("SLOPE", "slope"),
    "lower case": CLEAN.lower(),
    "snake case": CLEAN.replace("LeakyRelu", "leaky_relu").replace("GeluTanh", "gelu-tanh"),
    "full-width letters": CLEAN.replace("Row", "\uff32\uff4f\uff57"),
    "stray spaces": CLEAN.replace('"Col"', '" Col "').replace('"mnk"', '"mnk "'),
    "half": CLEAN.replace("fp16", "half"),
    "float16": CLEAN.replace("fp16", "float16"),
    "256.0": CLEAN.replace("256", "256.0"),
    "quoted numbers": CLEAN.replace("256", '"256"').replace("0.25", '"0.25"'),
    "1 for true": CLEAN.replace("true", "1"),
    "quoted flag": CLEAN.replace("true", '"True"'),
    "null for a default": CLEAN.replace('"fp16"', "null"),
}


@pytest.mark.parametrize("name", SAME_AS_CLEAN)
def test_other_spellings_give_the_clean_files_chain(write, name):
    assert SAME_AS_CLEAN[name] != CLEAN
    assert read_config(write(SAME_AS_CLEAN[name])) == read_config(write(CLEAN))


@pytest.mark.parametrize("no", [0, "0", "false", False])
def test_ways_to_say_no(write, no):
    assert read_config(write([layer(epilogue={"bias": {"addbias": no}})])).layers[0].bias is None


WRONG_FILES = {
    "line 2, column 3: JSON has no comments": '{\n  // the stem\n  "0": {"mnk": [1, 2, 3]}}',
    r"line 1, column \d+: JSON allows no trailing comma": '{"0": {"mnk": [1, 2, 3],}}',
    "line 1, column 2: JSON strings take straight double quotes": "{'0': {}}",
    "line 1, column 1: this is a Markdown fence": f"```json\n{CLEAN}\n```",
    "the file ends too early": CLEAN[:-1],
    "the file is empty": " \n",
    "byte 3 is not valid utf-8": b'{"a\xe9": 1}',
    "nests too deeply": "[" * 200_000,
    "0.MNK: this key appears twice": '{"0": {"mnk": [1, 2, 3], "MNK": [1, 2, 3]}}',
    "0: this key appears twice": '{"0": {"mnk": [1, 2, 2]}, "0": {"mnk": [1, 2, 2]}}',
    "layer 1 appears twice": {"1": layer(), "01": layer()},
    "0.epilog: unknown key; did you mean 'epilogue'": {"0": layer(epilog={})},
    "0.epilogue.bias.add_bias: unknown key.*'addbias'": {"0": layer(epilogue={"bias": {"add_bias": True}})},
    "0.epilogue.tp: unknown value \"Rleu\"; did you mean 'Relu'": {"0": layer(tp="Rleu")},
    '0.epilogue: found "Relu"; expected an object': {"0": layer(epilogue="Relu")},
    "addbias: found 2; expected true or false": [layer(epilogue={"bias": {"addbias": 2}})],
    "bias_tp: unknown value": [layer(bias="row")],
    '0.A_tp: unknown value "int8"': {"0": layer(A_tp="int8")},
    '0.Acc_tp: unknown value "fp64"': {"0": layer(Acc_tp="fp64")},
    "0.B_format: found 1; expected one of Row, Col": {"0": layer(B_format=1)},
    "0: the key mnk is missing": {"0": {}},
    "mnk: this key belongs inside a layer": layer(),
    r"0.mnk: found a list of 2; expected \[M, N, K\]": {"0": {"mnk": [1, 2]}},
    r"0.mnk\[1\]: found 2.5; expected a whole number": {"0": layer(2.5)},
    r"0.mnk\[1\]: found 0; expected a whole number from 1": {"0": layer(0)},
    r"0.mnk\[2\]: found true": {"0": layer(k=True)},
    r"0.mnk\[2\]: found NaN": {"0": layer(k=math.nan)},
    r"1.mnk\[2\]: K is 7, but the previous layer's N is 6": {"0": layer(), "1": layer(k=7)},
    "1.A_tp: fp16 differs from the previous layer's C_tp, bf16": {"0": layer(C_tp="bf16"), "1": layer(k=6)},
    "1.A_tp: fp16 differs from the previous layer's C_tp, fp32": {"0": layer(C_tp="fp32"), "1": layer(k=6)},
    "0.B_tp: fp16 does not go with A_tp fp32": {"0": layer(A_tp="fp32")},
    "0.B_tp: fp16 does not go with A_tp bf16": {"0": layer(A_tp="bf16")},
    r"args\[0\]: found \"float\"; expected \[C type, name, value\]": [layer(args=["float", "a", 1])],
    "two parameters would be called w0": [layer(args=[["float", "w", 1]])],
    "two parameters would be called scale0": [layer(args=[["float", "scale", 1]], types="e4m3 e4m3 bf16")],
    "version: this gemmweave reads configs up to version 1": {"version": 2, "0": layer()},
    "found 0 layers": {},
    "found 7; expected an object": 7,
    "found 65 layers.*the limit is 64": [layer(8, 8)] * 65,
    "the limit of 1048576": [layer(2**20 + 1)],
    "the limit of 1 MB": CLEAN + " " * 2**20,
}


@pytest.mark.parametrize("cause", WRONG_FILES)
def test_a_wrong_file_quickly_gets_one_line_with_its_place_and_cause(write, cause):
    path, started = write(WRONG_FILES[cause]), time.process_time()
    with pytest.raises(gw.ConfigError, match=f"^{re.escape(str(path))}: .*{cause}.*$"):
        gw.load(path)
    assert time.process_time() - started < 2


def test_the_limits_themselves_are_allowed(write):
    assert len(read_config(write([layer(2**20, 2**20)] * 64)).layers) == 64
    assert read_config(write(CLEAN.ljust(2**20))) == read_config(write(CLEAN))


def test_what_is_no_file(tmp_path):
    for path, cause in [(tmp_path / "absent", "No such file"), (tmp_path, "directory"), ({}, "give the path")]:
        with pytest.raises(gw.ConfigError, match=cause):
            gw.load(path)


# Any input at all

TEXT = texts(CLEAN, "version", "Swiglu", "Relu", "e4m3", "bf16", "fp32", "1e999")


@settings(FUZZ, max_examples=600)
@given(damaged(CLEAN, TEXT))
def test_any_damage_gives_a_chain_or_a_config_error(tmp_path_factory, content):
    path = tmp_path_factory.getbasetemp() / "fuzzed.json"
    path.write_bytes(content)
    with suppress(gw.ConfigError):
        chain = read_config(path)
        # What the reader accepts must be a program.
        assert len(graph_of(gw.load(path), *chain.specs().values()).matmuls) >= len(chain.layers)


# Names


@pytest.mark.parametrize("text", ["a; evil()", "a\n#error", "*/", "1st", "", "\u00e9", "a" * 100, 7])
@pytest.mark.parametrize("position", [0, 1], ids=["type", "name"])
def test_an_args_type_and_name_are_checked(write, text, position):
    arg = ["float", "slope", 1]
    arg[position] = text
    with pytest.raises(gw.ConfigError, match=rf"args\[0\]\[{position}\]"):
        gw.load(write([layer(tp="LeakyRelu", args=[arg])]))


def code_of(source):
    return "\n".join(line for line in source.splitlines() if not line.lstrip().startswith("//"))


@pytest.mark.parametrize("stem", ["a\n#error evil", "evil(); \\", "7 \u00e9\"evil'", "int"])
def test_file_and_layer_names_never_become_code(write, stem):
    layers = {f"{stem}*/{index}": layer(16, 16) for index in range(2)}
    plain, hostile = (
        gw.load(write(layers, f"{name}.json"), arch="sm_80").compile(*chain_specs(64, (16, 16, 16))).source
        for name in ("plain", stem)
    )
    assert re.fullmatch(re.escape(code_of(plain)).replace("plain", "[a-z0-9_]+"), code_of(hostile))
    assert hostile.isascii()
    assert not re.search(r"\\$", hostile, re.MULTILINE)


@pytest.mark.parametrize("names", [("sum", "h"), ("Layer", "epilogue"), ("W", "X_")])
def test_args_may_have_the_names_of_generated_things(write, data, names):
    widths = (16, 32, 16)
    layers = [
        layer(n, k, "LeakyRelu", args=[["float", name, 0.5]])
        for (k, n), name in zip(pairwise(widths), names, strict=True)
    ]
    arrays = [data.integers(*spec.shape) for spec in chain_specs(5, widths)]
    np.testing.assert_array_equal(gw.load(write(layers), device="emulator")(*arrays), gw.load(write(layers))(*arrays))
