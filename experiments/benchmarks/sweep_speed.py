"""`sweep` beside `jit(vmap(scan))`, first call and warm. Each workload has a new process, as a user's script does.

python experiments/benchmarks/sweep_speed.py --workloads=unseen
"""

import multiprocessing
import statistics
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import app, flags
from sweep_unseen import UNSEEN
from sweep_workloads import TUNED, Workload
from timing import print_table, seconds, side_by_side

from cgd_jax import sweep

NAMES = flags.DEFINE_list("workloads", ["unseen", "tuned"], "The workloads by name, or the sets unseen and tuned.")
BACKEND = flags.DEFINE_string("backend", "auto", "The back end of `sweep`.")


def plain_sweep(workload: Workload) -> Callable[[], np.ndarray]:
    """What a user would write: every step of every cell, and then the final loss."""

    def final_loss(values: dict[str, jax.Array]) -> jax.Array:
        run = workload.make_run(**values)

        def loss(params: Any, step: Any) -> jax.Array:
            if run.batch_fn is None:
                return run.loss_fn(params)
            key = jax.random.key(0) if run.key is None else run.key
            return run.loss_fn(params, run.batch_fn(jax.random.fold_in(key, step), step))

        def step(state: Any, step: jax.Array) -> tuple[Any, None]:
            updates, opt_state = run.optimizer.update(jax.grad(loss)(state[0], step), state[1], state[0])
            return (optax.apply_updates(state[0], updates), opt_state), None

        (params, _), _ = jax.lax.scan(step, (run.params, run.opt_state), jnp.arange(workload.steps))
        return loss(params, workload.steps)

    compiled = jax.jit(jax.vmap(final_loss))
    meshes = np.meshgrid(*workload.grid.values(), indexing="ij")
    values = {name: jax.device_put(mesh.ravel()) for name, mesh in zip(workload.grid, meshes, strict=True)}
    return lambda: np.asarray(compiled(values))


def measure(name: str, backend: str) -> dict[str, Any]:
    workload = (TUNED | UNSEEN)[name]()
    seconds(lambda: jax.jit(jnp.sin)(1.0))  # Start the compiler, so that neither pays for that.
    with jax.enable_x64(workload.x64):
        jobs = {
            "sweep": lambda: sweep(*workload[:3], backend=backend, progress=False),
            "plain": plain_sweep(workload),
        }
        # `sweep` goes first, so it pays for importing xarray, and plain gains from whatever JAX has cached.
        first = {peer: seconds(job) for peer, job in jobs.items()}
        warm = side_by_side(jobs)
        run = jax.eval_shape(lambda: workload.make_run(**{k: v[0] for k, v in workload.grid.items()}).params)
    return {
        "workload": name,
        "parameters": optax.tree.size(run),
        "cells": int(np.prod([len(axis) for axis in workload.grid.values()])),
        "steps": workload.steps,
        "first": first["sweep"],
        "plain first": first["plain"],
        "first ÷ limit": first["sweep"] / (1.2 * first["plain"] + 0.2),
        "warm": warm["sweep"],
        "plain warm": warm["plain"],
        "warm ÷ limit": warm["sweep"] / (1.1 * warm["plain"] + 0.01),
        "speed-up": warm["plain"] / warm["sweep"],
    }


def main(_: list[str]) -> None:
    names = [name for each in NAMES.value for name in {"tuned": TUNED, "unseen": UNSEEN}.get(each, [each])]
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        rows = [pool.apply(measure, (name, BACKEND.value)) for name in names]
    print_table(rows)
    if long := [row["speed-up"] for row in rows if row["plain warm"] > 0.1]:
        print(f"\nGeometric mean speed-up where plain takes over 0.1 s: {statistics.geometric_mean(long):.2f}")


if __name__ == "__main__":
    app.run(main)
