"""The stability plots draw the numbers that they are given."""

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import pytest

from cgd_jax import design_gains, flow_stability, plots, step_stability


@pytest.fixture
def ax():
    figure, ax = plots.subplots()
    yield ax
    plt.close(figure)


def test_eigenvalues_are_drawn_under_their_names_against_the_right_boundary(ax):
    step = step_stability(optax.sgd(1.5), jnp.square, 0.0)
    plots.eigenvalues({"$5 or $6": step}, ax)
    np.testing.assert_allclose(ax.lines[0].get_xydata(), [[-2, 0]])
    assert ax.get_legend().get_texts()[0].get_text() == r"\$5 or \$6"
    assert ax.patches[0].radius == 1
    with pytest.raises(ValueError, match="all of steps or all of flows"):
        plots.eigenvalues({"step": step, "flow": flow_stability(jnp.square, 0.0)}, ax)


def test_stable_gains_keep_the_limits_of_the_map_beneath(ax):
    ax.pcolormesh([0, 1, 3], [-1, 0, 5], np.ones((2, 2)))
    plots.stable_gains([design_gains(jnp.square, 0.0, rate) for rate in (2.0, 0.25)], ax)
    np.testing.assert_allclose(ax.lines[0].get_ydata(), [-6, 1, np.nan, 2, 2], equal_nan=True)
    np.testing.assert_allclose(ax.lines[1].get_xydata(), [[0.25, -2], [2, 1.5]])
    assert (ax.get_xlim(), ax.get_ylim()) == ((0, 3), (-1, 5))
