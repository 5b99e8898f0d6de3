import itertools

import matplotlib.pyplot as plt
import numpy as np
import pytest
import xarray as xr
from matplotlib.colors import to_hex, to_rgb

from cgd_jax import plots


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def labels(values, meanings="converged periodic diverged", **coords):
    attrs = {"flag_values": np.arange(len(meanings.split()), dtype=np.int8), "flag_meanings": meanings}
    return xr.DataArray(np.asarray(values, np.int8), coords, list(coords), "outcome", attrs)


def color_at(ax, x, y):
    ax.figure.canvas.draw()
    pixels = np.asarray(ax.figure.canvas.buffer_rgba())
    column, row = ax.transData.transform((x, y))
    return to_hex(pixels[int(len(pixels) - row), int(column), :3] / 255).upper()


def texts(artists):
    return [artist.get_text() for artist in artists]


@pytest.mark.parametrize("order", [1, -1])
def test_each_cell_is_drawn_at_its_coordinates_on_the_scale_that_suits_them(order):
    eta, alpha = np.linspace(0.1, 2, 20)[::order], np.geomspace(1e-8, 1, 9)
    ax = plots.label_map(labels(2 * ((eta[:, None] > 1.05) & (alpha > 2e-4)), eta=eta, alpha=alpha))
    assert (ax.get_xlabel(), ax.get_xscale(), ax.get_ylabel(), ax.get_yscale()) == ("eta", "linear", "alpha", "log")
    assert color_at(ax, 1.07, 4e-4) == plots.LABEL_COLORS["diverged"]
    assert color_at(ax, 1.03, 4e-4) == color_at(ax, 1.07, 2.5e-4) == plots.LABEL_COLORS["converged"]
    assert texts(ax.get_legend().get_texts()) == ["converged", "diverged"]


def test_a_label_keeps_its_colour_whatever_its_number():
    first = plots.label_map(labels([2, 2], eta=[1, 2]))
    second = plots.label_map(labels([0, 1], "diverged gf", eta=[1, 2]))
    assert color_at(first, 1, 0.5) == color_at(second, 1, 0.5) == plots.LABEL_COLORS["diverged"]


def test_values_that_fit_no_scale_are_listed():
    gains = [0, *np.geomspace(1e-8, 1, 9)]
    ax = plots.label_map(labels(np.zeros((10, 2)), k=gains, nesterov=[False, True]))
    assert texts(ax.get_xticklabels())[:3] == ["0", "1e-08", "1e-07"]
    assert texts(ax.get_yticklabels()) == ["False", "True"]


def test_dollar_signs_in_names_are_not_read_as_mathematics():
    array = labels([[0, 1]], **{r"$\cost$": [1.0], "name": [r"$\bad{$", "_b"]})
    for ax in plots.label_map(array), plots.curves(array, x=r"$\cost$"):
        ax.figure.canvas.draw()  # Unescaped, these are syntax errors.
    assert texts(ax.get_legend().get_texts()) == [r"\$\bad{\$", "_b"]


def test_one_legend_lists_the_labels_of_every_panel():
    figure, axes = plots.subplots(1, 2)
    plots.label_legend([labels([2], eta=[1]), labels([0], eta=[1])], axes[0])
    assert texts(figure.legends[0].get_texts()) == ["converged", "diverged"]


def test_a_logarithmic_value_map_tells_zero_from_not_finite():
    ax = plots.value_map(xr.DataArray([0, 1e-3, 1, np.inf, np.nan], {"eta": range(5)}, name="loss"), log=True)
    zero, least, greatest, infinite, missing = (color_at(ax, x, 0.5) for x in range(5))
    assert zero == least != greatest
    assert infinite == missing == plots.LABEL_COLORS["undecided"] != zero
    assert ax.figure.axes[1].get_ylabel() == "loss (grey: not finite)"


def test_plots_draw_on_the_axes_given_and_change_no_setting():
    before = dict(plt.rcParams)
    _, ax = plots.subplots()
    loss = xr.DataArray([[4.0, 2, 1], [1, 1, 1]], {"k": [0.1, 0.2], "step": [0, 1, 2]}, name="loss")
    assert plots.curves(loss, ax) is ax
    assert ax.lines[0].get_ydata().tolist() == [4, 2, 1]
    assert ax.get_yscale() == "log"
    assert dict(plt.rcParams) == before


def test_many_curves_get_distinct_colours_and_a_short_legend():
    ax = plots.curves(xr.DataArray(np.ones((20, 3)), dims=["seed", "step"]))
    assert len({to_hex(line.get_color()) for line in ax.lines}) == 20
    assert texts(ax.get_legend().get_texts()) == ["0", "3", "6", "9", "12", "15", "18"]


def test_what_cannot_be_mapped_is_refused_with_the_cause():
    with pytest.raises(ValueError, match=r"one or two axes.*seed"):
        plots.label_map(labels(np.zeros((2, 2, 2)), eta=[1, 2], k=[1, 2], seed=[1, 2]))
    with pytest.raises(ValueError, match="holds no labels"):
        plots.label_map(xr.DataArray([1.0], name="loss"))
    with pytest.raises(ValueError, match="negative"):
        plots.value_map(xr.DataArray([-1.0, 1.0]), log=True)


def test_undecided_cells_darken_as_their_loss_falls_and_a_result_without_first_losses_still_plots():
    outcome = labels([0, 1, 1, 1, 1, 1, 1], "converged undecided", eta=range(7))
    loss, first = [0, 8, 4, 2, 4e-3, 0, -6], [4, 4, 4, 4, 4, 4, -2]
    result = xr.Dataset({"outcome": outcome, "loss": ("eta", loss), "start_loss": ("eta", first)})
    ax = plots.label_map(result)
    decided, rose, same, halved, fell, vanished, negative = (color_at(ax, x, 0.5) for x in range(7))
    assert decided == plots.LABEL_COLORS["converged"]
    assert plots.LABEL_COLORS["undecided"] == rose == same > halved > negative > fell > vanished
    legend = ax.get_legend()
    key = dict(zip(texts(legend.get_texts()), legend.get_patches(), strict=True))
    assert to_hex(key["undecided: loss fell 10⁶× or more"].get_facecolor()).upper() == vanished
    modest = plots.label_map(result.isel(eta=slice(4)))  # A network's loss may only halve.
    assert color_at(modest, 3, 0.5) == vanished
    assert texts(modest.get_legend().get_texts())[-1] == "undecided: loss fell 2×"
    ax = plots.label_map(result.drop_vars("start_loss"))
    assert color_at(ax, 4, 0.5) == rose and texts(ax.get_legend().get_texts()) == ["converged", "undecided"]


@pytest.mark.parametrize("limits", [(1, 5), (3, 40), (0.011, 0.097), (1.23451, 1.23462), (2e-7, 3e-7), (1e-8, 1e3)])
@pytest.mark.parametrize("width", [2.5, 6.0])
def test_logarithmic_ticks_are_plain_true_and_apart_at_any_zoom(limits, width):
    figure, ax = plots.subplots(size=(width, 2.5))
    coords = {name: np.geomspace(1e-9, 1e4, 20) for name in "xy"}
    plots.label_map(labels(np.zeros((20, 20)), **coords), ax, legend=False).set(xlim=limits, ylim=limits)
    figure.canvas.draw()
    for axis in (ax.xaxis, ax.yaxis):
        ticks = [tick for tick in axis.get_major_ticks() if limits[0] <= tick.get_loc() <= limits[1]]
        boxes = [tick.label1.get_window_extent() for tick in ticks]
        assert len(boxes) >= 2 and not any(a.overlaps(b) for a, b in itertools.pairwise(boxes))
        assert not any(texts(axis.get_minorticklabels()))
        if limits[1] < 100 * limits[0]:
            assert [float(tick.label1.get_text()) for tick in ticks] == pytest.approx([t.get_loc() for t in ticks])


def test_a_line_over_listed_values_lands_on_their_cells():
    warmup = [1, 10, 30, 100, 200]
    ax = plots.label_map(labels(2 * np.eye(5)[[3]], eta=[0.5], warmup=warmup))
    assert [color_at(ax, 0.5, y) == plots.LABEL_COLORS["diverged"] for y in warmup] == [
        False,
        False,
        False,
        True,
        False,
    ]
    heights = ax.transData.transform([(0.5, y) for y in warmup])[:, 1]
    np.testing.assert_allclose(np.diff(heights), np.diff(heights)[0])


def test_values_of_both_signs_are_coloured_by_their_sign():
    ax = plots.value_map(xr.DataArray([-4, 0, 0.1], {"eta": range(3)}))
    negative, zero, positive = (np.array(to_rgb(color_at(ax, x, 0.5))) for x in range(3))
    assert negative[2] > negative[0] and positive[0] > positive[2] and zero.min() > 0.9


def test_a_chaos_map_tells_periods_chaos_and_divergence_apart():
    exponent = xr.DataArray([-1, -0.5, -0.1, 0.01, 0.6, np.nan], {"eta": range(6)})
    ax = plots.chaos_map(exponent, exponent.copy(data=[1, 2, 4, np.nan, np.nan, np.nan]))
    colors = [color_at(ax, x, 0.5) for x in range(6)]
    assert len(set(colors)) == 6 and colors[0] == plots.LABEL_COLORS["converged"] and colors[-1] == "#000000"
    assert texts(ax.get_legend().get_texts()) == ["at rest", "period 2", "period 3 or 4", "diverged"]


def test_brackets_are_drawn_from_low_to_high_for_each_seed():
    low = xr.DataArray([[1, 2], [3, np.nan], [5, 6]], {"warmup": [1, 10, 100], "seed": [0, 1]})
    ax = plots.brackets(xr.Dataset({"low": low, "high": low + 1}, attrs={"axis": "peak"}))
    assert (ax.get_xscale(), ax.get_ylabel()) == ("log", "peak at the boundary")
    assert ax.lines[0].get_ydata().tolist() == [1.5, 3.5, 5.5]
    assert ax.collections[1].get_segments()[-1].tolist() == [[100, 6], [100, 7]]
