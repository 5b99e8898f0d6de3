"""Evidence that no eigenvalue was missed. A small residual shows an eigenpair, not that it is the top one."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cgd_jax.curvature.davidson import Goal, Ritz, refine, scattered
from cgd_jax.curvature.products import Product, safe_norm

# A random direction is this close to orthogonal to a missed eigenvector about this often.
_MISS_PROBABILITY = 1e-3


class _Probe(NamedTuple):
    previous: jax.Array
    vector: jax.Array
    beta: jax.Array
    previous_height: jax.Array
    height: jax.Array  # the newest Lanczos polynomial, at the level
    evidence: jax.Array  # the sum of the squared heights
    witness: jax.Array
    hvps: jax.Array


def top_pairs(product: Product, start: jax.Array, k: int, goal: Goal, *, capacity: int, certify: Any) -> Ritz:
    """Refine `start`, and again for as long as a probe finds an eigenvalue above the k-th.

    If `certify`, the pairs count as converged only once they have passed the probe.
    """
    block, n = start.shape

    def attempt(carry: tuple[Ritz, jax.Array]) -> tuple[Ritz, jax.Array]:
        last = carry[0]
        ritz = refine(product, last.vectors, k, goal._replace(max_hvps=goal.max_hvps - last.hvps), capacity)
        hvps = last.hvps + ritz.hvps
        needs_probe = ritz.converged & certify & (block < n)
        level = ritz.values[k - 1] + ritz.tolerances[k - 1]
        probe = _probe(product, ritz.vectors[:k], level, jnp.where(needs_probe, goal.max_hvps - hvps, 0), seed=hvps)
        missed = probe.height < 0
        vectors = ritz.vectors.at[-1].set(jnp.where(missed, probe.witness, ritz.vectors[-1]))
        converged = ritz.converged & (~needs_probe | (~missed & _enough(probe)))
        hvps += probe.hvps
        return ritz._replace(vectors=vectors, converged=converged, hvps=hvps), missed & (hvps < goal.max_hvps)

    blank = jnp.zeros(block, start.dtype)
    first = Ritz(blank, start, blank, blank, jnp.array(False), jnp.int32(0))
    return jax.lax.while_loop(lambda carry: carry[1], attempt, (first, jnp.array(True)))[0]


def _enough(probe: _Probe) -> jax.Array:
    return probe.evidence > probe.vector.size / _MISS_PROBABILITY**2


def _probe(product: Product, found: jax.Array, level: jax.Array, max_hvps: jax.Array, seed: jax.Array) -> _Probe:
    """Look for an eigenvalue above `level`, by Lanczos from a random vector orthogonal to `found`.

    While the Lanczos polynomials pⱼ are positive at the level, the random vector's squared component
    along all eigenvectors above it is at most 1/Σpⱼ(level)². It would be about 1/n for a missed one. Once
    a polynomial is negative, Σpⱼ(level)qⱼ is a witness: its Rayleigh quotient is above the level.
    """

    def outside(vector: jax.Array) -> jax.Array:
        return vector - (found @ vector) @ found

    def undecided(probe: _Probe) -> jax.Array:
        return (probe.height >= 0) & ~_enough(probe) & (probe.hvps < max_hvps)

    def step(probe: _Probe) -> _Probe:
        image = product(probe.vector)
        alpha = probe.vector @ image
        rest = outside(image - alpha * probe.vector - probe.beta * probe.previous)
        beta = safe_norm(rest)
        rise = (level - alpha) * probe.height - probe.beta * probe.previous_height
        # At β = 0 the random vector has been taken apart completely, and the sign settles the matter.
        height = jnp.where((beta == 0) & (rise == 0), jnp.inf, rise / beta)
        witness = probe.witness + probe.height * probe.vector
        evidence = probe.evidence + height**2
        return _Probe(probe.vector, rest / beta, beta, probe.height, height, evidence, witness, probe.hvps + 1)

    blank, zero = jnp.zeros_like(found[0]), jnp.zeros_like(level)
    vector = outside(scattered(~seed, blank))  # negative seeds, which the refinement never draws
    vector /= jnp.linalg.norm(vector)
    first = _Probe(blank, vector, zero, zero, zero + 1, zero + 1, blank, jnp.zeros((), jnp.int32))
    return jax.lax.while_loop(undecided, step, first)
