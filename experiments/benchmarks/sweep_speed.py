"""`sweep` beside `jit(vmap(scan))`, first call and warm. Each workload has a new process, as a user's script does.

python experiments/benchmarks/sweep_speed.py --workloads=unseen
"""

import math
import multiprocessing
import statistics
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import app, flags
from sweep_unseen import UNSEEN
from sweep_workloads import TUNED, Workload
from timing import TINY, print_table, seconds, side_by_side, sized

from cgd_jax import sweep, take_step
from cgd_jax._core import jax_internals

NAMES = flags.DEFINE_list("workloads", ["unseen"], "The workloads by name, or the sets unseen and tuned.")
BACKEND = flags.DEFINE_string("backend", "auto", "The back end of `sweep`.")

LONG_ENOUGH = 0.1  # seconds of the plain version, from which a speed-up counts


def plain_sweep(workload: Workload) -> Callable[[], np.ndarray]:
    """What a user would write: every step of every cell, and then the final loss."""

    def final_loss(values: dict[str, jax.Array]) -> jax.Array:
        run = workload.make_run(**values)

        def loss(params: Any, step: Any) -> jax.Array:
            if run.batch_fn is None:
                return run.loss_fn(params)
            key = jax.random.key(0) if run.key is None else run.key
            return run.loss_fn(params, run.batch_fn(jax.random.fold_in(key, step), step))

        def step(state: Any, step: jax.Array) -> tuple[Any, None]:
            updates, opt_state = run.optimizer.update(jax.grad(loss)(state[0], step), state[1], state[0])
            return (optax.apply_updates(state[0], updates), opt_state), None

        (params, _), _ = jax.lax.scan(step, (run.params, run.opt_state), jnp.arange(workload.steps))
        return loss(params, workload.steps)

    compiled = jax.jit(jax.vmap(final_loss))
    meshes = np.meshgrid(*workload.grid.values(), indexing="ij")
    values = {name: jax.device_put(mesh.ravel()) for name, mesh in zip(workload.grid, meshes, strict=True)}
    return lambda: np.asarray(compiled(values))


def workload_named(name: str) -> Workload:
    workload = (TUNED | UNSEEN)[name]()
    few_cells = {axis: values[:2] for axis, values in workload.grid.items()}
    return sized(workload, workload._replace(grid=few_cells, steps=2))


def peak_flops() -> float:
    """The rate of a large float32 matrix product on the whole device."""
    size, repeats = sized(1024, 8) * (1 if jax.default_backend() == "cpu" else 8), 8
    multiply = jax.jit(lambda a: jax.lax.fori_loop(0, repeats, lambda _, b: jnp.matmul(b, a, precision="highest"), a))
    identity = jnp.eye(size, dtype=jnp.float32)
    return 2 * size**3 * repeats / min(seconds(lambda: multiply(identity)) for _ in range(6))


def product_flops(workload: Workload) -> int:
    """The arithmetic in the matrix products of one step of one run. Loops and convolutions are not counted."""
    run = workload.make_run(**{name: values[0] for name, values in workload.grid.items()})
    jaxpr, _ = jax_internals.split_trace(jax.make_jaxpr(lambda run: take_step(run).run)(run))
    live, _ = jax_internals.without_dead_code(jaxpr, [True] * len(jax.tree.leaves(run)), kept=True)
    counts = []

    def count(operation: jax_internals.Operation, _: Any) -> list[None]:
        if isinstance(operation.kind, jax_internals.Product):
            terms = math.prod(operation.operands[0].shape[axis] for axis in operation.kind.summed[0])
            counts.append(2 * terms * operation.results[0].size)
        return [None] * len(operation.results)

    jax_internals.interpret_operations(live, jax_internals.input_shapes(live), count, lambda *_: None)
    return sum(counts)


def measure(name: str, backend: str = "auto", repeats: int = 3) -> dict[str, Any]:
    workload, results = workload_named(name), []
    seconds(lambda: jax.jit(jnp.sin)(1.0))  # Start the compiler, so that neither pays for that.
    with jax.enable_x64(workload.x64):
        jobs = {
            "sweep": lambda: results.append(sweep(*workload[:3], backend=backend, progress=False)),
            "plain": plain_sweep(workload),
        }
        # `sweep` goes first, so it pays for importing xarray, and plain gains from whatever JAX has cached.
        first = {peer: seconds(job) for peer, job in jobs.items()}
        warm = side_by_side(jobs, repeats)
        share = product_flops(workload) * int(results[0].steps.sum()) / warm["sweep"] / peak_flops()
        params = jax.eval_shape(lambda: workload.make_run(**{k: v[0] for k, v in workload.grid.items()}).params)
    return {
        "Workload": name,
        "Parameters": f"{optax.tree.size(params):,}",
        "Cells × steps": f"{results[0].steps.size:,} × {workload.steps:,}",
        "First call, s": first["sweep"],
        "Plain first call, s": first["plain"],
        "Warm, s": warm["sweep"],
        "Plain warm, s": warm["plain"],
        "Speed-up": warm["plain"] / warm["sweep"],
        "Products' share of peak": f"{share:.0%}" if share >= 0.05 and not workload.x64 else "–",
    }


def with_mean(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    speed_ups = [row["Speed-up"] for row in rows if row["Plain warm, s"] > LONG_ENOUGH or TINY]
    title = f"Geometric mean, where plain takes over {LONG_ENOUGH} s"
    return [*rows, {"Workload": title, "Speed-up": statistics.geometric_mean(speed_ups) if speed_ups else "–"}]


def main(_: list[str]) -> None:
    names = [name for each in NAMES.value for name in {"tuned": TUNED, "unseen": UNSEEN}.get(each, [each])]
    if TINY:  # Every workload is traced, but only one is compiled.
        for name in names:
            jax.eval_shape(lambda name=name: product_flops(workload_named(name)))
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        rows = [pool.apply(measure, (name, BACKEND.value)) for name in sized(names, names[:1])]
    print_table(with_mean(rows))


if __name__ == "__main__":
    app.run(main)
