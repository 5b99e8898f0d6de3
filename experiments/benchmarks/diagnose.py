"""What `diagnose` and `track_edge` cost, in training steps, and how near the monitor's edge ratio is."""

import dataclasses
import functools
import resource
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
import scipy.sparse.linalg
from absl import app, flags
from timing import first_and_warm, print_table, seconds, side_by_side
from training_tasks import DEVELOPMENT, adamw

import cgd_jax
from cgd_jax._core.trees import flatten, unflatten
from cgd_jax.run import take_step

RUNS = flags.DEFINE_multi_enum(
    "run",
    ["GPT, AdamW", "n-gram, batch 1,024", "n-gram, batch 4"],
    [*DEVELOPMENT, "MiniLM"],
    "A run to time. MiniLM has 22 million parameters, and is downloaded.",
)
PARTS = flags.DEFINE_list("parts", ["diagnose", "hand", "monitor"], "Any of diagnose, hand, monitor and accuracy.")
EVERY = 50  # track_edge's default


def trainer(run: cgd_jax.Run) -> Callable[[int], cgd_jax.Run]:
    """A function that takes more steps, in one compiled loop with donation: the cheapest way to train."""
    carry, taken = jax.tree.map(jax.numpy.copy, (run.params, run.opt_state)), run.step

    @jax.jit(donate_argnums=0)
    def advance(carry: Any, first: int, last: int) -> Any:
        def step(index: jax.Array, carry: Any) -> Any:
            after = take_step(dataclasses.replace(run, params=carry[0], opt_state=carry[1], step=index)).run
            return after.params, after.opt_state

        return jax.lax.fori_loop(first, last, step, carry)

    def train(steps: int) -> cgd_jax.Run:
        nonlocal carry, taken
        carry, taken = jax.block_until_ready(advance(carry, taken, taken + steps)), taken + steps
        return dataclasses.replace(run, params=carry[0], opt_state=carry[1], step=taken)

    return train


def make_run(name: str, wrap: Callable[..., optax.GradientTransformation] = lambda tx: tx) -> cgd_jax.Run:
    if name != "MiniLM":
        setting = DEVELOPMENT[name]
        return setting.run(wrap(setting.optimizer(setting.rate)))
    from pretrained import minilm

    model = minilm()
    data = jax.tree.map(jax.numpy.asarray, model.data)

    def batch_fn(key: jax.Array, _: jax.Array) -> Any:
        picked = jax.random.randint(key, (8,), 0, len(data.tokens))
        return jax.tree.map(lambda rows: rows[picked], data)

    return cgd_jax.Run(model.loss, model.params, wrap(adamw(2e-5)), batch_fn=batch_fn)


@functools.cache
def trained(name: str) -> tuple[cgd_jax.Run, float, float]:
    """The run some way in, the time of its first step with compilation, and that of a later one."""
    steps, train = 5 if name == "MiniLM" else 200, trainer(make_run(name))
    first = seconds(functools.partial(train, 1))
    step = seconds(functools.partial(train, steps)) / steps
    return train(0), first, step


def time_diagnose(name: str) -> dict[str, Any]:
    (run, compiling, step), found = trained(name), []
    jax.clear_caches()
    first, warm = first_and_warm(lambda: found.append(cgd_jax.diagnose(run)), 1 if name == "MiniLM" else 3)
    print(f"{name}, with a peak of {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GB\n{found[0]}")
    row = {"Parameters": f"{optax.tree.size(run.params):,}", "First step (s)": compiling, "Step (ms)": 1e3 * step}
    return row | {"First call (s)": first, "Warm call (s)": warm, "Warm call (steps)": round(warm / step)}


def time_by_hand(name: str) -> dict[str, Any]:
    """Adam's preconditioned sharpness by SciPy's Lanczos, to 1%. It gives no verdict, and ignores clipping."""
    run = trained(name)[0]

    @jax.jit
    def product(params: Any, scales: jax.Array, vector: jax.Array) -> jax.Array:
        return scales * flatten(jax.jvp(jax.grad(run.value_fn()), (params,), (unflatten(scales * vector, params),))[1])

    def top_eigenvalue() -> float:
        scales = (flatten(optax.tree.get(run.opt_state, "nu")) ** 0.5 + 1e-8) ** -0.5
        matvec = functools.partial(product, run.params, scales)
        operator = scipy.sparse.linalg.LinearOperator((len(scales),) * 2, lambda v: np.array(matvec(v)), dtype="f4")
        return scipy.sparse.linalg.eigsh(operator, k=1, which="LA", tol=1e-2, ncv=8)[0][0]

    return dict(zip(("By hand, first (s)", "By hand, warm (s)"), first_and_warm(top_eigenvalue, 1), strict=True))


def time_monitor(name: str) -> dict[str, Any]:
    plain, watched = trainer(make_run(name)), trainer(make_run(name, cgd_jax.track_edge))
    first = seconds(functools.partial(watched, 1))
    jobs = {"plain": functools.partial(plain, 2 * EVERY), "watched": functools.partial(watched, 2 * EVERY)}
    times = side_by_side(jobs, repeats=5)
    return {"`track_edge`: first step (s)": first, "It adds": f"{times['watched'] / times['plain'] - 1:.0%}"}


def monitor_accuracy(name: str) -> dict[str, Any]:
    """The monitor's edge ratio over that of `diagnose`, at ten readings."""
    train, shares = trainer(make_run(name, cgd_jax.track_edge)), []
    train(2 * EVERY + 1)
    for _ in range(10):
        converged = cgd_jax.diagnose(train(EVERY - 1), trial_steps=4).edge_ratio
        shares.append(float(train(1).opt_state.edge_ratio) / converged)
    return {"Its ratio over `diagnose`'s: median": float(np.median(shares)), "Least": float(np.min(shares))}


def main(_: list[str]) -> None:
    parts = {"diagnose": time_diagnose, "hand": time_by_hand, "monitor": time_monitor, "accuracy": monitor_accuracy}
    rows = [{"Run": name} for name in RUNS.value]
    for row in rows:
        for part in PARTS.value:
            row |= parts[part](row["Run"])
    print_table(rows)


if __name__ == "__main__":
    app.run(main)
