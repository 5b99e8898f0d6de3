"""The cost of a sharpness reading at every step of a run, beside three peers.

Each peer is timed at its cheapest settings that meet our worst error. Finding them takes far longer than the
timing, so --choices keeps them in a file.
"""

import functools
import json
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from absl import app, flags, logging
from sharpness_peers import PEERS, Tracker, flatten, ours
from sharpness_runs import RUNS, SETTLING, Workload
from timing import print_table, seconds, sized

import cgd_jax
from cgd_jax._core import trees

OURS = "`track_sharpness`"
TIME = "Time of a reading, ms"
LEAST_ERROR = sized(1e-5, 1.0)  # the reference is in float32, so no peer is held to less

NAMES = flags.DEFINE_multi_enum("workload", sized(list(RUNS), ["Factors"]), list(RUNS), "The runs to measure.")
CHOICES = flags.DEFINE_string("choices", None, "A JSON file that keeps the reference and the peers' settings.")
PEER_NAMES = flags.DEFINE_multi_enum("peer", list(PEERS), list(PEERS), "The peers to choose settings for.")
REPEATS = flags.DEFINE_integer("repeats", 3, "Timed passes. With 0, only choose the settings.", lower_bound=0)


def settled(tracker: Tracker, workload: Workload, vectors: jax.Array) -> Any:
    state = tracker.start(workload.points[0], vectors, workload.lag)
    for point in workload.points[:SETTLING]:
        state = tracker.read(state, point)[0]
    return state


def follow(
    tracker: Tracker, state: Any, workload: Workload, reference: list[float], limits: tuple = (np.inf, np.inf)
) -> tuple[float, float]:
    """The worst relative error along the run and the mean products, or what they are once one passes its limit."""
    worst, products = 0.0, 0.0
    for point, expected in zip(workload.points[SETTLING:], reference, strict=True):
        state, value, count = tracker.read(state, point)
        worst, products = np.maximum(worst, abs(float(value) / expected - 1)), products + int(count) / len(reference)
        if not (worst <= limits[0] and products <= limits[1]):
            break
    return float(worst), products


def true_sharpness(workload: Workload) -> tuple[list[float], int]:
    """The sharpness at each point, and how often the top eigenvector has turned by over 45° since `lag` steps ago."""
    solve = jax.jit(lambda point, start: cgd_jax.eigenpairs(workload.loss, point, start=start))
    starts = [jax.tree.map(lambda leaf: 0 * leaf[None], workload.points[0])] * workload.lag
    values, crossed = [], []
    for point in workload.points:
        pairs = solve(point, starts[0])
        if not pairs.converged:
            raise RuntimeError("The reference did not converge.")
        values.append(float(pairs.values[0]))
        crossed.append(bool(trees.dot(pairs.vectors, starts[0]) ** 2 < 0.5))
        starts = [*starts[1:], pairs.vectors]
    return values[SETTLING:], sum(crossed[SETTLING:])


def cheapest(name: str, workload: Workload, vectors: jax.Array, reference: list[float], bound: float) -> dict | None:
    """The peer's settings that stay within `bound` for the fewest products, if any do."""
    (make, ladders), best, to_beat = PEERS[name], None, np.inf
    for ladder in sized(ladders, ladders[:1]):
        for settings in (settings for settings in ladder if settings.get("depth", 0) < to_beat):
            tracker = make(workload.loss, **settings)
            error, products = follow(
                tracker, settled(tracker, workload, vectors), workload, reference, (bound, to_beat)
            )
            logging.info("%s %s: error %.1e, %.1f products", name, settings, error, products)
            if error <= bound and products <= to_beat:
                best, to_beat = settings, products
            if error <= bound or products > to_beat:
                break
    return best


def choose(workload: Workload, vectors: jax.Array) -> dict[str, Any]:
    (reference, crossings), tracker = true_sharpness(workload), ours(workload.loss)
    bound = max(follow(tracker, settled(tracker, workload, vectors), workload, reference)[0], LEAST_ERROR)
    peers = {name: cheapest(name, workload, vectors, reference, bound) for name in PEER_NAMES.value}
    return {"reference": reference, "crossings": crossings, "peers": peers}


def measure(name: str, workload: Workload, vectors: jax.Array, choices: dict[str, Any]) -> list[dict[str, Any]]:
    trackers = {OURS: ours(workload.loss)}
    for peer, settings in choices["peers"].items():
        if settings is None:
            print(f"{name}: no setting of {peer} meets our error")
            continue
        print(f"{name}: {peer} has the settings {settings}")
        trackers[peer] = PEERS[peer][0](workload.loss, **settings)
    results = {}

    def job(label: str, state: Any) -> None:
        results[label] = follow(trackers[label], state, workload, choices["reference"])

    jobs = {label: functools.partial(job, label, settled(t, workload, vectors)) for label, t in trackers.items()}
    # Settling has compiled every method, so no pass is spent on warming up.
    passes = [{label: seconds(job) for label, job in jobs.items()} for _ in range(REPEATS.value)]
    times = {label: float(np.median([each[label] for each in passes])) for label in jobs}
    return [
        {
            "Run": name,
            "Method": label,
            TIME: 1e3 * time / len(choices["reference"]),
            "Products": results[label][1],
            "Worst error": f"{results[label][0]:.1e}",
        }
        for label, time in times.items()
    ]


def summary(name: str, workload: Workload, choices: dict[str, Any], rows: list[dict[str, Any]]) -> dict[str, Any]:
    our_time, *peers = (row[TIME] for row in rows)
    return {
        "Run": name,
        "Parameters": f"{optax.tree.size(workload.points[0]):,}",
        "Readings": len(choices["reference"]),
        "Crossings": choices["crossings"],
        "Fastest peer's time over ours": min(peers, default=np.nan) / our_time,
    }


def main(_: list[str]) -> None:
    path = Path(CHOICES.value) if CHOICES.value else None
    choices = json.loads(path.read_text()) if path and path.exists() else {}
    summaries, rows = [], []
    for name in NAMES.value:
        workload = RUNS[name]()
        vectors = jax.vmap(flatten)(cgd_jax.eigenpairs(workload.loss, workload.points[0], k=3, tol=1e-2).vectors)
        if name not in choices:
            choices[name] = choose(workload, vectors)
            if path:
                path.write_text(json.dumps(choices))
        if REPEATS.value:
            measured = measure(name, workload, vectors, choices[name])
            summaries.append(summary(name, workload, choices[name], measured))
            rows += measured
    if rows:
        print_table(summaries)
        print_table(rows)


if __name__ == "__main__":
    with jax.default_matmul_precision("highest"):  # for the peers too, whose errors would otherwise be TF32's
        app.run(main)
