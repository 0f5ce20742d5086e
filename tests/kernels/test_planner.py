"""The plans of chains: what fits, what is pinned, and how operands are copied."""

import os
import re
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest

import gemmweave as gw
from gemmweave.kernels import chain
from gemmweave.kernels.chain.plan import Parking, Ring, Stream, Table, WeightSource
from gemmweave.kernels.planning.pins import Pins
from tests.support import ROOT
from tests.support.harness import FUSED, Data, laid_out
from tests.support.programs import (
    biased_chain,
    biased_integers,
    branching_source,
    chain_arrays,
    chain_specs,
    relu_chain,
)

# From the CUDA programming guide: KiB of shared memory a block, KiB an SM, and threads an SM.
LIMITS = {
    "sm_75": (64, 64, 1024),
    "sm_80": (163, 164, 2048),
    "sm_86": (99, 100, 1536),
    "sm_89": (99, 100, 1536),
    "sm_90": (227, 228, 2048),
    "sm_100": (227, 228, 2048),
    "sm_120": (99, 100, 1536),
}


pytestmark = pytest.mark.usefixtures("plans_only")


def compile_chain(widths=(64, 128, 32), m=4096, dtype="fp16", **options):
    return gw.fuse(relu_chain).compile(*chain_specs(m, widths, dtype), **options)


def kernel_of(compiled):
    (kernel,) = compiled.plan.main_kernels
    return kernel


def copies(compiled):
    return dict(re.findall(r"^ +(\w+) +copy (.*)$", compiled.explain(), re.MULTILINE))


# Shared memory


def regions(plan):
    """(offset, bytes, alignment) of all that the device library will touch."""
    warps = 4 * plan.warpgroups
    for part, (offset, barriers) in plan.places.items():
        if isinstance(part, Table):
            yield offset, 4 * part.padded, 16
        elif isinstance(part, Ring):
            yield from ((offset + index * part.slot_bytes, part.slot_bytes, 1024) for index in range(plan.slots))
            yield barriers, 8 * (2 * plan.slots + plan.warpgroups), 8
        elif isinstance(part, WeightSource) and part.streamed:
            assert part.tile.rows * part.tile.cols * part.tile.dtype.size <= plan.ring.slot_bytes
        elif tile := part.tile:
            if isinstance(part, Stream):
                count = warps * plan.warp_rows // tile.rows * plan.stages
            else:
                count = {WeightSource: 1, Parking: plan.warpgroups}.get(type(part)) or warps * part.stages
            size = tile.rows * tile.cols * tile.dtype.size
            yield from ((offset + index * size, size, 8 * tile.swizzle) for index in range(count))
            if isinstance(part, WeightSource | Stream):
                yield barriers, 8 * count, 8


@pytest.mark.parametrize("arch", LIMITS)
@pytest.mark.parametrize(
    ("m", "widths", "batch"),
    [
        (1 << 20, (32, 256, 64), ()),
        (300, (5, 77, 130, 3), (40,)),
        (1, (128, 112, 128), ()),
        (1 << 16, (400, 96, 1000, 72), ()),
    ],
    ids=["long", "ragged", "one row", "streamed"],
)
def test_every_candidate_fits_and_its_regions_are_aligned_and_apart(arch, m, widths, batch):
    specs = [gw.Spec((*batch, m, widths[0]), "fp16")]
    specs += [gw.Spec(array.shape, "fp16") for array in biased_integers(Data(), 1, widths, batch)[1:]]
    chosen = kernel_of(gw.fuse(biased_chain).compile(*specs, arch=arch, plan=FUSED))
    a_block, an_sm, threads = LIMITS[arch]
    for plan in [chosen, *chain.plans(chosen.problem, Pins())]:
        assert plan.shared_bytes <= a_block * 1024
        assert (plan.shared_bytes + (an_sm - a_block) * 1024) * plan.blocks_per_sm <= an_sm * 1024
        assert plan.threads <= 1024 and plan.threads * plan.blocks_per_sm <= threads
        loading, others = plan.register_split or (plan.registers, plan.registers)
        an_sm_has = 128 * (loading * bool(plan.streamed) + others * plan.warpgroups) * plan.blocks_per_sm
        assert plan.registers <= others <= 255 and an_sm_has <= 65536
        laid = [*sorted(regions(plan)), (plan.shared_bytes, 0, 1)]
        for (offset, size, alignment), (following, _, _) in pairwise(laid):
            assert offset % alignment == 0 and offset + size <= following, plan.choices


@pytest.mark.parametrize("arch", LIMITS)
def test_weights_that_are_pinned_resident_fit_or_are_refused_by_their_size(arch):
    limit, resident = LIMITS[arch][0] * 1024, {"arch": arch, "plan": {"streamed": []}}
    fitting = (limit - 1024) // (2 * 96 * 96)
    assert kernel_of(compile_chain([96] * (fitting + 1), 64, **resident)).shared_bytes > limit - 20 * 1024
    with pytest.raises(gw.UnsupportedError, match=f"shared memory.*{arch} has {limit}"):
        compile_chain([96] * (fitting + 3), 64, **resident)


def test_a_weight_that_two_layers_share_is_held_once():
    x, w, other = chain_specs(64, (128, 128, 128))
    tied = gw.fuse(lambda x, w: relu_chain(x, w, w)).compile(x, w, plan=FUSED)
    apart = gw.fuse(relu_chain).compile(x, w, other, plan=kernel_of(tied).choices)
    assert kernel_of(apart).shared_bytes - kernel_of(tied).shared_bytes >= w.nbytes


# Architectures


@pytest.mark.parametrize("arch", LIMITS)
def test_each_architecture_gets_its_instructions_and_its_best_copy(arch):
    compiled = compile_chain(arch=arch)
    assert compiled.plan.arch == arch
    assert ("Wgmma" in compiled.source) == (arch == "sm_90")
    assert f"on {'wgmma' if arch == 'sm_90' else 'mma.sync'}" in compiled.explain()
    best = "sync" if arch == "sm_75" else "cp_async" if arch.startswith("sm_8") else "tma"
    assert {re.match(r"\w+", text)[0] for text in copies(compiled).values()} == {best}


def test_without_a_gpu_the_default_is_hopper():
    assert compile_chain().plan.arch == "sm_90"


def test_types_that_an_architecture_lacks():
    with pytest.raises(gw.UnsupportedError, match="x is bf16, which needs sm_80 or later, and arch is sm_75"):
        compile_chain(dtype="bf16", arch="sm_75")
    to_fp8 = gw.fuse(lambda *arrays: relu_chain(*arrays).to("e4m3"))
    with pytest.raises(gw.UnsupportedError, match="e4m3, which needs sm_89"):
        to_fp8.compile(*chain_specs(64, (16, 16, 16)), arch="sm_86")


# Pins


@pytest.mark.parametrize(
    "pins",
    [
        {"warpgroups": 3},
        {"blocks_per_sm": 2},
        {"share": 5},
        {"warp_rows": 32},
        {"slice": 48},
        {"paired": (0,)},
        {"paired": ()},
        {"overlap": True, "slice": 32},
        {"stages": 0},
        {"stages": 7, "staging": 0},
    ],
    ids=str,
)
def test_pins_are_honoured(pins):
    assert pins.items() <= kernel_of(compile_chain(plan=pins)).choices.items()


def test_a_plans_own_choices_reproduce_its_source():
    free = compile_chain(m=1 << 20)
    assert compile_chain(m=1 << 20, plan=kernel_of(free).choices).source == free.source


@pytest.mark.parametrize(
    ("pins", "cause"),
    [
        ({"stage": 2}, "no field 'stage'; did you mean 'stages'"),
        ({"stages": -1}, "stages is -1; use a whole number from 0"),
        ({"stages": "2"}, "stages is '2'"),
        ({"warpgroups": True}, "warpgroups is True"),
        ({"slice": 40}, "slice is 40.*in steps of 16"),
        ({"warp_rows": 24}, "warp_rows is 24; use one of 16, 32"),
        ({"overlap": 1}, "overlap is 1; use True or False"),
        ({"paired": [1]}, r"paired is \[1\]; use a list of any of \[0\]"),
    ],
    ids=str,
)
def test_illegal_pins_are_refused_by_name(pins, cause):
    with pytest.raises(gw.ArgumentError, match=f"plan: .*{cause}"):
        compile_chain(plan=pins)


@pytest.mark.parametrize(
    ("pins", "resource"),
    [
        ({"warpgroups": 8, "blocks_per_sm": 4}, "threads"),
        ({"warpgroups": 8, "warp_rows": 64}, "registers"),
        ({"warpgroups": 2, "stages": 16}, "shared memory"),
    ],
    ids=str,
)
def test_pins_that_do_not_fit_name_what_runs_out(pins, resource):
    with pytest.raises(gw.UnsupportedError, match=resource):
        compile_chain(plan=pins)


# Copies


@pytest.mark.parametrize(("copy", "kind"), [("tma", "Tma"), ("cp_async", "CpAsync"), ("sync", "Sync")])
def test_a_chosen_copy_serves_every_operand(copy, kind):
    compiled = compile_chain(copy=copy)
    named = {name: re.match(r"\w+", text)[0] for name, text in copies(compiled).items()}
    assert named == dict.fromkeys(["x", "weights0", "weights1"], copy)
    assert set(re.findall(r"gw::(Tma|CpAsync|Sync)<", compiled.source)) == {kind}


@pytest.mark.parametrize(
    ("arch", "copy", "since"),
    [("sm_89", "tma", "sm_90"), ("sm_80", "tma", "sm_90"), ("sm_75", "tma", "sm_90"), ("sm_75", "cp_async", "sm_80")],
)
def test_a_copy_that_the_architecture_lacks_is_an_error(arch, copy, since):
    with pytest.raises(gw.UnsupportedError, match=f"copy='{copy}'.*{arch} has none.*{since}.*use .*'sync'"):
        compile_chain(arch=arch, copy=copy)


@pytest.mark.parametrize(
    ("layout", "ruled_out", "why", "fallback"),
    [
        ({"shift": 2}, "tma", "multiples of 16 bytes", "cp_async"),
        ({"pad": 4}, "tma", "multiples of 16 bytes", "cp_async"),
        ({"shift": 1}, "cp_async", "multiples of 4 bytes", "sync"),
        ({"pad": 1}, "cp_async", "multiples of 4 bytes", "sync"),
        ({"step": 2}, "cp_async", "contiguous along neither", "sync"),
    ],
    ids=str,
)
def test_a_copy_that_a_layout_rules_out_is_an_error_and_auto_says_why_it_took_another(layout, ruled_out, why, fallback):
    x, first, second = chain_arrays(Data(), 64, (32, 32, 32))
    arrays = x, first, laid_out(second, **layout)
    with pytest.raises(gw.UnsupportedError, match=f"copy='{ruled_out}' cannot load weights1: .*{why}.*'{fallback}'"):
        gw.fuse(relu_chain).compile(*arrays, copy=ruled_out)
    chosen = copies(gw.fuse(relu_chain).compile(*arrays))
    assert chosen["x"].startswith("tma") and chosen["weights0"].startswith("tma")
    assert chosen["weights1"].startswith(fallback) and why in chosen["weights1"]


# The source


def test_the_source_is_the_same_in_every_process():
    script = "from tests.support.programs import branching_source; print(branching_source(), end='')"
    path = os.pathsep.join([str(Path(gw.__file__).parents[1]), str(ROOT)])
    for seed in ("1", "2"):
        environment = os.environ | {"PYTHONHASHSEED": seed, "PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": ""}
        done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
        assert done.stdout == branching_source(), done.stderr


def test_a_generated_file_is_short_and_holds_no_loop():
    source = branching_source()
    assert len(source.splitlines()) <= 150
    assert not re.search(r"\b(for|while) \(|\basm\b", source)


@pytest.mark.parametrize(("width", "staged"), [(48, False), (56, True), (64, True), (96, True)])
def test_rows_are_staged_unless_their_boxes_would_be_one_sector_wide(width, staged):
    assert bool(compile_chain((64, 128, width), 1 << 20).plan.choices["staging"]) == staged


@pytest.mark.parametrize(
    ("pins", "starts"),
    [
        ({"warpgroups": 3, "stagger": False}, True),
        ({"warpgroups": 3, "stagger": True}, False),
        ({"warpgroups": 2}, False),
    ],
)
def test_sums_start_from_a_bias_only_beside_two_free_warpgroups(pins, starts):
    compiled = gw.fuse(biased_chain).compile(*biased_integers(Data(), 64, (64, 256, 64)), plan=pins)
    assert ("gw::already_added" in compiled.source) == starts


@pytest.mark.parametrize(
    ("arch", "advice"),
    [
        ("sm_87", "runs those of sm_86"),
        ("sm_90a", "runs those of sm_90"),
        ("sm_103", "runs those of sm_100"),
        ("sm_110", "runs those of sm_100"),
        ("sm_121", "runs those of sm_120"),
        ("sm_70", "needs the tensor cores of sm_75 or later"),
    ],
)
def test_a_real_architecture_without_a_row_is_told_what_would_work(arch, advice):
    with pytest.raises(gw.ArgumentError, match=f"arch is '{arch}', .*{advice}"):
        gw.fuse(arch=arch)


@pytest.mark.filterwarnings("error")
def test_a_weight_without_rows_is_rated_without_a_division_by_zero(monkeypatch, tmp_path):
    monkeypatch.setenv("GEMMWEAVE_CACHE", str(tmp_path))
    assert gw.fuse(lambda x, w: x @ w.T).compile(gw.Spec((200, 64), "fp16"), gw.Spec((0, 64), "fp16")).plan.kernels
