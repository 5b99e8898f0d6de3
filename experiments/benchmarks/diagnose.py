"""What `diagnose` and `track_edge` cost, in training steps, and how near the monitor's edge ratio is."""

import functools
import resource
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
import scipy.sparse.linalg
from absl import app, flags
from timing import first_and_warm, print_table, seconds, side_by_side, sized
from training_tasks import DEVELOPMENT, adamw

import cgd_jax
from cgd_jax._core.trees import flatten, unflatten

RUNS = flags.DEFINE_multi_enum(
    "run",
    sized(["GPT, AdamW", "n-gram, batch 1,024", "n-gram, batch 4", "MiniLM"], ["softmax from zero, Adam"]),
    [*DEVELOPMENT, "MiniLM"],
    "A run to time. MiniLM has 22 million parameters, and is downloaded.",
)
EVERY = 50  # track_edge's default


def trainer(run: cgd_jax.Run) -> Callable[[int], cgd_jax.Run]:
    """A function that takes more steps, in one compiled loop with donation: the cheapest way to train."""
    run = jax.tree.map(jax.numpy.copy, run)

    @jax.jit(donate_argnums=0)
    def advance(run: cgd_jax.Run, steps: int) -> cgd_jax.Run:
        return jax.lax.fori_loop(0, steps, lambda _, run: cgd_jax.take_step(run).run, run)

    def train(steps: int) -> cgd_jax.Run:
        nonlocal run
        run = jax.block_until_ready(advance(run, steps))
        return run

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
def trained(name: str) -> tuple[cgd_jax.Run, float]:
    """The run some way in, and the time of one of its steps."""
    steps, train = 5 if name == "MiniLM" else 200, trainer(make_run(name))
    train(1)
    step = seconds(functools.partial(train, steps)) / steps
    return train(0), step


def time_diagnose(name: str) -> dict[str, Any]:
    (run, step), found = trained(name), []
    jax.clear_caches()
    first, warm = first_and_warm(lambda: found.append(cgd_jax.diagnose(run)), 1 if name == "MiniLM" else 3)
    print(f"{name}, with a peak of {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GB\n{found[0]}")
    row = {"Parameters": f"{optax.tree.size(run.params):,}", "Step, ms": 1e3 * step}
    return row | {"First call, s": first, "Warm call, s": warm, "Warm call, in steps": f"{warm / step:,.0f}"}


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

    first, warm = first_and_warm(top_eigenvalue, 1)
    return {"By hand: first call, s": first, "By hand: warm call, s": warm}


def time_monitor(name: str) -> dict[str, Any]:
    plain, watched = trainer(make_run(name)), trainer(make_run(name, cgd_jax.track_edge))
    first = seconds(functools.partial(watched, 1))
    jobs = {"plain": functools.partial(plain, 2 * EVERY), "watched": functools.partial(watched, 2 * EVERY)}
    times = side_by_side(jobs, repeats=5)
    row = {"First step, s": first, "Time added": f"{times['watched'] / times['plain'] - 1:.0%}"}
    return row | monitor_accuracy(name)


def monitor_accuracy(name: str) -> dict[str, Any]:
    """The monitor's edge ratio over that of `diagnose`, at ten readings."""
    train, shares = trainer(make_run(name, cgd_jax.track_edge)), []
    train(2 * EVERY + 1)
    for _ in range(sized(10, 1)):
        converged = cgd_jax.diagnose(train(EVERY - 1), trial_steps=4).edge_ratio
        shares.append(float(train(1).opt_state.edge_ratio) / converged)
    return {"Median ratio": float(np.median(shares)), "Least ratio": float(np.min(shares))}


def main(_: list[str]) -> None:
    small = [name for name in RUNS.value if name != "MiniLM"]
    print_table(
        [{"Run": name} | time_diagnose(name) | (time_by_hand(name) if name in small else {}) for name in RUNS.value]
    )
    print_table([{"Run": name} | time_monitor(name) for name in small])


if __name__ == "__main__":
    app.run(main)
