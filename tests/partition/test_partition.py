"""Where programs are cut into kernels, why, and what lies between them."""

import re

import pytest

import gemmweave as gw
from gemmweave.target.architectures import GPUS
from tests.support.harness import FUSED
from tests.support.programs import chain_specs, forms, relu_chain, swiglu_mlp, transition

pytestmark = pytest.mark.usefixtures("plans_only")


def specs(*shapes, dtype="fp16"):
    return [gw.Spec(shape, dtype) if shape else 0.5 for shape in shapes]


def kinds(compiled):
    return [type(kernel).__name__.removesuffix("Plan") for kernel in compiled.plan.main_kernels]


def reasons(compiled):
    return re.findall(r"^Cut here: (.*)\.$", compiled.explain(), re.MULTILINE)


@pytest.mark.parametrize("name", forms(0))
def test_each_form_can_be_one_launch_with_no_workspace(name):
    program, shapes, dtype = forms(1 << 16)[name]
    compiled = gw.fuse(program).compile(*specs(*shapes, dtype=dtype), plan=FUSED | {"realign": "none"})
    assert kinds(compiled) == ["Chain"]
    assert "1 kernel, with no workspace" in compiled.explain()


@pytest.mark.parametrize(
    "name", ["gated", "fp8", "residual", "skip", "hidden outputs", "norms", "one column", "transition 96"]
)
def test_a_form_that_gains_much_by_it_is_fused_unasked(name):
    program, shapes, dtype = forms(1 << 16)[name]
    assert kinds(gw.fuse(program).compile(*specs(*shapes, dtype=dtype))) == ["Chain"]


def test_large_layers_are_gemms_with_only_the_hidden_layer_between_them():
    compiled = gw.fuse(swiglu_mlp).compile(*specs((4096, 4096), (14336, 4096), (14336, 4096), (4096, 14336)))
    assert kinds(compiled) == ["Gemm", "Gemm"]
    assert compiled.plan.intermediate_bytes == 14336 * 2
    assert compiled.plan.workspace_bytes(8192, 1) - compiled.plan.workspace_bytes(4096, 1) == 4096 * 14336 * 2
    assert "registers" in reasons(compiled)[0]


def test_too_few_rows_are_cut_and_explain_says_so():
    compiled = gw.fuse(relu_chain).compile(*chain_specs(16, [256, 4096, 256]))
    assert kinds(compiled) == ["Gemm", "Gemm"]
    assert re.fullmatch(r"one kernel would take about [\d.]+ times as long, with too few rows.*", *reasons(compiled))


def test_rows_that_end_amid_a_sector_count_against_a_cut():
    assert kinds(gw.fuse(relu_chain).compile(*chain_specs(2371, [136, 232, 360]))) == ["Chain"]


def test_a_norm_that_fits_no_gemm_has_a_kernel_of_its_own():
    shapes = (8192, 2048), (2048,), (2048,), (4096, 2048), (4096, 2048), (2048, 4096)
    assert kinds(gw.fuse(transition).compile(*specs(*shapes))) == ["Rows", "Gemm", "Gemm"]


def test_intermediates_take_the_place_of_those_that_are_done_with():
    plan = gw.fuse(relu_chain).compile(*chain_specs(8192, [2048] * 9)).plan
    assert len(plan.kernels) == 8
    assert plan.intermediate_bytes == 2 * 2048 * 2


@pytest.mark.sample(5)
@pytest.mark.parametrize("arch", GPUS)
@pytest.mark.parametrize("widths", [(1, 70000, 1), (9000, 3, 9000, 300, 300), [64] * 41], ids=["wide", "mixed", "deep"])
def test_no_size_is_refused(arch, widths):
    plan = gw.fuse(relu_chain).compile(*chain_specs(5000, widths), arch=arch).plan
    assert [step for steps in plan.steps for step in steps] == list(range(len(widths) - 1))


@pytest.mark.parametrize(("arch", "m"), [("sm_75", 16), pytest.param("sm_90", 4096, marks=pytest.mark.sweep)])
def test_a_long_program_of_many_widths_keeps_its_stages(arch, m):
    """Planning it derives the stages of hundreds of segments. With few rows on Turing, each has few candidates."""
    widths = [1 + 611 * layer % 2048 for layer in range(65)]
    assert gw.fuse(relu_chain).compile(*chain_specs(m, widths), arch=arch).source.count("__global__") > 32


def test_the_choices_of_several_kernels_reproduce_them():
    arguments = chain_specs(8192, [2048, 2048, 64, 64, 16])
    free = gw.fuse(relu_chain).compile(*arguments)
    pinned = gw.fuse(relu_chain).compile(*arguments, plan=free.plan.choices)
    assert len(free.plan.kernels) > 1 and pinned.source == free.source
    assert set(reasons(pinned)) == {"the plan pins this cut"}


@pytest.mark.parametrize(
    ("plan", "error", "cause"),
    [
        ({"cuts": [2]}, gw.ArgumentError, r"cuts is \[2\]; use a list of any of \[1\]"),
        ({"cuts": [1], "kernels": [{}]}, gw.ArgumentError, "a list of 2 dicts"),
        (FUSED, gw.UnsupportedError, "no chain kernel fits.*registers"),
    ],
    ids=str,
)
def test_cuts_that_cannot_be_made_are_refused(plan, error, cause):
    with pytest.raises(error, match=cause):
        gw.fuse(relu_chain).compile(*chain_specs(64, [2048] * 3), plan=plan)
