"""`sweep` beside `jit(vmap(scan))` and a parallel Numba loop with early exit.

python experiments/benchmarks/sweep_speed.py                                    # CPU
python experiments/benchmarks/sweep_speed.py --side=2048 --cases=dot,sum,dict   # accelerator
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numba
import numpy as np
import optax
import xarray  # noqa: F401  (so that its import is no part of the first call)
from absl import app, flags
from timing import print_table, seconds, side_by_side

import cgd_jax
from cgd_jax import Run, problems
from cgd_jax.run import take_step

SIDE = flags.DEFINE_integer("side", 256, "Points along each axis of the large grids.")
STEPS = flags.DEFINE_integer("steps", 5000, "Steps of each small problem.")
CASES = flags.DEFINE_list("cases", None, "The cases to run. By default, all.")
X64 = flags.DEFINE_bool("x64", True, "Whether the small problems use float64.")


class Case(NamedTuple):
    make_run: Callable[..., Run]
    grid: dict[str, np.ndarray]
    steps: int
    x64: bool
    has_numba_peer: bool = False


def diagonal_run(spelling: str, optimizer: Callable[..., Any], eta: jax.Array, alpha: jax.Array) -> Run:
    """The one-sample diagonal network, in the ways that a user might write it."""
    x = jnp.array([1.0, 0.5])
    losses = {
        "dot": lambda w: (jnp.dot(x, w[:2] ** 2 - w[2:] ** 2) - 1) ** 2 / 4,
        "sum": lambda w: (jnp.sum(x * (w[:2] ** 2 - w[2:] ** 2)) - 1) ** 2 / 4,
        "dict": lambda w: (x @ (w["plus"] ** 2 - w["minus"] ** 2) - 1) ** 2 / 4,
    }
    start = {"plus": alpha * jnp.ones(2), "minus": alpha * jnp.ones(2)} if spelling == "dict" else alpha * jnp.ones(4)
    return Run(losses[spelling], start, optimizer(eta))


def toy_run(problem: problems.ToyProblem, eta: jax.Array, k: jax.Array) -> Run:
    return problem.run(cgd_jax.cgd(eta, k, k))


def quadratic_run(eta: jax.Array, seed: jax.Array) -> Run:
    """A hundred parameters: too many to expand into scalars."""
    curvatures = jnp.geomspace(1e-4, 1, 100)
    return Run(lambda w: jnp.sum(curvatures * w**2) / 2, jax.random.normal(jax.random.key(seed), 100), optax.sgd(eta))


def network_run(data: problems.Split, batch_size: int | None, eta: jax.Array, seed: jax.Array) -> Run:
    def loss(layers: Any, batch: problems.Split = data) -> jax.Array:
        return problems.cross_entropy(problems.mlp(layers, batch.x), batch.labels)

    layers = problems.init_mlp(jax.random.key(seed), [64, 32, 32, 10])
    return Run(loss, layers, optax.sgd(eta), batch_fn=batch_size and problems.minibatches(data, batch_size))


def cases() -> dict[str, Case]:
    side, small = SIDE.value, functools.partial(Case, steps=STEPS.value, x64=X64.value)
    etas, alphas = np.linspace(0.05, 2, side), np.geomspace(1e-4, 0.5, side)
    dot, data = functools.partial(diagonal_run, "dot", optax.sgd), problems.digits(512)[0]
    seeds = {"eta": np.geomspace(0.01, 0.5, 16), "seed": np.arange(4)}
    return {
        "100-cells": small(dot, {"eta": np.linspace(0.05, 2, 10), "alpha": np.geomspace(1e-4, 0.5, 10)}),
        **{
            spelling: small(
                functools.partial(diagonal_run, spelling, optax.sgd),
                {"eta": etas, "alpha": alphas},
                has_numba_peer=True,
            )
            for spelling in ("dot", "sum", "dict")
        },
        **{
            name: small(functools.partial(toy_run, problem), {"eta": etas * 0.6, "k": np.linspace(0, 0.3, side)})
            for name, problem in problems.TOY_PROBLEMS.items()
        },
        "slow-sgd": small(dot, {"eta": etas * 1e-4, "alpha": alphas}),
        "adam": small(functools.partial(diagonal_run, "dot", optax.adam), {"eta": etas[::4] / 100, "alpha": alphas}),
        "100-parameters": small(quadratic_run, {"eta": etas[::4] / 2, "seed": np.arange(side // 8)}),
        "network": Case(functools.partial(network_run, data, None), seeds, 100, x64=False),
        "minibatch": Case(functools.partial(network_run, data, 32), seeds, 500, x64=False),
    }


def plain_sweep(case: Case) -> Callable[[], np.ndarray]:
    """What a user would write: every step of every cell, and then the final loss."""

    def final_loss(values: dict[str, jax.Array]) -> jax.Array:
        run = case.make_run(**values)

        def at(state: Any, step: Any) -> Run:
            return Run(run.loss_fn, state[0], run.optimizer, batch_fn=run.batch_fn, opt_state=state[1], step=step)

        def step(state: Any, step: jax.Array) -> tuple[Any, None]:
            after = take_step(at(state, step)).run
            return (after.params, after.opt_state), None

        state, _ = jax.lax.scan(step, (run.params, run.opt_state), jnp.arange(case.steps))
        return at(state, case.steps).value_fn()(state[0])

    compiled = jax.jit(jax.vmap(final_loss))
    meshes = np.meshgrid(*case.grid.values(), indexing="ij")
    values = {name: jax.device_put(mesh.ravel()) for name, mesh in zip(case.grid, meshes, strict=True)}
    return lambda: np.asarray(compiled(values))


@numba.njit(parallel=True, fastmath=True)
def numba_sweep(etas: np.ndarray, alphas: np.ndarray, steps: int) -> np.ndarray:
    """The diagonal network by hand. It stops at |r| < 1e-10, which is sooner than `sweep` does."""
    losses = np.empty((len(etas), len(alphas)))
    for column in numba.prange(len(alphas)):  # threads share α, along which the work is even
        for row in range(len(etas)):
            eta, r = etas[row], 0.0
            a = b = c = d = alphas[column]
            for _ in range(steps + 1):
                r = a * a - c * c + 0.5 * (b * b - d * d) - 1
                if not 1e-10 < abs(r) < 1e6:
                    break
                g = eta * r
                a, b, c, d = a - g * a, b - 0.5 * g * b, c + g * c, d + 0.5 * g * d
            losses[row, column] = r * r / 4
    return losses


def measure(name: str, case: Case) -> dict[str, Any]:
    jobs = {
        "sweep": lambda: cgd_jax.sweep(case.make_run, case.grid, case.steps, progress=False),
        "plain": plain_sweep(case),
    }
    first = {peer: seconds(job) for peer, job in jobs.items()}
    if case.has_numba_peer and jax.default_backend() == "cpu":
        jobs["numba"] = functools.partial(numba_sweep, *case.grid.values(), case.steps)
    warm = side_by_side(jobs)
    return {
        "case": name,
        **{f"{peer} (s)": time for peer, time in warm.items()},
        **{f"{peer} ÷ sweep": time / warm["sweep"] for peer, time in warm.items() if peer != "sweep"},
        **{f"first {peer} (s)": time for peer, time in first.items()},
    }


def main(_: list[str]) -> None:
    known = cases()
    # Start the compiler, so that the first case does not pay for that.
    seconds(lambda: jax.jit(jnp.sin)(1.0))
    rows = []
    for name in CASES.value or known:
        with jax.enable_x64(known[name].x64):
            rows.append(measure(name, known[name]))
    print_table(rows)


if __name__ == "__main__":
    app.run(main)
