"""Final loss against learning rate over seven decades, with and without `stabilize`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import output
import xarray as xr
from absl import app

from cgd_jax import Run, add_control, plots, problems, stabilize, sweep
from cgd_jax.cli.counts import define_count

STEPS = define_count("steps", 400, "Steps in each run.")

RATES = np.logspace(-4, 3, 15)
FLOOR = 1e-10  # of the plot: lower losses are float32 rounding

# Whether to scale as Adam does, momentum, the clipping norm, the controller's gains, and steps of warm-up.
PEERS = {
    "SGD": (0, 0, np.inf, 0, 1),
    "momentum": (0, 0.9, np.inf, 0, 1),
    "Adam": (1, 0, np.inf, 0, 1),
    "cgd, gains 0.01": (0, 0, np.inf, 0.01, 1),
    "clipped momentum": (0, 0.9, 1, 0, 1),
    "Adam, warm-up": (1, 0, np.inf, 0, 50),
}


def peer(index: jax.Array, rate: jax.Array) -> optax.GradientTransformation:
    """The peers as settings of one chain, so that they share one compilation."""
    adam, momentum, norm, gain, warm_up = jnp.array(list(PEERS.values()))[index]
    return optax.chain(
        optax.clip_by_global_norm(norm),
        add_control(gain, gain),
        optax.conditionally_transform(optax.scale_by_adam(), lambda _: adam > 0),
        optax.trace(momentum),
        optax.scale_by_learning_rate(lambda step: rate * jnp.minimum((step + 1) / warm_up, 1)),
    )


def final_losses(start: Callable[[Any], Run], loss: Callable[[Any], jax.Array], full_batch: bool) -> xr.DataArray:
    """`loss` at the end of each method's run at each rate, and NaN where the run diverged."""

    def losses(names: list[str], optimizer: Callable[..., optax.GradientTransformation]) -> xr.DataArray:
        grid = {"method": np.arange(len(names)), "rate": RATES}
        observe = {"final": lambda run: loss(run.params)}
        result = sweep(lambda method, rate: start(optimizer(method, rate)), grid, STEPS.value, observe=observe)
        return result.final.where(result.outcome != "diverged").assign_coords(method=names)

    ours = losses(["stabilize(Adam)"], lambda _, rate: stabilize(optax.adam(rate), full_batch=full_batch))
    return xr.concat([losses(list(PEERS), peer), ours], "method")


def rosenbrock(x: jax.Array) -> jax.Array:
    return (1 - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2


def main(_: list[str]) -> None:
    train, held_out = problems.digits()
    params = problems.init_mlp(jax.random.key(0), [64, 16, 10])
    batches = jax.tree.map(lambda rows: rows.reshape(-1, 32, *rows.shape[1:]), train)

    def batch_fn(key: jax.Array, step: jax.Array) -> problems.Split:
        return jax.tree.map(lambda stack: stack[step % len(stack)], batches)

    def digits_loss(params: Any, batch: problems.Split = held_out) -> jax.Array:
        return problems.squared_error(problems.mlp(params, batch.x), batch.labels)

    data = xr.Dataset(
        {
            "rosenbrock": final_losses(
                lambda tx: Run(rosenbrock, jnp.array([-1.2, 1.0]), tx), rosenbrock, full_batch=True
            ),
            "digits": final_losses(
                lambda tx: Run(digits_loss, params, tx, batch_fn=batch_fn), digits_loss, full_batch=False
            ),
        }
    )
    figure, (left, right) = plots.subplots(1, 2, size=(5.2, 3.8))
    for ax, losses in ((left, data.rosenbrock.clip(min=FLOOR)), (right, data.digits)):
        plots.curves(losses, ax, x="rate", marker=".")
        ax.get_legend().remove()
        ax.set(xscale="log", xlabel="learning rate")
    left.set(title="Rosenbrock", ylabel=f"loss, drawn no lower than {FLOOR:g}", ylim=(FLOOR / 5, 1e3))
    right.set(title="tanh network on digits, batches of 32", ylabel="held-out loss", ylim=(0.05, 3))
    figure.legend(*left.get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.suptitle(
        f"Loss after {STEPS.value} steps. A line ends where its runs diverge; a hidden one lies under its variant."
    )
    output.save("stabilize_rates", figure, data)


if __name__ == "__main__":
    app.run(main)
