import matplotlib.pyplot as plt
import numpy as np
import pytest
import xarray as xr

from cgd_jax import plots
from cgd_jax.diagonal import Regime


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def test_boundaries_leave_the_map_its_limits_and_its_legend():
    coords = {"eta": np.linspace(0.1, 2, 10), "alpha": np.geomspace(1e-3, 1, 10)}
    ax = plots.label_map(xr.DataArray(np.zeros((10, 10), np.int8), coords, attrs=Regime.attributes()))
    limits, legend = ax.get_xlim(), ax.get_legend()
    line = xr.DataArray(np.linspace(1, 50, 10), {"alpha": coords["alpha"]})
    assert plots.boundaries({"$5 or $6": line}, ax) is ax
    np.testing.assert_allclose(ax.lines[0].get_xydata().T, [line, line.alpha], rtol=0)
    assert ax.get_xlim() == limits and legend in ax.get_children()
    assert ax.get_legend().get_texts()[0].get_text() == r"\$5 or \$6"


def test_a_prediction_has_the_colour_of_its_measurements():
    measured = xr.DataArray(np.arange(6.0).reshape(2, 3), {"eta": [1, 2], "alpha": [1, 2, 3]})
    lines = plots.against_prediction(measured, 10 * measured.eta, x="alpha").lines
    assert [line.get_color() for line in lines[2:]] == [line.get_color() for line in lines[:2]]
    assert [line.get_ydata().tolist() for line in lines] == [[0, 1, 2], [3, 4, 5], [10] * 3, [20] * 3]


def test_a_bifurcation_diagram_has_a_dot_for_each_late_value():
    values = xr.DataArray([[0.0, 0.0], [1.0, -1.0]], {"eta": [0.5, 1.1], "step": [8, 9]})
    assert plots.bifurcation(values).lines[0].get_xydata().tolist() == [[0.5, 0], [0.5, 0], [1.1, 1], [1.1, -1]]
    with pytest.raises(ValueError, match="one axis and `step`"):
        plots.bifurcation(values[0])


def test_a_bifurcation_diagram_leaves_out_the_transient_and_the_runs_that_diverge():
    rows = [[9, 9, 1, 1], [9, 9, 2, -2], [9, 1e4, 1e20, np.nan]]
    ax = plots.bifurcation(xr.DataArray(rows, {"eta": [0.01, 0.1, 1], "w_step": [0, 5, 10, 15]}, name="w").T)
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), [1, 1, 2, -2, np.nan, np.nan])
    assert ax.get_xscale() == "log"
