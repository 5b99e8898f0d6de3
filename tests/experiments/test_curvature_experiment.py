import importlib
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest
import xarray as xr
from absl import flags

from cgd_jax import plots, stability_threshold


@pytest.fixture(scope="module")
def experiment():
    """The script as a module. Its flags are taken back afterwards, since other scripts use the same names."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[2] / "experiments")
        module = importlib.import_module("edge_of_stability")
    flags.FLAGS.mark_as_parsed()
    yield module
    for flag in flags.FLAGS.flags_by_module_dict().pop(module.__name__):
        delattr(flags.FLAGS, flag.name)
    del sys.modules[module.__name__]


def test_images_are_flattened_and_any_labels_become_classes(experiment, tmp_path):
    np.savez(tmp_path / "data.npz", x=np.arange(16, dtype=np.uint8).reshape(4, 2, 2), y=["dog", "cat", "dog", "eel"])
    x, y = experiment.load_arrays(tmp_path / "data.npz")
    np.testing.assert_allclose([x.mean(axis=0), x.std(axis=0)], [[0] * 4, [1] * 4], atol=1e-6)
    assert y.tolist() == [1, 0, 1, 2]


@pytest.mark.parametrize("kind", [bool, int, float])
def test_one_hot_rows_are_classes_and_a_constant_column_becomes_zero(experiment, tmp_path, kind):
    np.savez(tmp_path / "data.npz", x=[[0.1, 1], [0.1, 2], [0.1, 3]], y=np.eye(3, dtype=kind)[[2, 0, 1]])
    x, y = experiment.load_arrays(tmp_path / "data.npz")
    assert (x[:, 0].tolist(), y.tolist()) == ([0, 0, 0], [2, 0, 1])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"X": np.ones((2, 1)), "y": [0, 1]}, r"named x and y, but holds \['X', 'y'\]"),
        ({"x": np.ones((3, 1)), "y": [0, 1]}, "one number of rows"),
        ({"x": [[0.0], [np.nan]], "y": [0, 1]}, "x is not finite in row 1"),
        ({"x": ["a", "b"], "y": [0, 1]}, "x must hold real numbers"),
        ({"x": np.ones((2, 1)), "y": np.arange(4).reshape(2, 2)}, "one class for each row"),
        ({"x": np.ones((2, 1)), "y": [3, 3]}, "only one value"),
        ({"x": np.ones((2, 1)), "y": [None, 1]}, "Object arrays"),
    ],
)
def test_unusable_arrays_are_refused_with_the_cause(experiment, tmp_path, arrays, message):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(ValueError, match=message):
        experiment.load_arrays(tmp_path / "data.npz")


def test_a_missing_file_and_another_format_are_told_apart(experiment, tmp_path):
    with pytest.raises(ValueError, match="no such file"):
        experiment.load_arrays(tmp_path / "data.npz")
    np.save(tmp_path / "data.npy", np.ones(3))
    with pytest.raises(ValueError, match=r"not an \.npz"):
        experiment.load_arrays(tmp_path / "data.npy")


def test_each_threshold_is_drawn_in_the_colour_of_its_run():
    values = xr.DataArray(np.arange(1.0, 13).reshape(3, 2, 2), {"step": [0, 5, 10], "eta": [0.5, 1.0], "rank": [0, 1]})
    ax = plots.edge_of_stability(values, 2 / values.eta)
    thresholds = {line.get_color(): line.get_ydata()[0] for line in ax.lines if line.get_linestyle() == "--"}
    assert {line.get_label(): thresholds[line.get_color()] for line in ax.lines[:2]} == {"0.5": 4, "1": 2}
    assert ax.lines[1].get_ydata().tolist() == [3, 7, 11]
    plt.close(ax.figure)


def test_a_threshold_may_follow_a_schedule_on_steps_of_its_own():
    values = xr.DataArray(np.ones((3, 2)), {"step": [0, 5, 10], "peak": [0.5, 1.0]})
    rates = values.peak * xr.DataArray([0.5, 1.0, 0.5, 0.25], {"step": [0, 2, 6, 10]})
    ax = plots.edge_of_stability(values, stability_threshold("sgd", rates))
    dashed = [line.get_xydata().T.tolist() for line in ax.lines if line.get_linestyle() == "--"]
    assert dashed == [[[0, 2, 6, 10], [8, 4, 8, 16]], [[0, 2, 6, 10], [4, 2, 4, 8]]]
    plt.close(ax.figure)
