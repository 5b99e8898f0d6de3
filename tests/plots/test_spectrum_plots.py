import matplotlib.pyplot as plt
import numpy as np
import pytest

from cgd_jax import plots


@pytest.mark.parametrize(("nodes", "message"), [([1.0, 2.0], "one length"), ([np.nan], "not finite")])
def test_a_density_that_cannot_be_drawn_is_refused(nodes, message):
    with pytest.raises(ValueError, match=message):
        plots.spectral_density(nodes, [1.0])


def test_the_drawn_density_has_unit_area_and_shows_a_lone_outlier():
    ax = plots.spectral_density([0.0, 10.0], [1 - 1e-7, 1e-7], label="$cost$")
    grid, density = ax.lines[0].get_data()
    assert np.trapezoid(density, grid) == pytest.approx(1, rel=1e-4)
    assert ax.get_yscale() == "log" and ax.get_ylim()[0] < np.interp(10, grid, density) / 10
    assert ax.get_legend().get_texts()[0].get_text() == r"\$cost\$"
    plt.close(ax.figure)
