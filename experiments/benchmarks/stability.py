"""The stability functions beside the few lines that a user would write instead."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.integrate
import scipy.optimize
import scipy.sparse.linalg
from absl import app, flags
from jax.flatten_util import ravel_pytree
from timing import first_and_warm, print_table

import cgd_jax
from cgd_jax.problems import digits, init_mlp, mlp, squared_error
from cgd_jax.run import LossFn

WIDTH = flags.DEFINE_integer("width", 256, "The hidden units of the large network's two layers.", lower_bound=1)

heavy_ball = functools.partial(optax.sgd, momentum=0.9)


def network(widths: list[int]) -> tuple[LossFn, jax.Array]:
    train, _ = digits(256)
    flat, unravel = ravel_pytree(init_mlp(jax.random.key(0), widths))
    return lambda x: squared_error(mlp(unravel(x), train.x), train.labels), flat


def plain_step_eigenvalues(loss: LossFn, x: jax.Array) -> Callable[[float], np.ndarray]:
    def step(state: jax.Array, rate: float) -> jax.Array:
        position, momentum = jnp.split(state, 2)
        momentum = 0.9 * momentum + jax.grad(loss)(position)
        return jnp.concatenate([position - rate * momentum, momentum])

    jacobian, state = jax.jit(jax.jacfwd(step)), jnp.concatenate([x, 0 * x])
    return lambda rate: np.linalg.eigvals(np.asarray(jacobian(state, rate), float))


def plain_search(loss: LossFn, x: jax.Array) -> Any:
    eigenvalues = plain_step_eigenvalues(loss, x)
    return scipy.optimize.brentq(lambda rate: eigenvalues(rate).real.min() + 1, 1e-3, 1e2, rtol=1e-5)


def plain_formula(loss: LossFn, x: jax.Array) -> float:
    product = jax.jit(lambda x, v: jax.jvp(jax.grad(loss), (x,), (v,))[1])
    operator = scipy.sparse.linalg.LinearOperator((x.size, x.size), lambda v: np.array(product(x, v)), dtype=x.dtype)
    return 2 * 1.9 / scipy.sparse.linalg.eigsh(operator, k=1, which="LA", tol=1e-4)[0][0]


def plain_ends(loss: LossFn, x: jax.Array) -> np.ndarray:
    return np.linalg.eigvalsh(np.asarray(jax.jit(jax.hessian(loss))(x), float))[[0, -1]]


def plain_flow_eigenvalues(loss: LossFn, x: jax.Array) -> np.ndarray:
    one = np.eye(x.size)
    return np.linalg.eigvals(np.block([[0 * one, one], [-one, -jax.jit(jax.hessian(loss))(x) - one]]))


def plain_integration(loss: LossFn, x: jax.Array) -> np.ndarray:
    grad = jax.jit(jax.grad(loss))
    return scipy.integrate.solve_ivp(lambda _, y: -np.asarray(grad(y)), (0, 10), x, rtol=1e-6, atol=1e-9).y[:, -1]


def main(_: list[str]) -> None:
    toy = cgd_jax.problems.TOY_PROBLEMS["ellipse"].loss, jnp.array([2.0, 1.5])
    small, large = network([64, 4, 10]), network([64, WIDTH.value, WIDTH.value, 10])
    critical_rate = functools.partial(cgd_jax.critical_learning_rate, heavy_ball)
    jobs = {
        "`critical_learning_rate`, beside a search": (critical_rate, plain_search, [toy, small]),
        "`critical_learning_rate`, beside `eigsh` and the formula": (critical_rate, plain_formula, [large]),
        "`step_stability`": (
            functools.partial(cgd_jax.step_stability, heavy_ball(0.1)),
            lambda loss, x: plain_step_eigenvalues(loss, x)(0.1),
            [toy, small],
        ),
        "`design_gains`": (functools.partial(cgd_jax.design_gains, learning_rate=0.1), plain_ends, [toy, small]),
        "`flow_stability`": (
            functools.partial(cgd_jax.flow_stability, k1=1.0, k2=1.0),
            plain_flow_eigenvalues,
            [toy, small],
        ),
        "`integrate_flow`": (
            functools.partial(cgd_jax.integrate_flow, times=[0, 10], order=1),
            plain_integration,
            [toy, small],
        ),
    }
    rows = []
    for name, (ours, plain, problems) in jobs.items():
        for loss, x in problems:
            times = [time for job in (ours, plain) for time in first_and_warm(functools.partial(job, loss, x), 1)]
            columns = ("First (s)", "Again (s)", "By hand, first (s)", "By hand, again (s)")
            rows.append({"Function": name, "Parameters": f"{x.size:,}", **dict(zip(columns, times, strict=True))})
    print_table(rows)


if __name__ == "__main__":
    app.run(main)
