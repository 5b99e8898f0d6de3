"""Several devices, several hosts, other platforms, and sweeps that are interrupted."""

import collections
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

from cgd_jax import Run, cgd, count_labels, load_result, sweep
from cgd_jax._core import jax_internals
from cgd_jax.problems import TOY_PROBLEMS
from cgd_jax.sweeps.engine.blocks import Block
from cgd_jax.sweeps.engine.kernels import Kernels, from_signature, signature
from cgd_jax.sweeps.engine.sizes import ACCELERATOR, imposed_sizes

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
def test_hosts_refuse_and_fail_together_and_then_go_on(launch, tmp_path):
    address = free_address()
    hosts = [launch(host=[address, 2, index], out=tmp_path / f"{index}.json", mishaps=True) for index in range(2)]
    assert [host.wait(600) for host in hosts] == [0, 0]
    first, second = (json.loads((tmp_path / f"{index}.json").read_text()) for index in range(2))
    for said in first, second:
        for case, cause in {"grid": "grid", "loss": "loss", "data": "data", "steps": "number of steps"}.items():
            assert f"Hosts 0 and 1 were given sweeps with a different {cause}" in said[case]
        assert said["afterwards"] == [10.0]
    for case in "tracing", "bad argument", "training", "criterion", "diagonal":
        assert "failed on host 1" in first[case]
        assert "failed on host" not in second[case] and isinstance(second[case], str)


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


def test_a_run_that_never_settles_takes_few_launches_and_round_trips(sizes, monkeypatch):
    counts = collections.Counter()
    for name in "call", "fetch":

        def counted(self, *args, name=name, function=getattr(Kernels, name)):  # noqa: B008
            counts[name] += not self.is_rehearsing
            return function(self, *args)

        monkeypatch.setattr(Kernels, name, counted)
    monkeypatch.setattr("cgd_jax.sweeps.engine.blocks._CHUNK_SECONDS", 1e6)
    sweep(descent, {"eta": [1e-6, 1e-5], "k": [0.0], "optimizer": ["adam"]}, 10_000)
    assert counts == {"call": 27, "fetch": 12}


def test_a_chunk_is_timed_until_the_device_has_finished(sizes, monkeypatch):
    ready, take_chunk = [], Block._take_chunk

    def checked(block, most):
        fitting = take_chunk(block, most)
        ready.append(block.state.running.position.is_ready())
        return fitting

    monkeypatch.setattr(Block, "_take_chunk", checked)
    monkeypatch.setattr("cgd_jax.sweeps.engine.blocks._CHUNK_SECONDS", 0)
    make_run = lambda eta: Run(lambda x: jnp.sum(jnp.sin(x) + x), jnp.ones(20_000), optax.sgd(eta))
    sweep(make_run, {"eta": [1e-6]}, 480)
    assert ready == [True] * 20


def test_strict_promotion_changes_no_result(sizes):
    grid = {"eta": np.linspace(0.05, 0.65, 25), "k": np.linspace(0, 0.2, 3), "optimizer": ["cgd"]}
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        strict = sweep(descent, grid, 1000, tile_size=8)
    assert len(count_labels(strict.outcome)) >= 4
    xr.testing.assert_identical(sweep(descent, grid, 1000, tile_size=8), strict)


@pytest.mark.parametrize(("platform", "tile"), [("cuda", 2), ("tpu", 5)])
def test_every_kernel_lowers_for_accelerators(platform, tile, monkeypatch):
    modules, call = {}, Kernels.call

    def exporting(self, function, hints, *args):
        if function not in modules:
            exported = jax.export.export(jax.jit(function), platforms=[platform])(*from_signature(signature(args)))
            modules[function] = exported.mlir_module()
        return call(self, function, hints, *args)

    monkeypatch.setattr(Kernels, "call", exporting)
    monkeypatch.setattr(jax_internals, "as_one_kernel", lambda function, _: function)
    with imposed_sizes(ACCELERATOR):
        for backend in "scalar", "vmap":
            grid = {"eta": [0.1, 0.2, 0.3, 0.4, 0.5], "alpha": [0.1]}
            sweep(job["make_run"], grid, 9, observe={"x": lambda run: run.step}, backend=backend, tile_size=tile)
    assert {"start", "advance", "measure", "observe", "_compare", "_iterate"} <= {each.__name__ for each in modules}
    assert not any("f64" in module for module in modules.values())


@pytest.mark.full
def test_the_check_of_an_accelerator_runs_without_one():
    script = Path(__file__).parents[3] / "experiments" / "benchmarks" / "accelerator.py"
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", "PYTHONUTF8": "1"}
    done = subprocess.run([sys.executable, script, "--tiny"], env=environment, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    assert "no accelerator here" in done.stdout and "| 100.0% | 100.0% |" in done.stdout
