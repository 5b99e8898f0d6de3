"""`central_flow` beside the plain method: Euler substeps, each with a warm LOBPCG and all the third derivatives."""

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import app, flags
from jax.experimental.sparse.linalg import lobpcg_standard
from jax.flatten_util import ravel_pytree
from timing import print_table, seconds, sized

import cgd_jax
from cgd_jax.flows.complementarity import Complementarity, to_triangle, triangle_indices

sys.path.append(str(Path(__file__).parents[1]))
import tanh_network

NETWORKS = {  # widths, rows, learning rate, steps
    "small": ((8, 16, 16, 3), 64, 0.35, sized(1000, 5)),
    "medium": ((16, 64, 64, 4), 256, 0.28, 200),
    "large": ((32, 192, 192, 4), 128, 0.17, 60),
}
ONLY = flags.DEFINE_list("only", sized(list(NETWORKS), ["small"]), "The networks.")
SUBSTEPS = flags.DEFINE_integer("substeps", 2, "The plain method's substeps. Two are the fewest that are stable.")
ITERATIONS = flags.DEFINE_integer("iterations", 1, "LOBPCG's iterations in a substep.")
REPEATS = flags.DEFINE_integer("repeats", 1, "The warm calls of each.")


def plain_flow(loss: Callable, rate: float, k: int, steps: int, start: jax.Array) -> jax.Array:
    """It is told how many eigenpairs `k` it will need, and skips the third derivatives while none is near the edge."""
    size, (i, j) = rate / SUBSTEPS.value, triangle_indices(k)
    weights = to_triangle(jnp.ones((k, k)))

    def product(w: jax.Array, u: jax.Array) -> jax.Array:
        return jax.jvp(jax.grad(loss), (w,), (u,))[1]

    def top(w: jax.Array, vectors: jax.Array, iterations: int) -> tuple[jax.Array, jax.Array]:
        return lobpcg_standard(jax.vmap(jax.linearize(jax.grad(loss), w)[1], 1, 1), vectors, iterations, 0.0)[:2]

    def substep(_: int, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        w, earlier, guess = carry
        (values, vectors), move = top(w, earlier, ITERATIONS.value), -size * jax.grad(loss)(w)

        def push() -> tuple[jax.Array, jax.Array]:
            third = jax.vmap(lambda u, v: jax.jvp(lambda w: product(w, u), (w,), (v,))[1])
            slopes = rate / 2 * weights[:, None] * third(vectors.T[i], vectors.T[j])
            room = to_triangle(jnp.diag(1 - rate / 2 * values)) - slopes @ move
            packed = Complementarity.of(slopes @ slopes.T).solve(room, guess)
            return packed @ slopes, packed

        force, packed = jax.lax.cond(rate * values[0] > 1.9, push, lambda: (0 * move, 0 * guess))
        return w + move - force, vectors * jnp.where(jnp.sum(vectors * earlier, 0) < 0, -1, 1), packed

    vectors = top(start, jax.random.normal(jax.random.key(0), (start.size, k)), 30)[1]
    return jax.lax.fori_loop(0, steps * SUBSTEPS.value, substep, (start, vectors, 0 * weights))[0]


def timed(job: Callable[[], Any]) -> tuple[float, Any]:
    results = []
    return seconds(lambda: results.append(job()) or jax.tree.leaves(results)), results[0]


def compare(name: str) -> dict[str, object]:
    widths, rows, rate, steps = NETWORKS[name]
    loss, params = tanh_network.regression(0, widths, rows)
    start, unravel = ravel_pytree(params)
    ours = functools.partial(cgd_jax.central_flow, loss, params, rate, steps, progress=False)
    descent = cgd_jax.trajectory(cgd_jax.Run(loss, params, optax.sgd(rate)), steps, progress=False)[1].params
    first, (history, end) = timed(ours)
    k = int(history.at_edge.max()) + 1
    plain = functools.partial(jax.jit(functools.partial(plain_flow, lambda w: loss(unravel(w)), rate, k, steps)), start)
    plain_first, plain_end = timed(plain)
    warm, plain_warm = np.median([[seconds(lambda: ours()[1]), seconds(plain)] for _ in range(REPEATS.value)], axis=0)
    gaps = [np.linalg.norm(ravel_pytree(each)[0] - ravel_pytree(descent)[0]) for each in (end, plain_end)]
    return {
        "Parameters": f"{start.size:,}",
        "Steps": f"{steps:,}",
        "Eigenvalues at the edge": k - 1,
        "Our step, ms": 1e3 * warm / steps,
        "Plain step, ms": 1e3 * plain_warm / steps,
        "Speed-up": plain_warm / warm,
        "Our first call, s": first,
        "Plain first call, s": plain_first,
        "Our distance from gradient descent": float(gaps[0]),
        "Plain distance": float(gaps[1]),
    }


def main(_: list[str]) -> None:
    print_table([compare(name) for name in ONLY.value])


if __name__ == "__main__":
    app.run(main)
