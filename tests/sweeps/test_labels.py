"""No label is contradicted by a float64 run a hundred times as long. `pytest -s` prints what that caution costs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from cgd_jax import Outcome, Run, add_control, sweep
from cgd_jax.run import take_step

PROBLEMS, STEPS = 1000, 480


def draws(problem):
    """Functions that give this problem's random numbers, which are the same in both precisions."""
    rng = np.random.default_rng(0)
    row = lambda table: jnp.asarray(table.astype(np.float32), float)[problem]
    uniform = lambda low, high, *shape: row(rng.uniform(low, high, (PROBLEMS, *shape)))
    spread = lambda low, high, *shape: row(10 ** rng.uniform(low, high, (PROBLEMS, *shape)))
    rotation = lambda size: row(np.linalg.qr(rng.normal(size=(PROBLEMS, size, size)))[0])
    return uniform, spread, rotation


def stiff(problem):
    """Quadratics with condition numbers up to 1e9, some rotated, some with momentum, some with a moved minimiser."""
    uniform, spread, rotation = draws(problem)
    axes, center = jnp.where(problem % 2, rotation(3), jnp.eye(3)), uniform(-2, 2, 3) * (problem % 5 > 0)
    curvatures = spread(-1, 0, 3) ** uniform(0, 9) * spread(-3, 3)
    control = add_control(0.0, jnp.where(problem % 7, 0, -0.1 * curvatures.max()))
    optimizer = optax.chain(control, optax.sgd(spread(-2, 0.5) / curvatures.max(), 0.9 * (problem % 3 == 0)))
    return Run(lambda x: jnp.sum(curvatures * jnp.sum(axes * (x - center), 1) ** 2) / 2, uniform(-2, 2, 3), optimizer)


def flat(problem):
    """Degenerate minima, wells in a plain, and slopes that level off, at rates that throw many runs far away."""
    uniform, spread, _ = draws(problem)
    center = uniform(-3, 3, 2) * (problem % 7 > 0)

    def loss(x):
        x = x - center
        shapes = [x**4, 1 - jnp.exp(-(x**2)), jnp.log1p(x**2), jax.nn.softplus(x), jnp.tanh(x) ** 2]
        return jnp.sum(jax.lax.select_n(problem % 5, *shapes))

    return Run(loss, center + uniform(-1, 1, 2) * spread(-1, 0.7), optax.sgd(spread(-2.5, 3)))


def noisy(problem):
    """Least squares on one row at a time. Half can be fitted exactly, and some rows say nothing."""
    uniform, spread, _ = draws(problem)
    x = uniform(-1, 1, 6, 2) * (uniform(0, 1, 6, 1) < 0.7)
    y = x @ uniform(-2, 2, 2) + uniform(-1, 1, 6) * spread(-4, 0) * (problem % 2)
    batch_fn = lambda key, _: jax.random.bits(key, dtype=jnp.uint32) % 6
    loss = lambda w, row: (jnp.sum(x[row] * w) - y[row]) ** 2 / 2
    return Run(loss, uniform(-1, 1, 2), optax.sgd(spread(-2, 1.3)), batch_fn=batch_fn)


def chaotic(problem):
    """The route from a minimum through period doubling and chaos to divergence."""
    uniform, _, _ = draws(problem)
    a = uniform(0.5, 2.1)
    return Run(lambda w: (w**2 - a) ** 2 / 4, uniform(0.1, 1.2), optax.sgd(1.0))


@functools.cache
def long_runs(make_run):
    """Each run's start, and where it is over the 480 steps that follow a hundred times the sweep's."""

    def path(problem):
        run = make_run(problem)

        def step(state, t):
            after = take_step(Run(**vars(run) | {"params": state[0], "opt_state": state[1], "step": t})).run
            return (after.params, after.opt_state), jnp.atleast_1d(after.params)

        state = jax.lax.fori_loop(0, 100 * STEPS, lambda t, state: step(state, t)[0], (run.params, run.opt_state))
        tail = jax.lax.scan(step, state, 100 * STEPS + jnp.arange(481))[1]
        return jnp.atleast_1d(run.params), tail

    with jax.enable_x64(True):
        return jax.device_get(jax.jit(jax.vmap(path))(jnp.arange(PROBLEMS, dtype=jnp.int32)))


@pytest.mark.full
@pytest.mark.parametrize("make_run", [stiff, flat, noisy, chaotic])
def test_no_label_is_contradicted_by_a_much_longer_run(dtype, make_run):
    grid = {"problem": np.arange(PROBLEMS, dtype=np.uint32)}
    result = sweep(lambda problem: make_run(problem.astype(jnp.int32)), grid, STEPS, observe={"x": lambda r: r.params})
    end, (start, tail) = result.x.values.reshape(PROBLEMS, -1), long_runs(make_run)
    with np.errstate(all="ignore"):
        size = np.abs([start, end]).max((0, 2))
        stays = np.abs(tail - end[:, None]).max((1, 2)) <= 1e-2 * size
        amplitude = np.ptp(tail, axis=1).max(1)
        upheld = {
            Outcome.converged: stays,
            Outcome.stalled: stays,
            Outcome.periodic: (amplitude > 1e-4 * size) & (np.abs(tail[:, -1] - tail[:, 0]).max(1) <= 1e-3 * amplitude),
            Outcome.diverged: ~(np.abs(tail[:, -1]).max(1) < 1e6),
        }
    undecided = result.outcome.values == Outcome.undecided
    # These are within a thousandth of where they stay, so a bolder rule would have labelled them.
    missed = undecided & (np.abs(tail - end[:, None]).max((1, 2)) <= 1e-3 * size)
    print(f"\n{make_run.__name__} {np.dtype(dtype)}: {undecided.mean():.0%} undecided, {missed.mean():.0%} needlessly")
    wrong = {label.name: np.flatnonzero((result.outcome == label) & ~holds).tolist() for label, holds in upheld.items()}
    assert not any(wrong.values()), wrong
    assert missed.mean() < 0.3
    assert undecided.mean() < 0.75
