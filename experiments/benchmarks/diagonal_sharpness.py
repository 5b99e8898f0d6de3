"""What the sharpness at every step costs on a diagonal network with many samples, in plain steps."""

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags
from timing import print_table, side_by_side, sized

from cgd_jax import diagonal, trajectory

SAMPLES = flags.DEFINE_integer("samples", sized(50, 3), "n.")
FEATURES = flags.DEFINE_integer("features", sized(500, 6), "d.")
STEPS = flags.DEFINE_list("steps", sized(["10000", "300"], ["5"]), "The lengths of the runs.")
ALPHA = 0.01


@jax.jit
def plain_descent(X: jax.Array, y: jax.Array, eta: float, steps: int) -> jax.Array:
    """The update written out by hand, with nothing recorded."""

    def step(_: int, w: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        kick = (X @ (w[0] ** 2 - w[1] ** 2) - y) @ X * (eta / len(X))
        return w[0] * (1 - kick), w[1] * (1 + kick)

    return jax.lax.fori_loop(0, steps, step, (jnp.full(X.shape[1], ALPHA),) * 2)


def compare(X: np.ndarray, y: np.ndarray, share: float, steps: int) -> dict[str, object]:
    eta = share * diagonal.critical_rate(X, y, alpha=ALPHA)
    result = diagonal.analyze(X, y, eta=eta, alpha=ALPHA, steps=steps, progress=False)
    # A run that converges stops early, so both sides are given only the steps that it needs.
    steps = int(result.steps_to_tol.fillna(steps))
    run = diagonal.make_run(X, y, eta=eta, alpha=ALPHA)
    times = side_by_side(
        {
            "by hand": lambda: plain_descent(X, y, eta, steps),
            "in `trajectory`": lambda: trajectory(run, steps, every=steps, progress=False)[0],
            "in `analyze`": lambda: diagonal.analyze(X, y, eta=eta, alpha=ALPHA, steps=steps, progress=False),
        }
    )
    return {
        "η / critical rate": share,
        "Steps": f"{steps:,}",
        "Peak ηS": float(result.peak_eta_sharpness),
        **{f"Step {name}, µs": 1e6 * time / steps for name, time in times.items()},
        "`analyze` over by hand": times["in `analyze`"] / times["by hand"],
    }


def main(_: list[str]) -> None:
    jax.config.update("jax_enable_x64", True)
    X = np.random.default_rng(0).normal(size=(SAMPLES.value, FEATURES.value))
    y = X[:, :5].sum(axis=1)
    print_table([compare(X, y, share, int(steps)) for steps in STEPS.value for share in (0.3, 0.9, 1.1)])


if __name__ == "__main__":
    app.run(main)
