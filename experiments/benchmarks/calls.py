"""Boundaries, observers, files, plots, closed forms and commands, each beside what a user would write instead.

python experiments/benchmarks/calls.py --only=find_boundary,lyapunov

Each version has a new process, so a first call pays for its own imports and compilation.
"""

import multiprocessing
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import app, flags
from timing import TINY, first_and_warm, print_table, seconds, sized

import cgd_jax

ONLY = flags.DEFINE_list("only", [], "Time just these cases.")

Pair = tuple[Callable[[], Any], Callable[[], Any]]  # the library's call, and the user's own version


def well(w: jax.Array) -> jax.Array:
    return jnp.sum((w**2 - 1) ** 2) / 4 + 0.1 * w[0] * w[1]


def make_run(eta: Any, beta: Any = 0.0) -> cgd_jax.Run:
    return cgd_jax.Run(well, jnp.array([0.9, -0.8]), optax.sgd(eta, beta))


def heavy_ball(eta: jax.Array, beta: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
    velocity = beta * state[1] + jax.grad(well)(state[0])
    return state[0] - eta * velocity, velocity


def start() -> tuple[jax.Array, jax.Array]:
    return jnp.array([0.9, -0.8]), jnp.zeros(2)


def find_boundary(points: int, _: Path) -> Pair:
    betas, steps = np.linspace(0, 0.5, points), 10_000

    @jax.jit
    @jax.vmap
    def converges(eta: jax.Array, beta: jax.Array) -> jax.Array:
        end, _ = jax.lax.fori_loop(0, steps, lambda _, state: heavy_ball(eta, beta, state), start())
        return jnp.abs(jax.grad(well)(end)).max() < 1e-4

    def bisect() -> np.ndarray:
        low, high = np.full(points, 0.1), np.full(points, 1.6)
        for _ in range(11):
            passed = np.asarray(converges(middle := (low + high) / 2, betas))
            low, high = np.where(passed, middle, low), np.where(passed, high, middle)
        return low

    return lambda: cgd_jax.find_boundary(
        make_run, "eta", (0.1, 1.6), steps, grid={"beta": betas}, progress=False
    ), bisect


def lyapunov(runs: int, _: Path) -> Pair:
    etas, steps = np.linspace(0.5, 1.8, runs), 2000

    @jax.jit
    @jax.vmap
    def exponent(eta: jax.Array) -> jax.Array:
        def step(carry: Any, _: None) -> tuple[Any, jax.Array]:
            state, tangent = jax.jvp(lambda state: heavy_ball(eta, 0.0, state), carry[:1], carry[1:])
            size = optax.tree.norm(tangent)
            return (state, optax.tree.scale(1 / size, tangent)), jnp.log(size)

        return jax.lax.scan(step, (start(), start()), length=steps)[1][steps // 2 :].mean()

    observe = {"exponent": cgd_jax.Lyapunov()}
    return lambda: cgd_jax.sweep(make_run, {"eta": etas}, steps, observe=observe, progress=False), lambda: exponent(
        etas
    )


def paths(etas: np.ndarray, steps: int, kept: int) -> Callable[[], jax.Array]:
    """The parameters over the last `kept` steps of each run."""

    def path(eta: jax.Array) -> jax.Array:
        state = jax.lax.fori_loop(0, steps - kept, lambda _, state: heavy_ball(eta, 0.0, state), start())
        return jax.lax.scan(lambda state, _: (heavy_ball(eta, 0.0, state), state[0]), state, length=kept)[1]

    compiled = jax.jit(jax.vmap(path))
    return lambda: compiled(etas)


def period(runs: int, _: Path) -> Pair:
    etas, observe = np.linspace(0.5, 1.8, runs), {"period": cgd_jax.Period()}
    tails = paths(etas, 2000, 65)

    def by_hand() -> np.ndarray:
        tail = np.asarray(tails())
        return (np.abs(tail[:, 1:] - tail[:, :1]).max(-1) < 1e-5).argmax(1) + 1

    return lambda: cgd_jax.sweep(make_run, {"eta": etas}, 2000, observe=observe, progress=False), by_hand


def history(runs: int, _: Path) -> Pair:
    etas, observe = np.linspace(0.5, 1.8, runs), {"w": cgd_jax.History(lambda run: run.params)}
    return lambda: cgd_jax.sweep(make_run, {"eta": etas}, 2000, observe=observe, progress=False), paths(
        etas, 2000, 2000
    )


def stored_map(cells: int, folder: Path) -> Path:
    side = round(cells**0.5)
    if not (path := folder / f"{cells}.nc").exists():
        axes = f"--axis=eta=lin:0.05:1:{side}", f"--axis=k=log:0.001:1:{side}"
        command("sweep", "--problem=ellipse", *axes, "--steps=100", f"--out={path}")
    return path


def save_and_load(cells: int, folder: Path) -> Pair:
    import xarray as xr

    result, path = cgd_jax.load_result(stored_map(cells, folder)), folder / "copy.nc"
    return (
        lambda: (cgd_jax.save_result(result, path, overwrite=True), cgd_jax.load_result(path)),
        lambda: (result.to_netcdf(path, engine="h5netcdf"), xr.load_dataset(path, engine="h5netcdf")),
    )


def count_labels(cells: int, folder: Path) -> Pair:
    outcome = cgd_jax.load_result(stored_map(cells, folder)).outcome
    return lambda: cgd_jax.count_labels(outcome), lambda: np.bincount(np.ravel(outcome.values))


def drawn(ours: Callable[[Any], Any], theirs: Callable[[Any], Any]) -> Callable[[int, Path], Pair]:
    """A plot of a stored map, up to its saved file."""

    def case(cells: int, folder: Path) -> Pair:
        import matplotlib.pyplot as plt

        plt.switch_backend("agg")
        result = cgd_jax.load_result(stored_map(cells, folder))

        def save(draw: Callable[[Any], Any]) -> None:
            draw(result)
            plt.savefig(folder / "figure.png", dpi=130)
            plt.close("all")

        return lambda: save(ours), lambda: save(theirs)

    return case


def sparse_problem(features: int) -> tuple[np.ndarray, np.ndarray]:
    X = np.random.default_rng(0).normal(size=(features // 5, features))
    return X, X[:, :2].sum(1)


def gradient_flow_limit(features: int, _: Path) -> Pair:
    X, y = sparse_problem(features)

    def by_hand() -> np.ndarray:
        from scipy.optimize import least_squares

        beta = lambda z: 2e-4 * np.sinh(z @ X)  # noqa: E731
        jacobian = lambda z: (X * 2e-4 * np.cosh(z @ X)) @ X.T  # noqa: E731
        return beta(least_squares(lambda z: X @ beta(z) - y, np.zeros(len(y)), jacobian).x)

    return lambda: cgd_jax.diagonal.gradient_flow_limit(X, y, alpha=0.01), by_hand


def least_l1(features: int, _: Path) -> Pair:
    X, y = sparse_problem(features)

    def by_hand() -> Any:
        from scipy.optimize import linprog

        return linprog(np.ones(2 * features), A_eq=np.hstack([X, -X]), b_eq=y).x

    return lambda: cgd_jax.diagonal.least_l1(X, y), by_hand


def least_l2(features: int, _: Path) -> Pair:
    X, y = sparse_problem(features)
    return lambda: cgd_jax.diagonal.least_l2(X, y), lambda: np.linalg.lstsq(X, y)[0]


def command(*words: str) -> None:
    subprocess.run([Path(sys.executable).with_name("cgd-jax"), *words], check=True, capture_output=True)


SCRIPT = """
import sys, jax, jax.numpy as jnp, numpy as np, optax, matplotlib.pyplot as plt
def final_loss(eta, k):
    loss = lambda x: 2 * x[0] ** 2 + 0.5 * x[1] ** 2
    step = lambda _, x: x - eta * (jax.grad(loss)(x) - k * x**2 - k * x)
    return loss(jax.lax.fori_loop(0, 1000, step, jnp.array([2.0, 1.5])))
etas, gains = np.linspace(0.05, 1, int(sys.argv[1])), np.geomspace(0.001, 1, int(sys.argv[1]))
losses = jax.jit(jax.vmap(jax.vmap(final_loss, (0, None)), (None, 0)))(etas, gains)
np.savez(sys.argv[2], losses=losses)
plt.pcolormesh(etas, gains, losses < 1e-6)
plt.savefig(sys.argv[2] + ".png")
"""


def sweep_command(cells: int, folder: Path) -> Pair:
    side = round(cells**0.5)
    words = "--problem=ellipse", f"--axis=eta=lin:0.05:1:{side}", f"--axis=k=log:0.001:1:{side}", "--overwrite"
    return (
        lambda: command("sweep", *words, f"--out={folder}/sweep.nc"),
        lambda: subprocess.run([sys.executable, "-c", SCRIPT, str(side), folder / "script"], check=True),
    )


def plot_command(cells: int, folder: Path) -> Pair:
    path = stored_map(cells, folder)
    script = "import sys, xarray; xarray.load_dataset(sys.argv[1]).outcome.plot().figure.savefig(sys.argv[1] + '.png')"
    return (
        lambda: command("plot", str(path), "--overwrite"),
        lambda: subprocess.run([sys.executable, "-c", script, path], check=True),
    )


MAPS = (10**2, 10**6)
CASES: dict[str, tuple[Callable[[int, Path], Pair], tuple[int, int]]] = {
    "find_boundary": (find_boundary, (4, 4000)),
    "lyapunov": (lyapunov, (100, 100_000)),
    "period": (period, (100, 100_000)),
    "history": (history, (100, 10_000)),
    "save_and_load": (save_and_load, MAPS),
    "count_labels": (count_labels, MAPS),
    "label_map": (drawn(lambda r: cgd_jax.plots.label_map(r), lambda r: r.outcome.plot(yscale="log", x="eta")), MAPS),
    "value_map": (
        drawn(lambda r: cgd_jax.plots.value_map(r.steps), lambda r: r.steps.plot(yscale="log", x="eta")),
        MAPS,
    ),
    "curves": (
        drawn(lambda r: cgd_jax.plots.curves(r.steps, x="eta"), lambda r: r.steps.plot.line(x="eta", add_legend=False)),
        (10**2, 10**4),
    ),
    "gradient_flow_limit": (gradient_flow_limit, (20, 1000)),
    "least_l1": (least_l1, (20, 1000)),
    "least_l2": (least_l2, (20, 1000)),
    "sweep_command": (sweep_command, MAPS),
    "plot_command": (plot_command, MAPS),
}


def measure(name: str, size: int, version: int, folder: Path) -> tuple[float, float]:
    seconds(lambda: jax.jit(jnp.sin)(1.0))  # Start the compiler, so that neither pays for that.
    return first_and_warm(CASES[name][0](size, folder)[version], repeats=1 if TINY or name.endswith("command") else 3)


def row_for(name: str, size: int, run: Callable[..., tuple[float, float]], folder: Path) -> dict[str, Any]:
    (first, warm), (first_by_hand, warm_by_hand) = (run(name, size, version, folder) for version in (0, 1))
    times = {"First, s": first, "By hand, first": first_by_hand, "Warm, s": warm, "By hand, warm": warm_by_hand}
    return {"Call": f"`{name}`", "Size": f"{size:,}", **times, "Speed-up": warm_by_hand / warm}


def main(_: list[str]) -> None:
    cases = [(name, size) for name in ONLY.value or CASES for size in CASES[name][1][: sized(2, 1)]]
    with tempfile.TemporaryDirectory() as folder:
        if TINY:
            print_table([row_for(*case, measure, Path(folder)) for case in cases])
            return
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            print_table([row_for(*case, lambda *args: pool.apply(measure, args), Path(folder)) for case in cases])


if __name__ == "__main__":
    app.run(main)
