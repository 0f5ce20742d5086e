"""The tuning file: which entries apply, and that none is lost."""

import json
import os
import subprocess
import sys
import warnings
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings

import gemmweave as gw
from gemmweave.compat import cublaslt, paddle
from gemmweave.runtime import executable
from gemmweave.tune import saved, search
from tests import support
from tests.support.fuzzing import FUZZ, damaged, texts
from tests.support.harness import problem_of
from tests.support.programs import chain_specs, product, relu_chain
from tests.support.tuning import WIDTHS, compiled_chain, entries, is_tuned

STORED = support.STORED / "tuning-1.json"


def write(path, *found, **members):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"version": 1, "entries": found} | members))


def entry(m, gpu="Some GPU", **plan):
    return saved.entry_for(problem_of(gw.fuse(relu_chain), *chain_specs(m, WIDTHS)), gpu, plan)


def planned(m):
    return compiled_chain(m, device="auto")


def stored_case():
    def program(x, gamma, gate, up, down, scale):
        h = gw.layer_norm(x, gamma)
        y = -(gw.silu(h @ gate.T) * (h @ up.T)) @ down.T * scale
        return y, gw.absmax(y)

    shapes = [(1000, 64), (64,), (128, 64), (128, 64), (64, 128)]
    return gw.fuse(program).compile(*(gw.Spec(shape, "bf16") for shape in shapes), 2.0)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_of_version_1_still_applies(plans_only, tmp_path, monkeypatch, encoding):
    (tmp_path / "team.json").write_bytes(STORED.read_text().replace("\n", "\r\n").encode(encoding))
    monkeypatch.setenv("GEMMWEAVE_TUNING", str(tmp_path / "team.json"))
    compiled = stored_case()
    chosen, stored = json.loads(json.dumps(search.choices_of(compiled.plan))), entries(STORED)[0]["plan"]
    pairs = zip(chosen["kernels"], stored["kernels"], strict=True)  # the planner chooses the fields that it lacks
    assert chosen | {"kernels": [{name: kernel[name] for name in fields} for kernel, fields in pairs]} == stored


@pytest.fixture
def tuned_for_compat(plans_only, tuning_file):
    """The entries that version 0.1.0 made for Paddle's two operators and for cuBLASLt's RELU."""
    write(tuning_file, *entries(STORED.with_name("tuning-1-compat.json")))


def paddles_operators(m=300, **options):
    x, y = gw.Spec((m, 256), "e4m3"), gw.Spec((128, 256), "e4m3")
    options |= {"device": "auto"}  # with any option, `compile` remembers no plan from another test
    return (
        paddle.half_gemm.compile(x, y, None, False, True, 1.0, "bfloat16", "identity", **options),
        paddle.dual_gemm.compile(x, y, y, None, None, False, True, 1.0, 1.0, 1.0, "swiglu", **options),
    )


def test_a_tuning_for_paddles_earlier_default_warns_once_and_serves_fast_accum(tuned_for_compat, recwarn):
    warnings.simplefilter("always")
    assert all(map(is_tuned, paddles_operators(fast_accum=True))) and not recwarn
    assert not any(map(is_tuned, (*paddles_operators(), *paddles_operators(m=100))))
    (message,) = (str(each.message) for each in recwarn)
    assert "Tune it again" in message and "pass fast_accum=True" in message


def test_tuning_again_ends_that_warning(tuned_for_compat, tuning_file, recwarn):
    for each in entries(tuning_file):
        saved.save(tuning_file, each | {"options": each["options"] | {"fast_accum": False}})
    assert all(map(is_tuned, paddles_operators())) and not recwarn


def test_a_tuning_for_a_column_major_d_warns_where_d_is_now_row_major(tuned_for_compat, recwarn):
    a, b = gw.Spec((128, 64), "fp16"), gw.Spec((64, 304), "fp16", "col")
    assert is_tuned(cublaslt.program("relu").compile(a, b))
    assert not is_tuned(cublaslt.program("gelu", order="row").compile(a, b)) and not recwarn
    with pytest.warns(UserWarning, match=r'Tune it again, as program\(epilog, order="row"\)'):
        assert not is_tuned(cublaslt.program("relu", order="row").compile(a, b))


def test_an_unseen_m_is_offered_the_nearest_range(plans_only, tuning_file, monkeypatch):
    monkeypatch.setattr(executable, "plan_clocks", lambda *_: 0)  # so that the model always expects a gain
    write(tuning_file, entry(64, slice=16), entry(4096, slice=48))
    assert [planned(m).plan.choices["slice"] for m in (1, 64, 200, 1500, 4096, 7000)] == [16, 16, 16, 48, 48, 48]


SLOW_FOR_MANY_ROWS = {"warpgroups": 1, "warp_rows": 16, "blocks_per_sm": 1, "stages": 0, "slice": 16}


def test_a_tuning_holds_in_its_own_range_whatever_the_model_expects(plans_only, tuning_file):
    write(tuning_file, entry(1 << 18, **SLOW_FOR_MANY_ROWS))
    assert [is_tuned(planned(m)) for m in (1 << 16, (1 << 16) + 1, 1 << 18, 1 << 20)] == [False, True, True, False]


def test_it_is_lent_where_the_model_expects_a_gain(plans_only, tuning_file, monkeypatch):
    write(tuning_file, entry(1 << 18, **planned(1 << 18).plan.choices))
    monkeypatch.setattr(executable, "remembered_repertoire", lambda band: [(band.rows, SLOW_FOR_MANY_ROWS)])
    assert "The plan was tuned, for M from 65537 to 262144" in planned(1 << 20).explain()


def test_tall_tiles_from_664_rows_are_not_lent_to_128(plans_only, tuning_file):
    """There they would leave three SMs in four idle."""

    def at(m):
        return gw.fuse(product).compile(*chain_specs(m, [4096, 4096], "bf16"))

    default = at(128).source
    tall = {"schedule": "cooperative", "swap": False, "tile_m": 256, "tile_n": 128, "split_k": 1, "stream_k": 0}
    problem = problem_of(gw.fuse(product), *chain_specs(664, [4096, 4096], "bf16"))
    write(tuning_file, saved.entry_for(problem, "Some GPU", tall))
    for compiled in map(at, (problem.fewest_rows, 664, problem.rows)):
        assert is_tuned(compiled) and compiled.plan.choices.items() >= tall.items()
    assert not is_tuned(at(128)) and at(128).source == default


def test_a_retyped_card_name_applies_and_is_replaced(tuning_file):
    write(tuning_file, entry(100, " Emulator ", slice=16))
    assert is_tuned(compiled_chain())
    assert saved.entries_for(problem_of(gw.fuse(relu_chain), *chain_specs(100, WIDTHS)), None) == []  # no real card's
    saved.save(tuning_file, entry(100, "emulator"))
    assert entries(tuning_file) == [entry(100, "emulator")]


def test_another_card_type_or_option_is_not_affected(tuning_file):
    write(tuning_file, entry(100, slice=16))
    assert not is_tuned(compiled_chain())
    write(tuning_file, entry(100, "emulator", slice=16))
    assert is_tuned(compiled_chain())
    assert not is_tuned(compiled_chain(arch="sm_80")) and not is_tuned(compiled_chain(fast_accum=True))
    assert not is_tuned(gw.fuse(relu_chain, device="emulator").compile(*chain_specs(100, WIDTHS, "bf16")))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"plan": {"colour": 3}}, "no longer applies.*no field 'colour'"),
        ({"plan": {"warpgroups": 8, "blocks_per_sm": 8}}, "no longer applies.*no chain kernel fits"),
        ({"plan": {"copy": ["tma"]}}, "no longer applies.*copy is"),
        ({"plan": None}, r"entries\[0\] lacks a valid 'plan'"),
        ({"m": [1, "2"]}, r"entries\[0\] needs an 'm' of two sizes"),
        ({"batch": 1.0}, "as digits with no point"),
        ({"options": {"Arch": "sm_90"}}, "needs exactly these options: arch, copy"),
        ({"options": {"arch": "sm_90", "copy": "Auto", "fast_accum": False, "plan": {}}}, "did you mean 'auto'"),
    ],
    ids=str,
)
def test_a_bad_entry_warns_gives_the_default_and_survives_a_write(plans_only, tuning_file, change, cause):
    default, bad = planned(100).source, entry(100) | change
    write(tuning_file, bad, comment="kept")
    with pytest.warns(UserWarning, match=f"{cause}.*default plans are used"):
        assert planned(100).source == default
    saved.save(tuning_file, entry(5000))
    assert json.loads(tuning_file.read_text()) == {"version": 1, "entries": [bad, entry(5000)], "comment": "kept"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"version": 1, "entries": [', "the file ends too early"),
        ('{"version": 2, "entries": []}', "its version is 2"),
        ('{"version": 1, "version": 1, "entries": []}', "appears twice"),
        ("[]", "no tuning file"),
        ("[" * 200 + "]" * 200, "nests too deeply"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_file_warns_and_is_never_overwritten(tuning_file, text, cause):
    write(tuning_file)
    tuning_file.write_text(text)
    with pytest.warns(UserWarning, match=cause):
        compiled = compiled_chain()
    with pytest.raises(gw.ConfigError, match=f"{cause}.*Nothing was overwritten"):
        compiled.tune()
    assert tuning_file.read_text() == text


@settings(FUZZ, max_examples=100, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(content=damaged(STORED.read_text(), texts(STORED.read_text(), "tma", "};hostile(")))
def test_any_damage_gives_a_plan_and_none_of_it_becomes_code_or_is_lost(plans_only, tuning_file, content):
    tuning_file.parent.mkdir(parents=True, exist_ok=True)
    tuning_file.write_bytes(content)
    saved._usable.cache_clear()
    with warnings.catch_warnings(action="ignore"):
        assert "hostile" not in stored_case().source
    with suppress(gw.ConfigError):
        saved.save(tuning_file, entry(100))
        assert str(entries(tuning_file)[:-1]) == str(json.loads(content)["entries"])
        return
    assert tuning_file.read_bytes() == content


def test_a_named_file_that_is_missing_warns(plans_only, tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMWEAVE_TUNING", str(tmp_path / "typo.json"))
    with pytest.warns(UserWarning, match="typo.json: cannot read"):
        planned(100)


def test_processes_that_write_at_once_lose_nothing(tmp_path):
    script = (
        "import sys, pathlib; from gemmweave.tune.saved import save\n"
        "for m in range(15): save(pathlib.Path(sys.argv[1]), {'gpu': sys.argv[2], 'm': [m % 10, 99]})"
    )
    path, environment = tmp_path / "shared.json", os.environ | {"PYTHONPATH": str(Path(gw.__file__).parents[1])}
    writers = [subprocess.Popen([sys.executable, "-c", script, path, str(gpu)], env=environment) for gpu in range(4)]
    assert [each.wait() for each in writers] == [0] * 4
    assert len(entries(path)) == 40
