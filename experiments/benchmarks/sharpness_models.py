"""One call of `sharpness` on a pretrained transformer, beside a bare three-term Lanczos on the pytree.

The bare Lanczos is timed to two ends: until its residual is below 1e-3 of its value, and, with hindsight, until
that value was first within 1e-3. Both times include compilation, as ours does.
"""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import optax
import pretrained
from absl import app, flags
from scipy.linalg import eigh_tridiagonal
from timing import print_table

import cgd_jax
from cgd_jax.run import LossFn, PyTree

MODELS = {"MiniLM": pretrained.minilm, "DistilGPT2": pretrained.distilgpt2}
NAMES = flags.DEFINE_multi_enum("model", list(MODELS), list(MODELS), "The models to measure.")
MEMORY = flags.DEFINE_bool("memory", False, "Report memory and the error in bfloat16, and time nothing.")


def product(loss: LossFn, params: PyTree, vector: PyTree) -> PyTree:
    return jax.jvp(jax.grad(loss), (params,), (vector,))[1]


def bare_lanczos(loss: LossFn, params: PyTree) -> Iterator[float]:
    """The top Ritz value after each product, until its residual is small."""

    @jax.jit
    def step(params: PyTree, previous: PyTree, vector: PyTree, beta: jax.Array) -> tuple[PyTree, Any, Any]:
        image = product(loss, params, vector)
        alpha = optax.tree.vdot(vector, image)
        rest = jax.tree.map(lambda w, v, u: w - alpha * v - beta * u, image, vector, previous)
        beta = optax.tree.norm(rest)
        return optax.tree.scale(1 / beta, rest), alpha, beta

    rng = np.random.default_rng(0)
    start = jax.tree.map(lambda leaf: rng.standard_normal(leaf.shape, np.float32), params)
    scale = sum(float(np.sum(leaf**2)) for leaf in jax.tree.leaves(start)) ** -0.5
    previous = vector = jax.device_put(jax.tree.map(lambda leaf: scale * leaf, start))
    alphas, betas, converged = [], [0.0], False
    while not converged:
        previous, (vector, alpha, beta) = vector, step(params, previous, vector, betas[-1])
        alphas, betas = [*alphas, float(alpha)], [*betas, float(beta)]
        values, weights = eigh_tridiagonal(alphas, betas[1:-1])
        converged = betas[-1] * abs(weights[-1, -1]) < 1e-3 * values[-1]
        yield values[-1]


def times(loss: LossFn, params: PyTree) -> dict[str, Any]:
    sharpness, start = cgd_jax.sharpness, time.perf_counter()
    found, ours = float(sharpness(loss, params)), time.perf_counter() - start
    jax.clear_caches()
    start = time.perf_counter()
    values, bare = np.array([(value, time.perf_counter() - start) for value in bare_lanczos(loss, params)]).T
    lucky = int(np.argmax(values > (1 - 1e-3) * values[-1]))
    return {
        "Parameters": f"{optax.tree.size(params):,}",
        "Our error": f"{abs(found / values[-1] - 1):.0e}",
        "Our time, s": ours,
        "Bare Lanczos, s": bare[-1],
        "Bare products": len(values),
        "Our time over bare": ours / bare[-1],
        "With hindsight, s": bare[lucky],
        "Products with hindsight": lucky + 1,
        "Our time over hindsight": ours / bare[lucky],
    }


def memory(loss: LossFn, params: PyTree) -> dict[str, Any]:
    def copies(function: Callable[..., Any], *args: PyTree) -> float:
        used = jax.jit(function).lower(*args).compile().memory_analysis().temp_size_in_bytes
        return used / (4 * optax.tree.size(params))

    half = optax.tree.cast(params, jax.numpy.bfloat16)
    exact = cgd_jax.sharpness(loss, half)  # the same rounded weights, in float32 layers
    rough = cgd_jax.sharpness(lambda x: loss(optax.tree.cast_like(x, half)), half)
    return {
        "Working memory of one product": copies(functools.partial(product, loss), params, params),
        "Working memory of `sharpness`": copies(functools.partial(cgd_jax.sharpness, loss), params),
        "Error in bfloat16": f"{abs(rough / exact - 1):.0e}",
    }


def main(_: list[str]) -> None:
    rows = []
    for name in NAMES.value:
        model = MODELS[name]()
        loss, params = functools.partial(model.loss, rows=model.batch()), jax.block_until_ready(model.params)
        rows.append({"Model": name} | (memory if MEMORY.value else times)(loss, params))
    print_table(rows)


if __name__ == "__main__":
    with jax.default_matmul_precision("highest"):
        app.run(main)
