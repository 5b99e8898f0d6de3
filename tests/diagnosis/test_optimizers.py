"""The edge ratio of every optimiser, against running it on either side of the limit that it predicts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from all_optimizers import OPTIMIZERS

from cgd_jax import Run, diagnose, take_step

NO_LIMIT = {"fromage", "lamb", "lars", "lbfgs", "lion", "muon", "rprop", "sign_sgd", "signum"}
NO_LIMIT |= {name for name in OPTIMIZERS if "sam" in name.split()}
# These wrap one that is in the table by itself, and are the slowest to compile.
LEFT_OUT = {"accumulated lbfgs", "clipped opaque sam", "split_real_and_imaginary"}
QUICK = {"adamw", "adafactor", "schedule_free_sgd", "lamb", "lion", "sam"}
RATES = {"cocob": 1.0, "dadapt_adamw": 1.0, "mechanize": 1.0, "prodigy": 1.0}
# Accumulation needs its counter, and COCOB's reward takes part in the oscillation.
NOTHING_HELD = {"accumulated polyak_sgd", "cocob"}
# These take no step at all on a gradient whose square is under the machine epsilon, so they start further out.
OFFSETS = dict.fromkeys(["accumulated polyak_sgd", "momo", "momo_adam", "polyak_sgd"], 1e-4)
STEPS = 403
SHAPE = np.array([[1.0, 0.1], [0.1, 0.1]])


def cases(names):
    return [name if name in QUICK else pytest.param(name, marks=pytest.mark.full) for name in sorted(names - LEFT_OUT)]


def make_run(optimizer, params, state, curvature, center, slope=0.0):
    # The constant keeps Polyak's step at its cap.
    loss = lambda w: jnp.sum(curvature * SHAPE * (w - center) ** 2 / 2 + slope * w) + 1e4
    return Run(loss, params, optimizer, opt_state=state)


def simulator(optimizer):
    """One compiled loop for every run of an optimiser. It puts the `held` leaves of the state back at each step."""

    @jax.jit
    def simulate(params, state, curvature, center, slopes, held):
        def step(carry, slope):
            after = take_step(make_run(optimizer, *carry, curvature, center, slope)).run
            return (after.params, jax.tree.map(jnp.where, held, state, after.opt_state)), after.params

        return jax.lax.scan(step, (params, state), slopes)

    return simulate


@pytest.mark.full
@pytest.mark.parametrize("name", cases(OPTIMIZERS.keys() - NO_LIMIT))
def test_an_oscillation_dies_below_a_ratio_of_one_and_lasts_above_it(float64, name):
    """Noise builds up the second moments. These and the counters are then held, or the limit would move."""
    optimizer, start = OPTIMIZERS[name](RATES.get(name, 0.01)), np.ones((2, 2))
    simulate, noise = simulator(optimizer), np.random.default_rng(0).choice([-1.0, 1.0], (STEPS, 2, 2))
    fresh = jax.tree.map(lambda leaf: jnp.asarray(leaf, leaf.dtype), optimizer.init(start))
    free = jax.tree.map(lambda _: False, fresh)
    params, state = simulate(start, fresh, 1.0, 0 * start, noise, free)[0]
    mirrored = simulate(-start, jax.tree.map(jnp.asarray, optimizer.init(-start)), 1.0, 0 * start, -noise, free)[0][1]
    held = free if name in NOTHING_HELD else jax.tree.map(lambda a, b: bool((a == b).all()), state, mirrored)
    for _ in range(3):  # the momentum dies away
        params, state = simulate(params, state, 0.0, params, 0 * noise, held)[0]
    offset = OFFSETS.get(name, 1e-9)
    center = params + offset

    def ratio(curvature):
        run = make_run(optimizer, params, state, jnp.asarray(curvature), center)
        return diagnose(run, trial_steps=4).edge_ratio

    low, high = 1.0, 1 / ratio(1.0)
    for _ in range(3):  # weight decay makes the ratio affine in the curvature
        if abs((above := ratio(high)) - 1) > 1e-3:
            low, high = high, high + (1 - above) * (high - low) / (above - ratio(low))
    paths = [simulate(params, state, float(f * high), center, 0 * noise, held)[1] for f in (0.9, 1.1)]
    below, above = (np.abs(np.diff(np.asarray(path)[-40:, 0, 0], 2)).max() for path in paths)
    assert below < above / 100
    assert offset < above < np.inf


@pytest.mark.full
@pytest.mark.parametrize("name", cases(NO_LIMIT))
def test_an_optimiser_without_such_a_limit_says_so_and_is_judged_by_its_steps(name):
    start = np.array([[1.0, -2.0], [0.5, 1.5]], "f")
    found = diagnose(Run(lambda w: jnp.sum(SHAPE.astype("f") * w**2) / 2, start, OPTIMIZERS[name](0.002)))
    assert np.isnan(found.edge_ratio) and "no limit" in found.reason
    assert found.verdict == "stable" and found.shares == pytest.approx(1)
