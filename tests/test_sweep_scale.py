"""Several devices, several hosts, other platforms, and sweeps that are interrupted."""

import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray as xr

from cgd_jax import Run, Static, load_result, sweep, tracing
from cgd_jax.sweeps import engine
from cgd_jax.sweeps.blocks import BlockProgram
from cgd_jax.sweeps.tiles import TileProgram
from cgd_jax.sweeps.training import Training

SCRIPT = Path(__file__).with_name("sweep_process.py")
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


def test_two_hosts_of_two_devices_each_return_the_result_of_one_device(launch, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    options = {"devices": 2, "steps": 500, "diagonal": True, "checkpoint": tmp_path / "progress"}
    hosts = [launch(host=[address, 2, index], out=tmp_path / f"{index}.nc", **options) for index in range(2)]
    expected = on_one_cpu(500)
    with jax.default_device(jax.devices("cpu")[0]):
        regimes = job["regimes"]()
    assert [host.wait(300) for host in hosts] == [0, 0]
    for index in range(2):
        xr.testing.assert_equal(load_result(tmp_path / f"{index}.nc"), expected)
        xr.testing.assert_equal(load_result(tmp_path / f"{index}.nc.diagonal"), regimes)


def test_a_sweep_resumes_after_kills_and_on_other_devices(launch, tmp_path):
    folder, steps = tmp_path / "progress", 400_000
    options = {"steps": steps, "checkpoint": folder, "out": tmp_path / "result.nc", "eager_saves": True}
    saves = lambda: {path.stat().st_mtime_ns for path in folder.glob("block-*")}
    for devices, how in [(3, signal.SIGKILL), (1, signal.SIGINT), (2, signal.SIGKILL)]:
        process, seen = launch(devices, **options), saves()
        wanted = len(seen) + 6
        while len(seen) < wanted and process.poll() is None:
            seen |= saves()
            time.sleep(0.001)
        process.send_signal(how)
        assert process.wait(60) != 0
    assert not (tmp_path / "result.nc").exists()
    xr.testing.assert_identical(on_one_cpu(steps, checkpoint=folder), on_one_cpu(steps))


def noisy(eta, optimizer=optax.adam):
    """Its state holds a key, an integer and bfloat16, all of which a checkpoint must restore."""
    chained = optax.chain(optax.add_noise(0.01, 0.0, key=jax.random.key(0)), optimizer(eta))
    return Run(lambda p: jnp.sum(p["w"] ** 2) + p["b"] ** 2, {"w": jnp.ones(2), "b": jnp.bfloat16(1)}, chained)


def test_a_failed_write_loses_nothing_and_finished_rounds_are_not_repeated(tmp_path, monkeypatch):
    grid, rounds, writes = {"eta": [0.01, 0.1]}, [], []
    compile_, savez = engine._compile, np.savez

    def counting(*args):
        fill, advance = compile_(*args)
        return fill, lambda *block: rounds.append(1) or advance(*block)

    def filling_up(file, **arrays):
        writes.append(1)
        if len(writes) > 4:
            file.write(b"half a file")
            raise OSError(28, "No space left on device")
        savez(file, **arrays)

    monkeypatch.setattr(engine, "_compile", counting)
    expected, total = sweep(noisy, grid, 1000), len(rounds)
    with monkeypatch.context() as patch:
        patch.setattr("cgd_jax.sweeps.checkpoint._SECONDS_BETWEEN_SAVES", 0.0)
        patch.setattr("cgd_jax.sweeps.checkpoint._MAX_SHARE_OF_TIME_SAVING", np.inf)
        patch.setattr(np, "savez", filling_up)
        with pytest.raises(OSError, match="No space"):
            sweep(noisy, grid, 1000, checkpoint=tmp_path)
    for still_to_run in (total - 3, 0):
        rounds.clear()
        xr.testing.assert_identical(sweep(noisy, grid, 1000, checkpoint=tmp_path), expected)
        assert len(rounds) == still_to_run


def test_a_programs_identity_holds_nothing_of_its_process():
    def make_run(seed):
        loss = lambda x, batch: jnp.sum(jax.nn.relu(x * batch))
        start = jax.random.normal(jax.random.key(seed), 2)
        return Run(loss, start, optax.lbfgs(), batch_fn=lambda key, _: jax.random.normal(key))

    program, _ = Training.of(make_run, {"seed": 0}, {}, 1, None)
    lines = [line for traced in (program.setup, program.train) for line in tracing._describe(traced.jaxpr)]
    assert any("threefry" in line for line in lines)
    assert not [line for line in lines if "0x" in line]


def test_a_checkpoint_from_another_sweep_is_refused(tmp_path):
    def call(target=1.0, power=2, etas=(0.1, 0.2), steps=10, label="a", checkpoint=tmp_path / "progress", **options):
        make_run = lambda eta, tag: Run(
            lambda x: jnp.sum((x - np.full(2, target)) ** power), jnp.zeros(2), optax.sgd(eta)
        )
        return sweep(make_run, {"eta": etas, "tag": Static([label])}, steps, checkpoint=checkpoint, **options)

    expected = call()
    for change, cause in [
        ({"etas": (0.1, 0.3)}, "grid"),
        ({"label": "b"}, "axes"),
        ({"steps": 11}, "steps"),
        ({"power": 4}, "loss"),
        ({"target": 2.0}, "data"),
        ({"observe": {"x": lambda run: run.params}}, "observers"),
    ]:
        with pytest.raises(ValueError, match=f"different .*{cause}"):
            call(**change)
    xr.testing.assert_identical(call(), expected)
    with pytest.raises(ValueError, match="not a checkpoint"):
        call(checkpoint=tmp_path)
    next((tmp_path / "progress").glob("block-*")).write_bytes(b"rot")
    with pytest.raises(ValueError, match="damaged"):
        call()


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("name", ["expanded", "vmapped"])
def test_a_round_lowers_for_accelerators(platform, name):
    make_run = {"expanded": lambda eta: job["make_run"](eta, 0.1), "vmapped": noisy}[name]
    values = {"eta": jax.ShapeDtypeStruct((), jnp.float32)}
    program, data = Training.of(make_run, values, {}, 100, None)
    tiles = TileProgram(program, data, values, platform)
    assert tiles.expanded == (name == "expanded")
    blocks = BlockProgram(tiles, 128, 512)

    def first_round(etas, share, clock):
        constants, progress, outputs = blocks.fill(data, {"eta": etas}, share)
        return blocks.round(constants, progress, progress, outputs, clock)[1]

    triple = jnp.zeros(3, jnp.int32)
    exported = jax.export.export(jax.jit(first_round), platforms=[platform])(jnp.ones(500), triple, triple)
    assert exported.platforms == (platform,)
    assert "stablehlo.while" in exported.mlir_module()
    assert "f64" not in exported.mlir_module()
