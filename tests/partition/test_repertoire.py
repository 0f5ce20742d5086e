"""The few kernels that serve every M, and how sizes are grouped for them."""

from dataclasses import replace
from itertools import pairwise

import pytest

import gemmweave as gw
from gemmweave.partition.sizes import BANDS, ROW_RANGES, band_of, cells_of, sizes_of

pytestmark = pytest.mark.usefixtures("plans_only")


def linear(x, w, b):
    return x @ w.T + b


def mlp(x, w1, b1, w2, b2):
    return gw.gelu(x @ w1.T + b1) @ w2.T + b2


def arguments(m, *widths):
    shapes = [(m, widths[0]), *(shape for k, n in pairwise(widths) for shape in ((n, k), (n,)))]
    return [gw.Spec(shape, "bf16") for shape in shapes]


def test_the_bands_cover_every_m_once():
    bands = [band_of(end) for end in BANDS]
    assert [low for low, _ in bands] == [0, *(high + 1 for _, high in bands[:-1])]
    assert all(band_of(low) == (low, high) for low, high in bands)
    assert band_of(1 << 30) == bands[-1]


@pytest.mark.parametrize("end", BANDS)
def test_the_cells_cover_a_band_once(end):
    """A cell is known by its last M, and starts after the one before."""
    low, high = band_of(end)
    lasts = cells_of(low, high).tolist()
    assert lasts[0] >= max(low, 1) and lasts[-1] == high
    assert all(before < after for before, after in pairwise(lasts))


def test_no_cell_straddles_two_ranges_and_no_range_two_bands():
    for end in ROW_RANGES:
        assert band_of(sizes_of(end, 1).min_rows) == band_of(end)
        assert end in cells_of(*band_of(end))


@pytest.mark.parametrize(
    ("program", "widths", "most"),
    [(linear, (4096, 4096), 12), pytest.param(mlp, (768, 3072, 768), 20, marks=pytest.mark.sweep)],
    ids=["linear", "mlp"],
)
def test_a_few_kernels_serve_every_m_up_to_8192(program, widths, most):
    one_row, more = (gw.fuse(program, arch="sm_90").compile(*arguments(m, *widths))._phases[0] for m in (1, 2))
    variants = {one_row.variant, *(more.executable.variant(replace(more.geometry, rows=m)) for m in range(2, 8193))}
    assert len(widths) < len({kernel.source for each in variants for kernel in each.kernels}) <= most


def test_the_plan_for_an_m_does_not_depend_on_the_calls_before(monkeypatch, tmp_path):
    def sources(order, cache, max_m=None):
        monkeypatch.setenv("GEMMWEAVE_CACHE", str(tmp_path / cache))
        fused = gw.fuse(linear)
        fused.compile(*arguments(order[0], 1024, 3072), max_m=max_m)
        return {m: fused.compile(*arguments(m, 1024, 3072)).source for m in order}

    sizes = sorted(m + beyond for m in range(112, 640, 16) for beyond in (0, 1))
    rising = sources(sizes, "first")
    assert len(set(rising.values())) > 2
    assert sources(sizes[::-1], "second") == rising
    assert sources([*sizes[1::2], *sizes[::2]], "first", max_m=sizes[-1]) == rising
