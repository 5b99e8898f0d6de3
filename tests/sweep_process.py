"""A sweep in a process of its own, for the tests of devices, hosts and kills. Its options are one JSON argument."""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax

import cgd_jax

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


if __name__ == "__main__":
    options = json.loads(sys.argv[1])
    out = options.pop("out")
    if "host" in options:
        jax.distributed.initialize(*options.pop("host"))
    if options.pop("eager_saves", False):
        from cgd_jax.sweeps import checkpoint

        checkpoint._SECONDS_BETWEEN_SAVES, checkpoint._MAX_SHARE_OF_TIME_SAVING = 0.0, 0.5
    if options.pop("diagonal", False):
        cgd_jax.save_result(regimes(), out + ".diagonal")
    cgd_jax.save_result(run(**options), out)
