"""However a grid is cut up, shared out and interrupted, each cell gets what a plain loop gives it."""

import dataclasses
import os
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray as xr
from sweep_process import fail_at_write

from cgd_jax import History, Max, Run, sweep
from cgd_jax.sweeps.engine import blocks, job, rows, running
from cgd_jax.sweeps.engine.sizes import imposed_sizes

CURVATURES = np.array([1.0, 0.3, 0.1])
OBSERVE = {
    "end": lambda run: run.params,
    "highest": Max(lambda run: run.params[0]),
    "path": History(lambda run: run.params[1], every=7),
}


def make_run(eta, center, kind):
    """Descent stops early, at rest or far out. The schedule has a counter, and the batches depend on one axis alone."""
    loss = lambda x, shift=0.0: jnp.sum(CURVATURES * (x - center - shift) ** 2) / 2
    if kind == "descent":
        return Run(loss, jnp.zeros(3), optax.sgd(eta))
    if kind == "schedule":
        return Run(loss, jnp.zeros(3), optax.sgd(lambda count: eta * (1 + jnp.float64(count % 3) / 100), 0.1))
    batch_fn = lambda key, step: jnp.mean(jnp.sin(center * (step % 5) + np.arange(60.0)))
    return Run(loss, jnp.zeros(3), optax.sgd(eta), batch_fn=batch_fn)


def plain_paths(eta, center, kind, steps):
    """The parameters of every cell at every step, by NumPy."""
    eta, center = eta[:, None, None], center[None, :, None]
    x = velocity = np.zeros((eta.size, center.size, 3))
    path = [x]
    for step in range(steps):
        shift = np.sin(center * (step % 5) + np.arange(60.0)).mean(-1, keepdims=True) * (kind == "batches")
        velocity = 0.1 * velocity * (kind == "schedule") + CURVATURES * (x - center - shift)
        path.append(x := x - eta * (1 + step % 3 / 100 * (kind == "schedule")) * velocity)
    return np.stack(path, 2)


def assert_plain(result, kind, steps):
    paths, stopped = plain_paths(result.eta.values, result.center.values, kind, steps), result.steps.values
    is_reached = np.arange(steps + 1) <= stopped[..., None]
    close = {"rtol": 1e-8, "atol": 1e-11, "equal_nan": False}
    end = np.take_along_axis(paths, stopped[..., None, None], 2)[:, :, 0]
    np.testing.assert_allclose(result.end, end, **close)
    np.testing.assert_allclose(result.highest, paths[..., 0].max(2, where=is_reached, initial=-np.inf), **close)
    if "path" in result:
        np.testing.assert_array_equal(result.path.notnull(), is_reached[..., ::7])
        np.testing.assert_allclose(result.path.fillna(0), np.where(is_reached, paths[..., 1], 0)[..., ::7], **close)
    assert ((result.outcome == "diverged") == (result.eta > 2.1)).all()
    if kind == "descent":
        gradient = CURVATURES * (end - result.center.values[:, None])
        np.testing.assert_allclose(result.grad_norm, np.linalg.norm(gradient, axis=-1), **close)
        assert (result.outcome[abs(result.eta - 1.5) < 0.3] == "converged").all()
        assert (stopped < steps).any()


def random_grid(rng):
    stable, unstable = rng.uniform(1e-3, 1.9, rng.integers(5, 25)), rng.uniform(2.4, 2.7, rng.integers(1, 9))
    return {"eta": rng.permutation(np.r_[stable, unstable]), "center": rng.uniform(1, 5, rng.integers(1, 6))}


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(1, 6))])
def test_a_random_layout_with_an_interruption_equals_a_plain_loop(float64, sizes, seed, tmp_path, monkeypatch):
    rng = np.random.default_rng([seed, sizes.burst])
    kind, steps, grid = ["descent", "schedule", "batches"][seed % 3], rng.integers(400, 600), random_grid(rng)
    observe = {name: each for name, each in OBSERVE.items() if name != "path" or rng.random() < 0.5}
    tile_size, threads = int(rng.choice([1, 3, 8, 64])), int(rng.integers(1, 4))
    sizes = dataclasses.replace(sizes, block_cells=tile_size * int(rng.choice([1, 2, 16])), least_group=2)
    for module in job, running:
        monkeypatch.setattr(module, "workers", lambda devices: devices * threads)
    monkeypatch.setattr(blocks, "_CHUNK_SECONDS", rng.choice([0, 0.5]))

    def call(**options):
        with imposed_sizes(sizes):
            one_kind = lambda **values: make_run(**values, kind=kind)
            return sweep(one_kind, grid, steps, observe=observe, tile_size=tile_size, **options)

    unbroken = call()
    assert_plain(unbroken, kind, steps)
    for write in rng.integers(1, 4, size=2):
        with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
            fail_at_write(patch, write)
            call(checkpoint=tmp_path)
    threads = int(rng.integers(1, 4))
    xr.testing.assert_identical(call(checkpoint=tmp_path), unbroken)


@pytest.mark.full
def test_the_same_holds_on_several_devices():
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "3"}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", "random_layout"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "2 passed" in done.stdout, done.stdout


def test_cells_that_share_their_batches_are_grouped(float64, monkeypatch):
    layouts, choose = [], job.choose_layout
    monkeypatch.setattr(
        job, "choose_layout", lambda *args, **named: layouts.append(choose(*args, **named)) or layouts[0]
    )
    observe = {name: OBSERVE[name] for name in ("end", "highest")}
    grid = {"center": np.array([1.0, 2.0, 3.0]), "eta": np.linspace(0.1, 1.9, 20)}
    with imposed_sizes(dataclasses.replace(job.current_sizes(), least_group=16)):
        result = sweep(lambda **values: make_run(**values, kind="batches"), grid, 50, observe=observe)
    assert layouts[0].grouped == [0]
    assert_plain(result.transpose("eta", "center", ...), "batches", 50)


@pytest.mark.parametrize("seed", range(5))
def test_no_two_lanes_write_to_one_row(seed):
    mask = np.random.default_rng(seed).random(64) < seed / 4
    chosen = rows.Rows.of(mask, tile_size=8)
    assert len(set(chosen.which.tolist())) == 64
    written = rows.over_tiles(lambda tile: tile + 100, jnp.arange(64), chosen, 8, into=-jnp.ones(64, int))
    np.testing.assert_array_equal(written, np.where(mask, np.arange(64) + 100, -1))
