"""A traced program as text: format 1, and what a damaged or hostile text can do."""

import gc
import json
import random
import weakref

import numpy as np
import pytest

import gemmweave as gw
from gemmweave.api.stored import RECENT_PROGRAMS, store, stored_function
from gemmweave.frontend.signature import leaves
from gemmweave.frontend.stored import COMPOSITES, MONOIDS, OPS
from gemmweave.ir.graph import fingerprint
from tests.support import ROOT
from tests.support.gradients import RandomGradient
from tests.support.harness import Data
from tests.support.random_programs import seeds

SAMPLES = json.loads((ROOT / "tests" / "stored" / "program-1.json").read_text())


def text_of(fused, *args, **kwargs):
    return store(fused, fused._traces.find(fused._read(args, kwargs)))


def run(text, *flat):
    program = stored_function(text)
    return program(*program.arguments([flat[at] for at in program.arrays], [flat[at] for at in program.numbers]))


@pytest.mark.parametrize("seed", seeds(12, 600))
def test_a_random_program_and_its_derivative_come_back_whole(seed):
    case = RandomGradient(seed)
    derivatives = [(case.first, {"grad": case.grad})] * any(each is not None for each in case.grad)
    for fused, keywords in [(case.forward, {}), *derivatives]:
        arguments = case.floats, case.others
        trace, text = fused._traces.find(fused._read(arguments, keywords)), text_of(fused, *arguments, **keywords)
        read = stored_function(text).graph
        assert [each.value for each in read.outputs] == [each.value for each in trace.written.outputs]  # the very nodes
        got = run(text, *fused._signature.flatten(arguments, keywords))
        for ours, wanted in zip(got, leaves(fused(*arguments, **keywords)), strict=True):
            np.testing.assert_array_equal(ours, wanted, strict=True)


@pytest.mark.parametrize("name", SAMPLES)
def test_format_1_keeps_its_meaning(name):
    sample = SAMPLES[name]
    arrays = [np.array(each, dtype) for each, dtype in sample["arguments"]]
    got = run(json.dumps(sample["program"]), *(each if each.ndim else float(each) for each in arrays))
    for ours, wanted in zip(got, sample["results"], strict=True):
        np.testing.assert_allclose(ours.astype(float), wanted, rtol=2e-3, atol=1e-5)


def test_the_samples_name_every_operation():
    rows = [row for sample in SAMPLES.values() for row in sample["program"]["nodes"]]
    assert {(row[1], len(row[-1])) for row in rows if row[0] == "apply"} == OPS.keys()
    assert {row[1] for row in rows if row[0] == "reduce"} == MONOIDS.keys()
    assert {row[1] for row in rows if row[0] == "composite"} == {*COMPOSITES, "top2_values", "top2_ids"}


def test_an_array_of_which_only_a_size_is_read_may_have_one_row():
    x, w, other = Data().integers(5, 16), Data(1).integers(12, 16), Data(2).integers(1, 2)
    backward = gw.vjp(lambda x, w, other: x @ w.T * other.shape[-1], "x")
    (got,) = run(text_of(backward, x, w, other, grad=x[:, :12]), x, w, other, x[:, :12])
    assert np.array_equal(got, 2 * x[:, :12] @ w)


def layer(x, w, scale):
    return gw.relu(x @ w[:8].T) * scale + 0.5


ARGUMENTS = Data().integers(5, 16), Data(1).integers(12, 16), 2.0


def test_the_options_go_with_it_and_names_do_not_matter():
    fused = gw.fuse(layer, arch="sm_80", plan={"cuts": ()})
    assert stored_function(text_of(fused, *ARGUMENTS)).compile(*ARGUMENTS).plan.arch == "sm_80"
    other = gw.fuse(lambda a, b, c: layer(a, b, c))
    assert len({fingerprint(stored_function(text_of(each, *ARGUMENTS)).graph) for each in (fused, other)}) == 1


def test_its_text_stays_text():
    hostile = '*/ \\\n#error "code"\n??/'
    text = text_of(gw.fuse(layer, device="emulator"), *ARGUMENTS)
    for name in ('"layer"', '"x"', '"w"', '"scale"', '""'):
        text = text.replace(name, json.dumps(name + hostile))
    assert np.array_equal(run(text, *ARGUMENTS)[0], gw.fuse(layer)(*ARGUMENTS))
    assert "\n#error" not in stored_function(text).compile(*ARGUMENTS).source


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version":1', '"version":2', "has version 2, and this gemmweave reads 1"),
        ('"relu"', '"system(0)"', "is no operation of gemmweave's"),
        ('"0.5"', '"0.5f; trap()"', "could not convert"),
        ("0,8,1]", "5,13,1]", "reaches outside its array"),
        ("0,8,1]", "-1,7,1]", "reaches outside its array"),
        ("[12,null]", "[null,null]", "reaches outside its array"),
        ("[12,null]", '["12",null]', "is no size"),
        ('"options":{}', '"options":{"arch":"sm_90 -I/"}', "arch is"),
        ('"outputs"', '"others"', "it has no 'outputs'"),
        ('"nodes":[', '"nodes":', "damaged"),
    ],
)
def test_a_damaged_text_names_its_cause(old, new, cause):
    text = text_of(gw.fuse(layer), *ARGUMENTS)
    assert old in text
    with pytest.raises(gw.ConfigError, match=cause):
        stored_function(text.replace(old, new))


def test_a_text_with_any_one_value_changed_is_read_or_refused():
    def places(value):
        members = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
        return [place for key, each in members for place in [(value, key), *places(each)]]

    choices, refused = random.Random(0), 0
    for _ in range(400):
        program = json.loads(json.dumps(choices.choice(list(SAMPLES.values()))["program"]))
        holder, key = choices.choice(places(program))
        holder[key] = choices.choice([None, -1, 0, 3, 1.5, "x", [], [[]], {}, True])
        try:
            stored_function(json.dumps(program))
        except gw.Error:
            refused += 1
    assert refused > 200


def test_a_program_lives_with_its_function_or_among_the_recent_and_is_then_read_again():
    fused = gw.fuse(lambda x, w, scale: layer(x, w, scale) * 17)
    text, wanted = text_of(fused, *ARGUMENTS), fused(*ARGUMENTS)
    program = weakref.ref(stored_function(text))
    store(program(), program().trace)  # as a pass of a training step may be, with the same text
    assert stored_function.cache_info().maxsize == RECENT_PROGRAMS
    stored_function.cache_clear()
    assert stored_function(text) is program() and program()._kernels in fused._kernels.followers
    stored_function.cache_clear()
    del fused
    gc.collect()
    assert program() is None
    assert np.array_equal(run(text, *ARGUMENTS)[0], wanted)
