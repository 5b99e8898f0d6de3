"""`trajectory` beside a hand-written `jit(scan)` that records the same loss and gradient norm."""

from collections.abc import Callable
from typing import Any

import jax
import optax
import xarray  # noqa: F401  (so that its import is no part of the first call)
from absl import app
from timing import print_table, seconds, side_by_side, sized

import cgd_jax
from cgd_jax import Run, problems


def by_hand(run: Run, steps: int) -> Callable[[], Any]:
    def step(state: Any, _: None) -> tuple[Any, Any]:
        params, opt_state = state
        loss, grad = jax.value_and_grad(run.loss_fn)(params)
        updates, opt_state = run.optimizer.update(grad, opt_state, params)
        return (optax.apply_updates(params, updates), opt_state), (loss, optax.tree.norm(grad))

    compiled = jax.jit(lambda state: jax.lax.scan(step, state, length=steps))
    return lambda: compiled((run.params, run.opt_state))


def measure(name: str, run: Run, steps: int) -> dict[str, Any]:
    jobs = {"`trajectory`": lambda: cgd_jax.trajectory(run, steps, progress=False), "`scan`": by_hand(run, steps)}
    first = {f"First {peer}, s": seconds(job) for peer, job in jobs.items()}
    warm = {f"Warm {peer}, s": time for peer, time in side_by_side(jobs).items()}
    return {"Problem": name, "Steps": f"{steps:,}", **warm, **first}


def main(_: list[str]) -> None:
    data = problems.digits(512)[0]
    toy = problems.TOY_PROBLEMS["quartic"].run(optax.sgd(0.1))
    network = Run(
        lambda layers: problems.cross_entropy(problems.mlp(layers, data.x), data.labels),
        problems.init_mlp(jax.random.key(0), [64, 128, 128, 10]),
        optax.adam(1e-3),
    )
    cases = {
        "Quartic": (toy, 100),
        "Quartic, already compiled": (toy, sized(10**6, 200)),
        "64-128-128-10 network, Adam": (network, sized(500, 2)),
    }
    print_table([measure(name, *case) for name, case in cases.items()])


if __name__ == "__main__":
    app.run(main)
