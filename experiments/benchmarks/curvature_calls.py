"""The first and later calls of each curvature function, with and without `jit`, beside what a user would write."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags, logging
from jax.flatten_util import ravel_pytree
from matfree import decomp
from scipy.sparse.linalg import LinearOperator, eigsh
from sharpness_peers import flatten
from timing import TINY, first_and_warm, print_table, sized

import cgd_jax
from cgd_jax import problems
from cgd_jax.run import PyTree

WIDTHS = flags.DEFINE_multi_integer("width", sized([70, 670], [2]), "Widths of the two hidden layers.")
CALLS = flags.DEFINE_multi_string("call", [], "Time only these rows of the table.")
REPEATS = flags.DEFINE_integer("repeats", 2, "Warm calls.", lower_bound=1)

PRODUCTS, DEPTH, SAMPLES, BATCH = 20, 32, 2, 64
DENSE_WIDTHS = sized((2, 32), (2,))
TITLES = {"sharpness of dataset_loss": "`sharpness` of a `dataset_loss`", "eigenpairs, k=5": "`eigenpairs`, k = 5"}
Job = Callable[[PyTree], Any]


def criterion(outputs: jax.Array, batch: problems.Split) -> jax.Array:
    return problems.squared_error(outputs, batch.labels)


def batch_loss(params: PyTree, batch: problems.Split) -> jax.Array:
    return criterion(problems.mlp(params, batch.x), batch)


def ours(data: problems.Split) -> dict[str, Job]:
    loss, key = functools.partial(batch_loss, batch=data), jax.random.key(0)
    hessian, monitor = functools.partial(cgd_jax.hessian_operator, loss), cgd_jax.track_sharpness(loss_fn=loss)

    def gauss_newton(params: PyTree) -> Job:
        return cgd_jax.gauss_newton_operator(lambda p: problems.mlp(p, data.x), lambda y: criterion(y, data), params)

    return {
        "hessian": functools.partial(cgd_jax.hessian, loss),
        "hessian_operator": lambda p: powers(hessian(p), p),
        "gauss_newton_operator": lambda p: powers(gauss_newton(p), p),
        "sharpness": functools.partial(cgd_jax.sharpness, loss),
        "sharpness of dataset_loss": functools.partial(
            cgd_jax.sharpness, cgd_jax.dataset_loss(batch_loss, data, BATCH)
        ),
        "track_sharpness": lambda p: monitor.update(p, monitor.init(p), p)[1],
        "eigenpairs": functools.partial(cgd_jax.eigenpairs, loss),
        "eigenpairs, k=5": functools.partial(cgd_jax.eigenpairs, loss, k=5),
        "operator_eigenpairs": lambda p: cgd_jax.operator_eigenpairs(gauss_newton(p), p),
        "spectral_density": lambda p: cgd_jax.spectral_density(hessian(p), p, key=key, depth=DEPTH, samples=SAMPLES),
        "estimate_trace": lambda p: cgd_jax.estimate_trace(hessian(p), p, key=key, samples=PRODUCTS),
    }


def by_hand(data: problems.Split, params: PyTree) -> dict[str, Job]:
    """Each on a flat vector, which is made beforehand, and with a faster flattening than `ravel_pytree`."""
    flat, unravel = ravel_pytree(params)
    batches = [jax.tree.map(lambda x, i=i: x[i : i + BATCH], data) for i in range(0, len(data.x), BATCH)]

    whole = functools.partial(batch_loss, batch=data)

    @jax.jit
    def hessian(x: jax.Array, v: jax.Array, batch: problems.Split = data) -> jax.Array:
        return flatten(jax.jvp(jax.grad(functools.partial(batch_loss, batch=batch)), (unravel(x),), (unravel(v),))[1])

    @jax.jit
    def gauss_newton(x: jax.Array, v: jax.Array) -> jax.Array:
        outputs, forward = jax.linearize(lambda p: problems.mlp(p, data.x), unravel(x))
        curved = jax.jvp(jax.grad(lambda y: criterion(y, data)), (outputs,), (forward(unravel(v)),))[1]
        return flatten(jax.linear_transpose(forward, params)(curved))

    def batched(x: jax.Array, v: np.ndarray) -> Any:
        return sum(np.asarray(hessian(x, v, batch)) for batch in batches) / len(batches)

    def top(product: Callable, k: int = 1) -> Any:
        matrix = LinearOperator(shape=(flat.size,) * 2, matvec=lambda v: np.asarray(product(flat, v)), dtype=flat.dtype)
        return eigsh(matrix, k, which="LA", tol=1e-4)

    def over_signs(sample: Callable[[Job, jax.Array], Any], count: int) -> Job:
        @jax.jit
        def job(x: jax.Array) -> Any:
            linear = jax.linearize(jax.grad(whole), unravel(x))[1]

            def product(v: jax.Array) -> jax.Array:
                return flatten(linear(unravel(v)))

            keys = jax.random.split(jax.random.key(0), count)
            return jax.lax.map(lambda key: sample(product, jax.random.rademacher(key, x.shape, x.dtype)), keys)

        return lambda _: job(flat)

    tridiagonalize, dense = decomp.tridiag_sym(DEPTH, reortho="none"), jax.jit(jax.hessian(lambda x: whole(unravel(x))))
    return {
        "hessian": lambda _: dense(flat),
        "hessian_operator": lambda _: powers(functools.partial(hessian, flat), flat),
        "gauss_newton_operator": lambda _: powers(functools.partial(gauss_newton, flat), flat),
        **dict.fromkeys(["sharpness", "track_sharpness", "eigenpairs"], lambda _: top(hessian)),
        "sharpness of dataset_loss": lambda _: top(batched),
        "eigenpairs, k=5": lambda _: top(hessian, 5),
        "operator_eigenpairs": lambda _: top(gauss_newton),
        "spectral_density": over_signs(lambda product, v: jnp.linalg.eigh(tridiagonalize(product, v)[1]), SAMPLES),
        "estimate_trace": over_signs(lambda product, v: v @ product(v), PRODUCTS),
    }


def powers(product: Job, vector: PyTree) -> PyTree:
    for _ in range(PRODUCTS):
        vector = product(vector)
    return vector


def measure(name: str, width: int, data: problems.Split) -> dict[str, str]:
    params = jax.block_until_ready(problems.init_mlp(jax.random.key(0), [64, width, width, 10]))
    row = {"Call": TITLES.get(name, f"`{name}`"), "Parameters": f"{ravel_pytree(params)[0].size:,}"}
    job = ours(data)[name]
    ways = {
        ("First call, s", "Warm call, ms"): job,
        ("Under `jit`: first, s", "Under `jit`: warm, ms"): sized(jax.jit(job), job),
        ("By hand: first, s", "By hand: warm, ms"): by_hand(data, params)[name],
    }
    for (first_column, warm_column), call in ways.items():
        if not TINY:
            jax.clear_caches()
        first, warm = first_and_warm(functools.partial(call, params), REPEATS.value)
        row |= {first_column: f"{first:.2f}", warm_column: f"{1e3 * warm:.{int(warm < 0.01)}f}"}
    logging.info("%s", row)
    return row


def main(_: list[str]) -> None:
    data = problems.digits(256)[0]
    widths = {name: DENSE_WIDTHS if name == "hessian" else WIDTHS.value for name in CALLS.value or ours(data)}
    print_table([measure(name, width, data) for name in widths for width in widths[name]])


if __name__ == "__main__":
    with jax.default_matmul_precision("highest"):
        app.run(main)
