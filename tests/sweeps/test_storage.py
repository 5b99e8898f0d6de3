import errno
import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray as xr

from cgd_jax import Run, __version__, count_labels, load_result, save_result, sweep
from cgd_jax.sweeps.storage import atomic_write


@pytest.fixture
def result():
    labels = {"flag_values": np.array([0, 1], np.int8), "flag_meanings": "converged diverged"}
    return xr.Dataset(
        {
            "outcome": (("eta", "name"), np.array([[0, 0], [0, 1]], np.int8), labels),
            "loss": (("eta", "name"), np.array([[0.0, 1e-30], [np.nan, np.inf]], np.float32)),
        },
        {"eta": [0.1, 0.2], "name": ["007", "η = $1"], "nesterov": True, "seed": 2**40 + 1},
    )


def test_plain_xarray_reads_the_values_configuration_and_versions(result, tmp_path):
    path = tmp_path / "new folder" / "résultat.nc"
    save_result(result, path, config={"etas": np.array([0.1, 0.2]), "data": Path("x.npz"), "seed": None})
    stored = xr.load_dataset(path)
    xr.testing.assert_equal(stored, result)
    assert (stored.outcome.dtype, stored.loss.dtype, stored.nesterov.dtype) == (np.int8, np.float32, bool)
    assert count_labels(stored.outcome) == {"converged": 3, "diverged": 1}
    assert stored.attrs["format_version"] == 1
    assert json.loads(stored.attrs["config"]) == {"etas": [0.1, 0.2], "data": "x.npz", "seed": None}
    assert json.loads(stored.attrs["library_versions"])["jax"] == jax.__version__
    assert json.loads(stored.attrs["library_versions"])["cgd-jax"] == __version__
    assert result.attrs == {}


def test_types_that_netcdf_lacks_are_widened_or_written_as_text(tmp_path):
    widths = np.empty(2, object)
    widths[:] = [(8, 8), None]
    result = xr.Dataset({"loss": ("widths", np.array([0.5, 3], jnp.bfloat16))}, {"widths": widths})
    save_result(result, tmp_path / "a.nc")
    stored = load_result(tmp_path / "a.nc")
    assert stored.loss.values.tolist() == [0.5, 3]
    assert stored.widths.values.tolist() == ["(8, 8)", "None"]


def test_an_existing_result_is_replaced_only_on_request(result, tmp_path):
    save_result(result, tmp_path / "a.nc")
    with pytest.raises(FileExistsError, match="overwrite"):
        save_result(result.isel(eta=[0]), tmp_path / "a.nc")
    assert load_result(tmp_path / "a.nc").sizes["eta"] == 2
    save_result(load_result(tmp_path / "a.nc").isel(eta=[0]), tmp_path / "a.nc", overwrite=True)
    assert load_result(tmp_path / "a.nc").sizes["eta"] == 1
    assert [path.name for path in tmp_path.iterdir()] == ["a.nc"]


def test_a_file_that_appears_during_the_write_is_kept(tmp_path):
    with pytest.raises(FileExistsError), atomic_write(tmp_path / "a") as temporary:
        temporary.write_text("ours")
        (tmp_path / "a").write_text("theirs")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["theirs"]


def test_a_file_system_without_hard_links_is_served(tmp_path, monkeypatch):
    def refuse(*paths):
        raise OSError(errno.EPERM, "no links")

    monkeypatch.setattr(os, "link", refuse)
    with atomic_write(tmp_path / "a") as temporary:
        temporary.write_text("ours")
    assert (tmp_path / "a").read_text() == "ours"


def test_a_write_that_runs_out_of_room_leaves_the_old_result_whole(result, tmp_path):
    save_result(result, tmp_path / "a.nc")
    code = """
import resource, sys, numpy, xarray, cgd_jax
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
cgd_jax.save_result(xarray.Dataset({"loss": ("eta", numpy.ones(100_000))}), sys.argv[1], overwrite=True)
"""
    done = subprocess.run([sys.executable, "-c", code, tmp_path / "a.nc"], capture_output=True, text=True)
    assert done.returncode == 1
    assert "File too large" in done.stderr
    xr.testing.assert_equal(load_result(tmp_path / "a.nc"), result)
    assert [path.name for path in tmp_path.iterdir()] == ["a.nc"]


def test_other_files_are_refused_by_name(result, tmp_path):
    result.to_netcdf(tmp_path / "plain.nc")
    result.assign_attrs(format_version=2).to_netcdf(tmp_path / "newer.nc")
    (tmp_path / "cut.nc").write_bytes((tmp_path / "plain.nc").read_bytes()[:2000])
    (tmp_path / "text.nc").write_text("eta,loss\n")
    for name, cause in {"plain": "not written by", "newer": "Upgrade", "cut": "damaged", "text": "damaged"}.items():
        with pytest.raises(ValueError, match=f"{name}.nc.*{cause}"):
            load_result(tmp_path / f"{name}.nc")
    with pytest.raises(FileNotFoundError):
        load_result(tmp_path / "missing.nc")


def test_any_name_and_any_numpy_setting_can_be_saved(tmp_path):
    def make_run(**axes):
        return Run(lambda x: x**2, 1.0, optax.sgd(axes["opt/rate"]))

    observe = dict.fromkeys(["val/loss", "", ".", "%", "η"], lambda run: run.params * np.ones(2))
    result = sweep(make_run, {"opt/rate": [0.1, 0.2]}, 3, observe=observe)
    config = {
        np.int64(1): np.float32(2),
        "nested": {np.str_("on"): np.True_},
        "seeds": (np.arange(2), np.longdouble(1)),
    }
    save_result(result, tmp_path / "result.nc", config=config)
    stored = load_result(tmp_path / "result.nc")
    xr.testing.assert_equal(stored, result)
    assert json.loads(stored.attrs["config"]) == {"1": 2, "nested": {"on": True}, "seeds": [[0, 1], "1.0"]}
