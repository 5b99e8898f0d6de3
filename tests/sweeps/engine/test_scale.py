"""Several devices, several hosts, other platforms, and sweeps that are interrupted."""

import collections
import functools
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray as xr
from sweep_process import fail_at_write

from cgd_jax import cgd, count_labels, load_result, sweep
from cgd_jax.problems import TOY_PROBLEMS
from cgd_jax.sweeps.engine import arrays, kernels
from cgd_jax.sweeps.engine import job as engine
from cgd_jax.sweeps.engine.tiles import TileProgram
from cgd_jax.sweeps.training import Training

SCRIPT = Path(__file__).parents[2] / "sweep_process.py"
job = runpy.run_path(str(SCRIPT))


@pytest.fixture
def launch():
    started = []

    def start(devices=1, **options):
        environment = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
        started.append(subprocess.Popen([sys.executable, SCRIPT, json.dumps(options, default=str)], env=environment))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


def on_one_cpu(steps, **options):
    return job["run"](steps, device=jax.devices("cpu")[0], **options)


def free_address():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{free.getsockname()[1]}"


@pytest.mark.full
def test_unequal_hosts_far_apart_in_time_each_return_the_result_of_one_device(launch, tmp_path):
    # The second has one core, is 35 s late, gets no cell of the smallest grid, and is alone in failing at the end.
    address, options = free_address(), {"steps": 500, "more": True, "checkpoint": tmp_path / "progress"}
    hosts = [
        launch(3, host=[address, 2, 0], out=tmp_path / "0.nc", **options),
        launch(1, host=[address, 2, 1], out=tmp_path / "1.nc", one_core=True, delay=35, **options),
    ]
    with jax.default_device(jax.devices("cpu")[0]):
        expected = {"": on_one_cpu(500), ".diagonal": job["regimes"](), ".single": job["single"]()}
    assert [host.wait(600) for host in hosts] == [0, 0]
    for index in range(2):
        for suffix, result in expected.items():
            xr.testing.assert_equal(load_result(tmp_path / f"{index}.nc{suffix}"), result)
    assert "failed on host 1" in (tmp_path / "0.nc.error").read_text()
    assert "not a checkpoint" in (tmp_path / "1.nc.error").read_text()


@pytest.mark.full
def test_a_sweep_under_a_mesh_equals_one_without(launch):
    assert launch(2, meshes=True).wait(300) == 0


@pytest.mark.full
def test_a_sweep_resumes_after_kills_and_on_other_devices(launch, tmp_path):
    folder, steps = tmp_path / "progress", 400_000
    options = {"steps": steps, "checkpoint": folder, "out": tmp_path / "result.nc"}
    for devices, how in [(3, signal.SIGKILL), (1, signal.SIGINT), (2, signal.SIGKILL)]:
        assert launch(devices, signal_after_saves=[int(how), 6], **options).wait(300) == -how
    assert list(folder.glob("block-*"))
    assert not (tmp_path / "result.nc").exists()
    xr.testing.assert_identical(on_one_cpu(steps, checkpoint=folder), on_one_cpu(steps))


def descent(eta, k, optimizer):
    made = {"cgd": lambda: cgd(eta, k, k), "adam": lambda: optax.adam(eta)}[optimizer]()
    return TOY_PROBLEMS["ellipse"].run(made, center=k)


@pytest.fixture
def resident(monkeypatch):
    """Keep blocks on the device, in one launch of several tiles, as an accelerator does."""
    choose = engine.choose_layout

    def on_device(*args):
        return choose(*args)._replace(tile_size=64, launch_size=256, blocks=1, on_host=False)

    return lambda: monkeypatch.setattr(engine, "choose_layout", on_device)


@pytest.mark.full
def test_blocks_on_a_device_give_the_same_result_and_resume(resident, tmp_path, monkeypatch):
    grid = {"eta": np.linspace(0.05, 0.65, 25), "k": np.linspace(0, 0.2, 9), "optimizer": ["cgd"]}
    expected = sweep(descent, grid, 1000)
    assert len(count_labels(expected.outcome)) == 5
    resident()
    with monkeypatch.context() as patch:
        fail_at_write(patch, 5)
        with pytest.raises(OSError, match="No space"):
            sweep(descent, grid, 1000, checkpoint=tmp_path)
    xr.testing.assert_allclose(sweep(descent, grid, 1000, checkpoint=tmp_path), expected)


def test_a_run_that_never_settles_takes_few_launches_and_round_trips(resident, monkeypatch):
    resident()
    counts = collections.Counter()
    for owner, name in (kernels.Kernel, "launch"), (arrays, "select"):

        def counted(*args, name=name, function=getattr(owner, name)):  # noqa: B008
            counts[name] += 1
            return function(*args)

        monkeypatch.setattr(owner, name, counted)
    monkeypatch.setattr("cgd_jax.sweeps.engine.blocks._CHUNK_SECONDS", 1e6)
    sweep(descent, {"eta": [1e-6, 1e-5], "k": [0.0], "optimizer": ["adam"]}, 10_000)
    assert counts == {"launch": 14, "select": 12}


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("backend", ["scalar", "vmap"])
def test_the_steps_lower_for_accelerators(platform, backend):
    values = {"eta": jax.ShapeDtypeStruct((), jnp.float32)}
    program, data = Training.of(lambda eta: job["make_run"](eta, 0.1), values, {}, None)
    tiles = TileProgram(program, (data, np.int32(100)), values, platform)
    chosen = tiles.choose_backend(backend, 0)
    constants, carry = (
        [jnp.zeros((128,) * flag + leaf.shape, leaf.dtype) for flag, leaf in zip(*pair, strict=True)]
        for pair in zip(tiles.varies, (tiles.constants, tiles.carry), strict=True)
    )
    advance = jax.jit(functools.partial(chosen.advance, size=128))
    exported = jax.export.export(advance, platforms=[platform])(constants, carry, np.int32(0), np.int32(9))
    assert exported.platforms == (platform,)
    assert "stablehlo.while" in exported.mlir_module()
    assert "f64" not in exported.mlir_module()
