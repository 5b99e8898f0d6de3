"""The first and later training steps with each controller, beside the plain optimiser, and the two helper functions."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax
from absl import app, flags
from timing import first_and_warm, print_table, seconds, side_by_side, sized

from cgd_jax import Trailing, add_control, cgd, problems, stabilize, stabilize_report, take_over

BATCH = flags.DEFINE_integer("batch", 256, "Rows in a batch.", lower_bound=1)
STEPS = flags.DEFINE_integer("steps", 20, "Steps in one timed run, from the start of training.", lower_bound=1)

NETWORKS = sized(
    {"1e5": [128, 256, 256, 10], "8e5": [128] * 50 + [10], "4e6": [128, 2000, 2000, 10]}, {"1e5": [128, 10]}
)


class Case(NamedTuple):
    optimizer: optax.GradientTransformation
    peer: str
    batches: int = 16


CASES = {
    "SGD with decay": Case(optax.chain(optax.add_decayed_weights(0.01), optax.sgd(1e-3)), "SGD with decay"),
    "`cgd`": Case(cgd(1e-3, 0.01, 0.01), "SGD with decay"),
    "`cgd`, `Trailing`": Case(cgd(1e-3, 0.01, 0.01, setpoint=Trailing(0.5)), "SGD with decay"),
    "Adam": Case(optax.adam(1e-4), "Adam"),
    "`add_control`, Adam": Case(optax.chain(add_control(0.01, 0.01), optax.adam(1e-4)), "Adam"),
    "`mechanize`": Case(optax.contrib.mechanize(optax.adam(1.0)), "Adam"),
    "`stabilize`": Case(stabilize(optax.adam(1000.0), full_batch=False), "Adam"),
    "`full_batch=True`": Case(stabilize(optax.adam(1000.0), full_batch=True), "Adam", batches=1),
}
CASES = sized(CASES, {name: CASES[name] for name in ("Adam", "`stabilize`")})


def training(case: Case, params: Any, data: list[problems.Split], jit: bool) -> Callable[[int], Any]:
    """A number of steps in a Python loop, which continue from the last call. Under `jit` the buffers are donated."""
    tx = optax.with_extra_args_support(case.optimizer)

    def step(params: Any, opt_state: Any, batch: problems.Split) -> tuple[Any, Any]:
        def loss(params: Any) -> jax.Array:
            return problems.squared_error(problems.mlp(params, batch.x), batch.labels)

        value, grads = jax.value_and_grad(loss)(params)
        updates, opt_state = tx.update(grads, opt_state, params, value=value, value_fn=loss)
        return optax.apply_updates(params, updates), opt_state

    advance = jax.jit(step, donate_argnums=(0, 1)) if jit else step
    carry, taken = jax.block_until_ready(jax.tree.map(jax.numpy.copy, (params, tx.init(params)))), 0

    def run(steps: int) -> Any:
        nonlocal carry, taken
        for _ in range(steps):
            carry, taken = advance(*carry, data[taken % case.batches]), taken + 1
        return carry

    return run


def column(params: Any, data: list[problems.Split], jit: bool) -> dict[str, str]:
    """Each case's first and warm step, and their multiples of the peer's."""
    runs, first, steps = {}, {}, STEPS.value if jit else 1
    for name, case in CASES.items():
        jax.clear_caches()
        runs[name] = training(case, params, data, jit)
        first[name] = seconds(functools.partial(runs[name], 1))
    warm = side_by_side({name: functools.partial(run, steps) for name, run in runs.items()}, repeats=5)
    return {
        name: f"{first[name]:.2f} s, {1e3 * warm[name] / steps:.3g} ms"
        if name == case.peer
        else f"× {first[name] / first[case.peer]:.1f}, × {warm[name] / warm[case.peer]:.2f}"
        for name, case in CASES.items()
    }


def helpers(params: Any) -> dict[str, str]:
    base = optax.adam(1e-4)
    tx, restored = stabilize(base), base.init(params)
    jobs = {
        "`stabilize_report`": functools.partial(stabilize_report, tx.init(params)),
        "`take_over`": functools.partial(take_over, tx, restored, params),
    }
    jax.clear_caches()
    times = {name: first_and_warm(job) for name, job in jobs.items()}
    return {name: f"{first:.2f} s, {1e3 * warm:.3g} ms" for name, (first, warm) in times.items()}


def main(_: list[str]) -> None:
    inputs = [jax.random.normal(jax.random.key(i), (BATCH.value, 128)) for i in range(16)]
    data = [problems.Split(x, x[:, :10].argmax(axis=1)) for x in inputs]
    networks = {name: problems.init_mlp(jax.random.key(0), widths) for name, widths in NETWORKS.items()}
    columns = {name: column(params, data, jit=True) | helpers(params) for name, params in networks.items()}
    columns["1e5, no `jit`"] = column(networks["1e5"], data, jit=False)
    names = next(iter(columns.values()))
    print_table([{"": name} | {title: cells.get(name, "–") for title, cells in columns.items()} for name in names])


if __name__ == "__main__":
    app.run(main)
