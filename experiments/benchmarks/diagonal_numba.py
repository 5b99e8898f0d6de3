"""The peer for `diagonal.one_sample`: the same records from a parallel scalar loop in Numba.

It has every advantage that scalar code allows. Each run stops at the step at which it converges or diverges,
the sharpness is solved for only at steps that set a new peak, and the tangent runs only in the second half.
"""

import numba
import numpy as np

OUTPUTS = (
    *("beta_1", "beta_2", "converged", "diverged", "final_eta_sharpness", "peak_eta_sharpness"),
    *("t_conv", "steps_to_tol", "t0", "period", "lyapunov", "doubled"),
)
Four = tuple[float, float, float, float]

# All of fastmath but the assumption that nothing is NaN or infinite.
OPTIONS = {"fastmath": {"contract", "reassoc", "arcp", "nsz", "afn"}, "error_model": "numpy"}
inline = numba.njit(inline="always", **OPTIONS)


@inline
def exceeds(level: float, a: float, b: float, z: Four) -> bool:
    """Is the top eigenvalue above `level`? The poles are a, b, −a, −b, and `z` holds their masses."""
    first, second = level * level - a * a, level * level - b * b
    left = (z[0] * (level + a) + z[2] * (level - a)) * second + (z[1] * (level + b) + z[3] * (level - b)) * first
    return first <= 0 or second <= 0 or left > first * second


@inline
def top_eigenvalue(a: float, b: float, z: Four, refinements: int) -> float:
    if abs(b) > abs(a):
        a, b, z = b, a, (z[1], z[0], z[3], z[2])
    if a < 0:
        a, b, z = -a, -b, (z[2], z[3], z[0], z[1])
    least = 2e-16 * a + 1e-300
    excess = z[0] + z[1] + z[2] + z[3] + least
    for _ in range(refinements):
        u, v, w = 1 / (a - b + excess), 1 / (2 * a + excess), 1 / (a + b + excess)
        value = z[1] * u + z[2] * v + z[3] * w
        distance = value / (z[1] * u * u + z[2] * v * v + z[3] * w * w + 1e-300)
        depth = max(distance - excess, 0.0)
        half = (z[0] + value * distance - depth) / 2
        excess = max(half + np.sqrt(half * half + z[0] * depth), least)
    return a + excess


@inline
def outgrows(w: Four, bound: Four, factor: float) -> bool:
    return (
        abs(w[0]) > factor * abs(bound[0])
        or abs(w[1]) > factor * abs(bound[1])
        or abs(w[2]) > factor * abs(bound[2])
        or abs(w[3]) > factor * abs(bound[3])
    )


@inline
def widened(most: Four, w: Four) -> Four:
    return max(most[0], abs(w[0])), max(most[1], abs(w[1])), max(most[2], abs(w[2])), max(most[3], abs(w[3]))


@inline
def push_tangent(v: Four, w: Four, a: float, b: float, x: float, eta: float) -> Four:
    da = 2 * eta * (w[0] * v[0] - w[2] * v[2] + x * (w[1] * v[1] - w[3] * v[3]))
    db = da * x
    return (
        v[0] * (1 - a) - w[0] * da,
        v[1] * (1 - b) - w[1] * db,
        v[2] * (1 + a) + w[2] * da,
        v[3] * (1 + b) + w[3] * db,
    )


@numba.njit(**OPTIONS)
def run_cell(x: float, mu: float, eta: float, alpha: float, steps: int, out: np.ndarray) -> None:
    w = reach = anchor = (alpha, alpha, alpha, alpha)  # w₊₁, w₊₂, w₋₁, w₋₂
    v, z = (0.5, -0.3, 0.7, 0.4), w
    half, tolerance = steps // 2, 1e-10 * abs(mu)
    a = b = last = peak = growth = anchor_r = swing = period = 0.0
    t_conv = to_tol = t0 = t = 0
    doubled = diverged = False
    for t in range(steps + 1):
        r = (w[0] - w[2]) * (w[0] + w[2]) + x * (w[1] - w[3]) * (w[1] + w[3]) - mu
        a, b = eta * r, eta * x * r
        if not abs(a) <= 1e6:
            diverged = True
            break
        first, second = 2 * eta, 2 * eta * x * x
        z = (first * w[0] * w[0], second * w[1] * w[1], first * w[2] * w[2], second * w[3] * w[3])
        if exceeds(peak, a, b, z):
            peak = max(peak, top_eigenvalue(a, b, z, 2))
        is_sharp = peak > 2 and exceeds(2.0, a, b, z)
        t_conv = t + 1 if is_sharp else t_conv
        t0 = t if to_tol == t and r * last >= 0 else t0
        to_tol = to_tol if abs(r) < tolerance else t + 1
        if t == steps or (to_tol <= t and not is_sharp):
            break
        if t >= half:
            v = push_tangent(v, w, a, b, x, eta)
            if t % 16 == 0:
                size = abs(v[0]) + abs(v[1]) + abs(v[2]) + abs(v[3])
                growth, v = growth + np.log(size), (v[0] / size, v[1] / size, v[2] / size, v[3] / size)
            if 2 * (t - half) <= steps - half:
                reach = widened(reach, w)
            else:
                doubled = doubled or outgrows(w, reach, 2.0)
            lag, distance = t - (steps - 65), abs(r - anchor_r)
            if lag == 0:
                anchor, anchor_r = w, r
            elif lag == 1:
                swing = distance if eta * distance > 1e-6 else 0.0
            elif lag > 1 and period == 0 and distance < 1e-6 * swing:
                grows = outgrows(w, anchor, 1 + 1e-12 + 10 * eta * distance)
                period = lag if distance < 1e-9 * swing and not grows else np.nan
        else:
            reach = (0.0, 0.0, 0.0, 0.0)
        w, last = (w[0] * (1 - a), w[1] * (1 - b), w[2] * (1 + a), w[3] * (1 + b)), r
    lyapunov = (growth + np.log(np.sqrt(v[0] ** 2 + v[1] ** 2 + v[2] ** 2 + v[3] ** 2))) / (steps - half)
    out[:4] = w[0] ** 2 - w[2] ** 2, w[1] ** 2 - w[3] ** 2, 1.0 * (to_tol <= t and not diverged), 1.0 * diverged
    out[4:8] = top_eigenvalue(a, b, z, 10), peak, float(t_conv), float(to_tol)
    out[8:] = float(t0), period, lyapunov, 1.0 * doubled


@numba.njit(parallel=True, **OPTIONS)
def _run_cells(x: float, mu: float, etas: np.ndarray, alphas: np.ndarray, steps: int) -> np.ndarray:
    results = np.empty((len(etas), len(alphas), 12))
    # Threads share out α, not η, since the long runs lie in bands of η.
    for j in numba.prange(len(alphas)):
        for i in range(len(etas)):
            run_cell(x, mu, etas[i], alphas[j], steps, results[i, j])
    return results


def regime_map(x: float, mu: float, etas: np.ndarray, alphas: np.ndarray, steps: int) -> dict[str, np.ndarray]:
    """Each of OUTPUTS over η × α."""
    return dict(zip(OUTPUTS, np.moveaxis(_run_cells(x, mu, etas, alphas, steps), -1, 0), strict=True))
