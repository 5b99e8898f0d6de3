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
from timing import TINY, first_and_warm, print_table, sized

import cgd_jax
from cgd_jax.problems import digits, init_mlp, mlp, squared_error
from cgd_jax.run import LossFn

WIDTH = flags.DEFINE_integer(
    "width", sized(256, 2), "The hidden units of the large network's two layers.", lower_bound=1
)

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


def plain_top(loss: LossFn, x: jax.Array, scales: Any = 1.0, which: str = "LA", tol: float = 1e-4) -> float:
    product = jax.jit(lambda x, v: scales * jax.jvp(jax.grad(loss), (x,), (scales * v,))[1])
    operator = scipy.sparse.linalg.LinearOperator((x.size, x.size), lambda v: np.array(product(x, v)), dtype=x.dtype)
    return scipy.sparse.linalg.eigsh(operator, k=1, which=which, tol=tol)[0][0]


def plain_ends(loss: LossFn, x: jax.Array) -> np.ndarray:
    return np.linalg.eigvalsh(np.asarray(jax.jit(jax.hessian(loss))(x), float))[[0, -1]]


def plain_flow_eigenvalues(loss: LossFn, x: jax.Array) -> np.ndarray:
    one = np.eye(x.size)
    return np.linalg.eigvals(np.block([[0 * one, one], [-one, -jax.jit(jax.hessian(loss))(x) - one]]))


def plain_integration(loss: LossFn, x: jax.Array) -> np.ndarray:
    grad = jax.jit(jax.grad(loss))
    return scipy.integrate.solve_ivp(lambda _, y: -np.asarray(grad(y)), (0, 10), x, rtol=1e-6, atol=1e-9).y[:, -1]


def trained_adam(loss: LossFn, x: jax.Array) -> tuple[optax.GradientTransformation, Any]:
    adam = optax.adam(1e-3)
    return adam, adam.update(jax.grad(loss)(x), adam.init(x))[1]


def plain_noisy_rate(loss: LossFn, x: jax.Array, data: Any) -> float:
    """Bisect on whether 32 copies of an error have grown after 500 steps of heavy ball on batches of 8."""

    @jax.jit
    def grows(rate: float) -> jax.Array:
        def step(carry: Any, rows: jax.Array) -> Any:
            (error, momentum), batch = carry, jax.tree.map(lambda column: column[rows], data)
            momentum = 0.9 * momentum + jax.jvp(lambda x: jax.grad(loss)(x, batch), (x,), (error,))[1]
            return (error - rate * momentum, momentum), None

        errors = jax.random.normal(jax.random.key(0), (32, x.size))
        rows = jax.random.randint(jax.random.key(1), (32, 500, 8), 0, len(data[0]))
        ends = jax.vmap(lambda error, rows: jax.lax.scan(step, (error, 0 * error), rows)[0][0])(errors, rows)
        return ~(jnp.sum(ends**2) <= jnp.sum(errors**2))

    return np.exp(scipy.optimize.bisect(lambda log: grows(np.exp(log)) - 0.5, -10, 3, xtol=0.02))


def least_squares(unknowns: int) -> tuple[LossFn, jax.Array, Any]:
    rows = jax.random.normal(jax.random.key(0), (200, unknowns))
    return lambda x, batch: jnp.mean((batch[0] @ x) ** 2), jnp.zeros(unknowns), (rows,)


def main(_: list[str]) -> None:
    toy = cgd_jax.problems.TOY_PROBLEMS["ellipse"].loss, jnp.array([2.0, 1.5])
    small, large = network([64, 4, 10]), network([64, WIDTH.value, WIDTH.value, 10])
    critical_rate = functools.partial(cgd_jax.critical_learning_rate, heavy_ball)
    jobs = {
        "`critical_learning_rate`, beside a search": (critical_rate, plain_search, [toy, small]),
        "`critical_learning_rate`, beside `eigsh` and the formula": (
            critical_rate,
            lambda loss, x: 2 * 1.9 / plain_top(loss, x),
            [large],
        ),
        "`stochastic_critical_rate`, beside bisection on runs": (
            functools.partial(cgd_jax.stochastic_critical_rate, heavy_ball, batch_size=8),
            plain_noisy_rate,
            [least_squares(10), least_squares(1000)],
        ),
        "`preconditioned_sharpness`, beside `eigsh`": (
            functools.partial(cgd_jax.preconditioned_sharpness, threshold=1.0),
            lambda loss, x, _, state: plain_top(loss, x, (state[0].nu ** 0.5 + 1e-8) ** -0.5, tol=1e-3),
            [(*problem, *trained_adam(*problem)) for problem in (small, large)],
        ),
        "`step_stability`": (
            functools.partial(cgd_jax.step_stability, heavy_ball(0.1)),
            lambda loss, x: plain_step_eigenvalues(loss, x)(0.1),
            [toy, small],
        ),
        "`design_gains`": (functools.partial(cgd_jax.design_gains, learning_rate=0.1), plain_ends, [toy, small]),
        "`design_gains`, beside `eigsh` at both ends": (
            functools.partial(cgd_jax.design_gains, learning_rate=0.1),
            lambda loss, x: [plain_top(loss, x, which=end) for end in ("LA", "SA")],
            [large],
        ),
        "`flow_stability`": (
            functools.partial(cgd_jax.flow_stability, k1=1.0, k2=1.0),
            plain_flow_eigenvalues,
            [toy, small],
        ),
        "`integrate_flow`": (
            functools.partial(cgd_jax.integrate_flow, times=[0, 10], order=1),
            plain_integration,
            [toy, small, large],
        ),
    }
    rows = []
    cgd_jax.integrate_flow(*toy, times=[0, 1])  # No row pays for an import.
    for name, (ours, plain, problems) in jobs.items():
        for problem in sized(problems, problems[:1]):
            times = []
            for job in ours, plain:
                if not TINY:
                    jax.clear_caches()
                times += first_and_warm(functools.partial(job, *problem), 1)
            columns = ("First call, s", "Warm call, s", "By hand: first call, s", "By hand: warm call, s")
            rows.append(
                {"Function": name, "Parameters": f"{problem[1].size:,}", **dict(zip(columns, times, strict=True))}
            )
    print_table(rows)


if __name__ == "__main__":
    app.run(main)
