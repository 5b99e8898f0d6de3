"""Labels compare with their words, whatever xarray has done to them."""

import copy
import pickle
from pathlib import Path

import numpy as np
import optax
import pytest
import xarray as xr

import cgd_jax
from cgd_jax import Outcome, Run, diagonal, load_result, save_result, sweep

WORDS = [["converged"] * 2, ["periodic"] * 2, ["diverged"] * 2]


def make_run(eta, start=1.0):
    return Run(lambda x: x**2, start, optax.sgd(eta))


@pytest.fixture(scope="module")
def result():
    return sweep(make_run, {"eta": [0.25, 1.0, 1.5], "start": [1.0, 2.0]}, 200)


@pytest.fixture(scope="module")
def plain(result):
    """The same result with bare integers, as xarray alone would read it."""
    return result.as_numpy()


def test_a_word_an_enum_and_a_number_pick_the_same_cells(result):
    assert result.outcome.astype(str).values.tolist() == WORDS
    for label in "periodic", Outcome.periodic, int(Outcome.periodic):
        assert (result.outcome == label).values.tolist() == [[False] * 2, [True] * 2, [False] * 2]
        assert (label != result.outcome).sum() == 4
    assert result.outcome.isin(["converged", "diverged"]).sum() == 4
    assert (result.outcome == xr.DataArray(WORDS, dims=result.outcome.dims)).all()
    assert result.outcome.sel(eta=1.5, start=1) == "diverged"
    assert Outcome(int(result.outcome[0, 0])) is Outcome(result.outcome[0, 0].item()) is Outcome.converged
    assert type(result.outcome.values) is np.ndarray
    assert result.outcome.dtype == np.int8


@pytest.mark.parametrize(
    "ask", [lambda x: x == "convergd", lambda x: x != "", lambda x: x.isin(["stalled", "chaotic"])]
)
def test_an_unknown_word_is_refused_with_the_known_ones(result, ask):
    with pytest.raises(ValueError, match=r"is not one of these labels: .*converged"):
        ask(result.outcome)


REARRANGE = {
    "sel": lambda r: r.sel(eta=[1.5, 0.25]),
    "one cell": lambda r: r.isel(eta=0, start=1),
    "pointwise": lambda r: r.isel(eta=xr.DataArray([0, 2]), start=xr.DataArray([1, 0])),
    "transpose": lambda r: r.transpose("start", "eta"),
    "where": lambda r: r.where(r.eta < 1.2),
    "drop": lambda r: r.where(r.eta < 1.2, drop=True),
    "concat": lambda r: xr.concat([r, r], "repeat"),
    "merge": lambda r: xr.merge([r.isel(eta=[0]), r.isel(eta=[2])], join="outer", compat="no_conflicts"),
    "stack": lambda r: r.stack(cell=["eta", "start"]).unstack(),
    "expand": lambda r: r.expand_dims(seed=2).squeeze(),
    "reindex": lambda r: r.reindex(eta=[0.25, 7]),
    "sort": lambda r: r.sortby("eta", ascending=False),
    "shift": lambda r: r.shift(eta=1).roll(start=1),
    "group": lambda r: r.groupby("eta").first(),
    "min": lambda r: r.min("start"),
    "copy": copy.deepcopy,
    "pickle": lambda r: pickle.loads(pickle.dumps(r)),
}


@pytest.mark.parametrize("name", REARRANGE)
def test_labels_that_were_rearranged_keep_their_values_and_their_words(result, plain, name):
    found, expected = (REARRANGE[name](each).outcome for each in (result, plain))
    assert found.identical(expected)
    assert (found == "converged").any()
    assert (found == "converged").equals(expected == Outcome.converged)


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x.mean(),
        lambda x: x + 1,
        lambda x: x.diff("eta"),
        lambda x: x.argmax("eta"),
        lambda x: x.astype(bool).any("eta"),
        lambda x: x.isnull(),
        lambda x: x.to_dataframe().to_xarray().outcome,
        lambda x: x.groupby(x).count(),
        lambda x: x.coarsen(start=2).max(),
        lambda x: xr.DataArray(np.unique(x)),
        lambda x: xr.DataArray(x.plot().get_array()),
        lambda x: xr.load_dataarray(x.to_netcdf(engine="h5netcdf")),
    ],
)
def test_all_else_treats_labels_as_the_integers_that_they_are(result, plain, use):
    assert use(result.outcome).equals(use(plain.outcome))


def test_a_label_is_printed_and_assigned_as_a_word(result):
    assert "converged converged" in repr(result)
    assert "[diverged diverged]" in repr(result.outcome)
    changed = result.outcome.copy()
    changed[0, 0] = "stalled"
    assert (changed[0, 0], result.outcome[0, 0]) == (Outcome.stalled, Outcome.converged)


def test_a_stored_result_has_integers_on_disk_and_words_once_loaded(result, tmp_path):
    save_result(result, tmp_path / "a.nc")
    assert xr.load_dataset(tmp_path / "a.nc").outcome.dtype == np.int8
    assert load_result(tmp_path / "a.nc").outcome.astype(str).values.tolist() == WORDS
    old = load_result(Path(__file__).parents[1] / "data/result_format_1.nc")
    assert (old.outcome == "converged").sum() == cgd_jax.count_labels(old.outcome)["converged"]


def test_regimes_and_failures_have_words_too():
    assert diagonal.one_sample(x=0.5, mu=1.0, eta=10.0, alpha=0.01, steps=100).regime == "diverged"
    assert cgd_jax.find_boundary(make_run, "eta", (0.5, 3.0), 200).failure != "converged"
