"""A checkpoint gives the unbroken result or a refusal, and a refusal changes nothing."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray as xr
from sweep_process import fail_at_write

from cgd_jax import History, Run, Static, sweep
from cgd_jax.sweeps.engine.cells import Cells


def interrupted(monkeypatch, call, write=4):
    with monkeypatch.context() as patch:
        fail_at_write(patch, write)
        with pytest.raises(OSError, match="No space"):
            call()


def snapshot(folder):
    return folder.stat().st_mtime_ns, {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_failed_write_loses_nothing_and_finished_rounds_are_not_repeated(tmp_path, monkeypatch):
    def noisy(eta):  # Its state holds a key, an integer and bfloat16. The last cell diverges early.
        chained = optax.chain(optax.add_noise(0.01, 0.0, key=jax.random.key(0)), optax.sgd(eta))
        return Run(lambda p: jnp.sum(p["w"] ** 2) + p["b"] ** 2, {"w": jnp.ones(2), "b": jnp.bfloat16(1)}, chained)

    def call(**options):
        return sweep(noisy, {"eta": [0.01, 0.1, 9.0]}, 1000, observe={"b": History(lambda r: r.params["b"])}, **options)

    expected, starts, advance = call(), [], Cells.advance
    interrupted(monkeypatch, lambda: call(checkpoint=tmp_path))
    monkeypatch.setattr(
        Cells, "advance", lambda cells, first, last: starts.append(first) or advance(cells, first, last)
    )
    xr.testing.assert_identical(call(checkpoint=tmp_path), expected)
    assert 48 < starts[0] < 1000
    starts.clear()
    xr.testing.assert_identical(call(checkpoint=tmp_path), expected)
    assert starts == []


def slow(name="w", callback=lambda w: w, **options):
    make_run = lambda eta: Run(lambda p: (callback(p[name]) - 9) ** 2, {name: 0.0}, optax.adam(eta))
    return sweep(make_run, {"eta": [1e-3, 2e-3]}, 1000, **options)


def test_a_renamed_parameter_resumes(tmp_path, monkeypatch):
    interrupted(monkeypatch, lambda: slow("w", checkpoint=tmp_path))
    xr.testing.assert_identical(slow("weights", checkpoint=tmp_path), slow())


def test_a_loss_with_a_debug_callback_resumes(tmp_path, monkeypatch):
    logged = lambda w: jax.debug.callback(lambda: None) or w
    interrupted(monkeypatch, lambda: slow(callback=logged, checkpoint=tmp_path))
    xr.testing.assert_allclose(slow(callback=logged, checkpoint=tmp_path), slow())


@pytest.mark.filterwarnings("ignore:This sweep cannot resume")
def test_a_loss_that_reads_from_python_does_not_resume(tmp_path):
    shifted = lambda w: w + jax.pure_callback(lambda: np.float32(1), jax.ShapeDtypeStruct((), "f"))
    with pytest.warns(UserWarning, match="cannot resume"):
        slow(callback=shifted, checkpoint=tmp_path)
    with pytest.raises(ValueError, match="callback"):
        slow(callback=shifted, checkpoint=tmp_path)


def call(folder, target=1.0, power=2, etas=(0.1, 0.2), steps=10, label="a", seen="x", **options):
    loss = lambda x: jnp.sum((x - np.full(2, target)) ** power)
    make_run = lambda eta, tag: Run(loss, jnp.zeros(2), optax.sgd(eta))
    grid, observe = {"eta": etas, "tag": Static([label])}, {seen: lambda run: run.params}
    return sweep(make_run, grid, steps, observe=observe, checkpoint=folder, tile_size=1, **options)


def test_a_checkpoint_from_another_sweep_is_refused_untouched(tmp_path):
    folder = tmp_path / "progress"
    expected, before = call(folder), snapshot(folder)
    for change, cause in [
        ({"etas": (0.1, 0.3)}, "grid"),
        ({"label": "b"}, "axes"),
        ({"steps": 11}, "steps"),
        ({"power": 4}, "loss"),
        ({"target": 2.0}, "data"),
        ({"seen": "y"}, "observers"),
        ({"stop_early": False}, "stop_early"),
        ({"backend": "vmap"}, "back end"),
    ]:
        with pytest.raises(ValueError, match=f"different .*{cause}"):
            call(folder, **change)
    assert snapshot(folder) == before
    xr.testing.assert_identical(call(folder), expected)
    with pytest.raises(ValueError, match="not a checkpoint"):
        call(tmp_path)


def test_a_checkpoint_of_another_version_is_refused_untouched(tmp_path):
    (tmp_path / "sweep.json").write_text(json.dumps({"grid": []}))
    before = snapshot(tmp_path)
    with pytest.raises(ValueError, match="different version"):
        call(tmp_path)
    assert snapshot(tmp_path) == before


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[content.index(b"\n", content.index(b"arr_1.npy") + 60) + 1] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("sweep.json", lambda path: path.write_text("{")),
        ("layout-0.json", lambda path: path.write_text("{}")),
        ("block-0-1-2.npz", lambda path: path.write_bytes(path.read_bytes()[:-50])),
        ("block-0-1-2.npz", flip_a_bit),
        ("block-0-1-2.npz", lambda path: shutil.copy(path.with_name("old"), path)),
    ],
)
def test_a_damaged_file_is_named_before_anything_is_written(tmp_path, monkeypatch, name, damage):
    monkeypatch.setattr("cgd_jax.sweeps.engine.job.workers", lambda devices: devices[:1] * 2)
    call(tmp_path)
    (tmp_path / "block-0-0-2.npz").rename(tmp_path / "old")
    damage(tmp_path / name)
    before = snapshot(tmp_path)
    with pytest.raises(ValueError, match=f"{name} is damaged"):
        call(tmp_path)
    assert snapshot(tmp_path) == before
