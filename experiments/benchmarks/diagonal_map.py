"""A regime map of the diagonal network, with its peak sharpness over every step, beside its peers."""

import functools

import diagonal_numba
import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags
from timing import print_table, seconds, side_by_side, sized

from cgd_jax import diagonal

SIDE = flags.DEFINE_integer("side", sized(200, 4), "The number of rates, and of initial scales.")
STEPS = flags.DEFINE_integer("steps", sized(3000, 300), "The most steps of a run.")
SAMPLE = flags.DEFINE_integer("sample", sized(256, 8), "The number of cells on which eigvalsh is timed.")
X, MU = 0.5, 1.0


@functools.partial(jax.jit, static_argnums=2)
@functools.partial(jax.vmap, in_axes=(0, 0, None))
def peak_by_eigvalsh(eta: jax.Array, alpha: jax.Array, steps: int) -> jax.Array:
    """What a user would write by hand. It finds only the peak."""

    def loss(w: jax.Array) -> jax.Array:
        return (jnp.array([1, X]) @ (w[:2] ** 2 - w[2:] ** 2) - MU) ** 2 / 4

    def step(_: int, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        w, peak = state
        return w - eta * jax.grad(loss)(w), jnp.maximum(peak, eta * jnp.linalg.eigvalsh(jax.hessian(loss)(w))[-1])

    return jax.lax.fori_loop(0, steps + 1, step, (jnp.full(4, alpha), jnp.zeros(())))[1]


def main(_: list[str]) -> None:
    jax.config.update("jax_enable_x64", True)
    etas, alphas, steps = np.linspace(0.05, 2, SIDE.value), np.geomspace(1e-4, 0.5, SIDE.value), STEPS.value
    rows, columns = np.random.default_rng(0).integers(SIDE.value, size=(2, SAMPLE.value))
    ours, numba, by_hand = "`one_sample`", "Numba, parallel", "`vmap` with `eigvalsh(jax.hessian)`, from a sample"
    jobs = {
        ours: lambda: diagonal.one_sample(x=X, mu=MU, eta=etas, alpha=alphas, steps=steps, progress=False),
        numba: lambda: diagonal_numba.regime_map(X, MU, etas, alphas, steps),
        by_hand: lambda: peak_by_eigvalsh(etas[rows], alphas[columns], steps),
    }
    first = {name: seconds(jobs[name]) for name in (ours, numba)}
    warm = side_by_side(jobs)
    warm[by_hand] *= SIDE.value**2 / SAMPLE.value
    print_table(
        [
            {"Version": name, "First call, s": first.get(name, "–"), "Warm, s": time, "Relative": time / warm[ours]}
            for name, time in warm.items()
        ]
    )

    # From about η = 1.4 the transient is chaotic, and no two programs agree on it.
    result, peer, peaks = (job() for job in jobs.values())
    calm = etas < 1.3
    for name in ("peak_eta_sharpness", "final_eta_sharpness", "t0", "t_conv", "steps_to_tol"):
        print(
            f"Largest difference from Numba in {name}: {np.nanmax(np.abs(result[name].values - peer[name])[calm]):.1e}"
        )
    gaps = np.abs(result.peak_eta_sharpness.values[rows, columns] - peaks)[calm[rows]]
    print(f"Largest difference from eigvalsh in the peak: {gaps.max():.1e}")


if __name__ == "__main__":
    app.run(main)
