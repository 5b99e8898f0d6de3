"""A sweep in a process of its own, for the tests of devices, hosts and kills. Its options are one JSON argument."""

import itertools
import json
import os
import signal
import sys
import time
import unittest.mock
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import xarray as xr

import cgd_jax
from cgd_jax.sweeps.engine import blocks, checkpoint, hosts

GRID = {"eta": np.linspace(0.05, 2.6, 53), "alpha": np.geomspace(1e-3, 0.5, 29)}


def make_run(eta, alpha):
    # `shared` starts the same in every cell: sharding a sweep naively sums its gradient over the devices.
    loss = lambda w: (w["own"][0] ** 2 - w["own"][1] ** 2 + w["shared"] ** 2 / 2 - 1) ** 2 / 4
    return cgd_jax.Run(loss, {"own": jnp.full(2, alpha), "shared": 0.01}, optax.sgd(eta))


def run(steps, **options):
    with jax.enable_x64(True), jax.default_device(options.pop("device", None)):
        return cgd_jax.sweep(make_run, GRID, steps, tile_size=16, **options)


def regimes():
    return cgd_jax.diagonal.one_sample(x=0.5, mu=1.0, eta=np.linspace(0.1, 2.2, 23), alpha=GRID["alpha"], steps=300)


def single(**options):
    return cgd_jax.sweep(make_run, {"eta": [0.5], "alpha": [0.1]}, 50, **options)


def fail_at_write(patch, number):
    """Save after every round, until the disk fills."""
    savez, writes = np.savez, itertools.count(1)

    def filling_up(file, *arrays, **named):
        if next(writes) >= number:
            file.write(b"half a file")
            raise OSError(28, "No space left on device")
        savez(file, *arrays, **named)

    patch.setattr(checkpoint, "_SECONDS_BETWEEN_SAVES", 0.0)
    patch.setattr(checkpoint, "_MAX_SHARE_OF_TIME_SAVING", np.inf)
    patch.setattr(np, "savez", filling_up)


def signal_after(how, saves):
    """Save after every few steps, and send this process a signal in the middle of one of those saves."""
    savez, writes = np.savez, itertools.count(1)

    def signalling(*args, **named):
        savez(*args, **named)
        if next(writes) == saves:
            os.kill(os.getpid(), how)

    np.savez, blocks._CHUNK_SECONDS = signalling, 1e-4
    checkpoint._SECONDS_BETWEEN_SAVES, checkpoint._MAX_SHARE_OF_TIME_SAVING = 0.0, np.inf
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.


def under_meshes():
    data = np.random.default_rng(0).normal(size=(8, 4)).astype("f")

    def run(shard):
        x, start = shard(data), jnp.ones(4)

        def loss(w):
            squash = lambda h, _: (jax.lax.cond(h.sum() > 0, jnp.tanh, jnp.sin, h), None)
            return jnp.mean(jax.nn.relu(jax.lax.scan(squash, shard(x @ w), length=2)[0]) ** 2)

        return cgd_jax.sweep(lambda eta: cgd_jax.Run(loss, start, optax.adam(eta)), {"eta": np.arange(70) / 700}, 30)

    expected = run(jnp.asarray)
    for kind in jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto:
        mesh = jax.make_mesh((2,), ("rows",), (kind,))
        with jax.set_mesh(mesh):
            place = jax.reshard if kind == jax.sharding.AxisType.Explicit else jax.lax.with_sharding_constraint
            xr.testing.assert_allclose(run(lambda x: place(x, jax.P("rows"))), expected)  # noqa: B023


def with_mishaps(host):
    """What each call gives, or the error that it raises, when something is different on the second host."""

    def start_losses(scale=1.0, target=0.0, top=1.0, steps=5, check=lambda w: w):
        make_run = lambda eta: cgd_jax.Run(
            lambda w: scale * jnp.sum(check(w) - np.full(2, target)), 0.5, optax.sgd(eta)
        )
        return np.unique(cgd_jax.sweep(make_run, {"eta": np.linspace(0.01, top, 70)}, steps).start_loss).tolist()

    def fails(value, *_):
        if host:
            raise FileNotFoundError("no data on this host")
        return value

    def in_training():
        with unittest.mock.patch.object(blocks.Block, "run", fails if host else blocks.Block.run):
            return start_losses()

    calls = {
        "grid": lambda: start_losses(top=1.0 + host),
        "loss": lambda: start_losses(scale=1.0 + host),
        "data": lambda: start_losses(target=float(host)),
        "steps": lambda: start_losses(steps=5 + host),
        "tracing": lambda: start_losses(check=fails),
        "bad argument": lambda: start_losses(steps=5 - 9 * host),
        "training": in_training,
        "criterion": lambda: cgd_jax.find_boundary(
            make_run, "eta", (0.1, 3), 5, grid={"alpha": [0.1]}, passes=lambda result: fails(result.loss < 1)
        ),
        "diagonal": lambda: cgd_jax.diagonal.one_sample(x=0.5, mu=1.0, eta=0.1 - host, alpha=0.1, steps=5),
        "afterwards": lambda: start_losses(scale=10.0),
    }
    said = {}
    for name, call in calls.items():
        try:
            said[name] = call()
        except (OSError, ValueError, RuntimeError) as error:
            said[name] = str(error)
    return said


def main(out=None, host=None, one_core=False, delay=0, signal_after_saves=None, more=False, meshes=False, **options):
    if one_core and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, list(os.sched_getaffinity(0))[:1])
    if host:
        jax.distributed.initialize(*host)
    if options.get("mishaps"):
        return Path(out).write_text(json.dumps(with_mishaps(host[2])))
    if meshes:
        return under_meshes()
    if signal_after_saves:
        signal_after(*signal_after_saves)
    gather, delays = hosts.gather_rows, [delay]
    hosts.gather_rows = lambda *args: time.sleep(delays.pop() if delays else 0) or gather(*args)
    cgd_jax.save_result(run(**options), out)
    if more:
        cgd_jax.save_result(regimes(), out + ".diagonal")
        cgd_jax.save_result(single(), out + ".single")
        try:
            single(checkpoint=out if host[2] else None)
        except (ValueError, RuntimeError) as error:
            Path(out + ".error").write_text(str(error))
    return None


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
