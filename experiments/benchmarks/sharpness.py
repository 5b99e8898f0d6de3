"""The cost of a sharpness reading at every step of a run at the edge of stability, beside three peers.

Each peer is timed at its cheapest settings that meet our worst error, and at those that meet 1e-3.
Finding them takes far longer than the timing, so --choices keeps them in a file.
"""

import functools
import json
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import app, flags, logging
from sharpness_peers import PEERS, Loss, Tracker, ours
from timing import print_table, seconds

import cgd_jax
from cgd_jax import problems
from cgd_jax.curvature.products import count_params, flatten
from cgd_jax.run import PyTree

# name: activation, width, learning rate, steps before the first reading, readings
WORKLOADS = {
    "tanh-1e4": ("tanh", 70, 0.4, 200, 300),
    "relu-1e4": ("relu", 70, 0.5, 200, 300),
    "tanh-1e6": ("tanh", 965, 0.04, 100, 16),
    "relu-1e6": ("relu", 965, 0.2, 100, 16),
}
SETTLING = 2  # readings before the clock starts: every method is measured warm
ALLOWED_ERROR = 1e-3

NAMES = flags.DEFINE_multi_enum("workload", list(WORKLOADS), list(WORKLOADS), "The runs to measure.")
CHOICES = flags.DEFINE_string("choices", None, "A JSON file that keeps the reference and the peers' settings.")
QUICK = flags.DEFINE_bool("quick", False, "Try only warm starts from one vector, and only until they meet 1e-3.")
REPEATS = flags.DEFINE_integer("repeats", 3, "Timed passes. With 0, only choose the settings.", lower_bound=0)


class Workload(NamedTuple):
    loss: Loss
    rate: float
    points: list[PyTree]
    vectors: jax.Array  # the top three eigenvectors at the first point


def make_workload(activation: str, width: int, rate: float, skipped: int, readings: int) -> Workload:
    """Full-batch gradient descent on 256 digits, with two hidden layers."""
    x, labels = problems.digits(256)[0]
    function, criterion = jnp.tanh, problems.squared_error
    if activation == "relu":
        # On separable data cross-entropy flattens and leaves the edge, so each image also gets a random label.
        noise = jnp.asarray(np.random.default_rng(0).integers(10, size=128))
        x, labels = jnp.tile(x[:128], (2, 1)), jnp.concatenate([labels[:128], noise])
        function, criterion = jax.nn.relu, problems.cross_entropy
    point = problems.init_mlp(jax.random.key(0), [64, width, width, 10])

    def loss(params: PyTree) -> jax.Array:
        return criterion(problems.mlp(params, x, function), labels)

    step, points = jax.jit(lambda params: optax.tree.add_scale(params, -rate, jax.grad(loss)(params))), []
    for index in range(skipped + SETTLING + readings):
        point = step(point)
        points += [point] * (index >= skipped)
    vectors = cgd_jax.eigenpairs(loss, points[0], k=3, tol=1e-2).vectors
    return Workload(loss, rate, points, jax.vmap(flatten)(vectors))


def settled(tracker: Tracker, workload: Workload) -> Any:
    state = tracker.start(workload.points[0], workload.vectors)
    for point in workload.points[:SETTLING]:
        state = tracker.read(state, point)[0]
    return state


def follow(
    tracker: Tracker, state: Any, workload: Workload, reference: list[float], limits: tuple = (np.inf, np.inf)
) -> tuple[float, float]:
    """The worst relative error along the run and the mean products, or infinities once one passes its limit."""
    worst, products = 0.0, 0.0
    for point, expected in zip(workload.points[SETTLING:], reference, strict=True):
        state, value, count = tracker.read(state, point)
        worst, products = np.maximum(worst, abs(float(value) / expected - 1)), products + int(count) / len(reference)
        if not (worst <= limits[0] and products <= limits[1]):
            return np.inf, np.inf
    return float(worst), products


def true_sharpness(workload: Workload) -> list[float]:
    solve = jax.jit(lambda point, start: cgd_jax.eigenpairs(workload.loss, point, start=start, tol=3e-4))
    starts, values = [jax.tree.map(lambda leaf: 0 * leaf[None], workload.points[0])] * 2, []
    for point in workload.points[SETTLING:]:
        pairs = solve(point, starts[0])
        if not pairs.converged:
            raise RuntimeError("The reference did not converge.")
        starts = [starts[1], pairs.vectors]
        values.append(float(pairs.values[0]))
    return values


def choose(workload: Workload) -> dict[str, Any]:
    """The true sharpness, and for each peer and target the settings that meet it with fewest products."""
    reference, tracker, peers = true_sharpness(workload), ours(workload.loss), {}
    our_error, products = follow(tracker, settled(tracker, workload), workload, reference)
    logging.info("track_sharpness: error %.1e, %.1f products", our_error, products)
    targets = {"1e-3": ALLOWED_ERROR} if QUICK.value else {"ours": our_error, "1e-3": ALLOWED_ERROR}
    for name, (make, ladders) in PEERS.items():
        tried, to_beat = [], np.inf
        for ladder in (ladder for ladder in ladders if ladder[0]["k"] == 1 or not QUICK.value):
            for settings in ladder:
                if settings.get("depth", 0) > to_beat:
                    break
                tracker, limits = make(workload.loss, **settings), (max(targets.values()), to_beat)
                error, products = follow(tracker, settled(tracker, workload), workload, reference, limits)
                tried.append((products, error, settings))
                logging.info("%s %s: error %.1e, %.1f products", name, settings, error, products)
                if error <= min(targets.values()):
                    to_beat = products
                    break
        tried.sort(key=lambda attempt: attempt[:2])
        for target, bound in targets.items():
            # A peer that never gets there is timed at its most accurate.
            best = min(tried, key=lambda attempt, bound=bound: max(attempt[1], bound))
            peers.setdefault(json.dumps([name, best[2]]), []).append(target)
    return {"reference": reference, "peers": peers}


def measure(name: str, workload: Workload, choices: dict[str, Any]) -> list[dict[str, Any]]:
    trackers = {"track_sharpness": (ours(workload.loss), "–")}
    for key, targets in choices["peers"].items():
        peer, settings = json.loads(key)
        label = f"{peer} ({', '.join(f'{option}={value}' for option, value in settings.items())})"
        trackers[label] = PEERS[peer][0](workload.loss, **settings), " and ".join(targets)
    results = {}

    def job(label: str, tracker: Tracker, state: Any) -> None:
        results[label] = follow(tracker, state, workload, choices["reference"])

    jobs = {label: functools.partial(job, label, t, settled(t, workload)) for label, (t, _) in trackers.items()}
    # Settling has compiled every method, so no pass is spent on warming up.
    passes = [{label: seconds(job) for label, job in jobs.items()} for _ in range(REPEATS.value)]
    times = {label: float(np.median([each[label] for each in passes])) for label in jobs}
    return [
        {
            "Run": name,
            "Method": label,
            "Tuned for error": trackers[label][1],
            "Worst error": f"{results[label][0]:.1e}",
            "Products": results[label][1],
            "ms a reading": 1e3 * time / len(choices["reference"]),
            "Time over ours": time / times["track_sharpness"],
        }
        for label, time in times.items()
    ]


def main(_: list[str]) -> None:
    path = Path(CHOICES.value) if CHOICES.value else None
    choices, rows = json.loads(path.read_text()) if path and path.exists() else {}, []
    for name in NAMES.value:
        workload = make_workload(*WORKLOADS[name])
        if name not in choices:
            choices[name] = choose(workload)
            if path:
                path.write_text(json.dumps(choices))
        low, high = workload.rate * np.percentile(choices[name]["reference"], [5, 95])
        print(
            f"{name}: {count_params(workload.points[0]):,} parameters, η·sharpness mostly {low:.2f} to {high:.2f}",
            flush=True,
        )
        if REPEATS.value:
            rows += measure(name, workload, choices[name])
    if rows:
        print_table(rows)


if __name__ == "__main__":
    with jax.default_matmul_precision("highest"):  # for the peers too, whose errors would otherwise be TF32's
        app.run(main)
