import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from cgd_jax import Outcome, Period, Run, cgd, count_labels, sweep
from cgd_jax.problems import TOY_PROBLEMS, minibatches
from cgd_jax.sweeps.rounds import last_span, round_ends


def names(result):
    return [Outcome(label).name for label in result.outcome.values.ravel()]


def parabola(eta, scale=1.0, unit=1.0, center=0.0):
    """θ² from 1, in other units of the loss and of θ."""
    loss = lambda x: scale * (x / unit - center) ** 2
    return Run(loss, unit * (center + 1.0), optax.sgd(eta * unit**2 / scale))


def diagonal(eta, alpha):
    loss = lambda w: (jnp.array([1.0, 0.5]) @ (w[0] ** 2 - w[1] ** 2) - 1) ** 2 / 4
    return Run(loss, alpha * jnp.ones((2, 2)), optax.sgd(eta))


@pytest.mark.parametrize("steps", [100, 101, 1000, 5003])
def test_parabola_has_the_known_outcomes_at_any_length(dtype, steps):
    result = sweep(parabola, {"eta": [0.25, 0.5, 1, 1.5, 10]}, steps)
    assert names(result) == ["converged", "converged", "periodic", "diverged", "diverged"]
    assert result.loss.dtype == dtype
    assert result.loss.values[1:3].tolist() == [0, 1]
    assert result.grad_norm.values[2] == 2


def test_outcomes_do_not_depend_on_the_problems_scale(dtype):
    grid = {"scale": 2.0 ** np.array([-40, 0, 40]), "unit": 2.0 ** np.array([-20, 0, 20]), "center": [0.0, 3.0]}
    result = sweep(parabola, {**grid, "eta": [0.0, 1e-5, 0.3, 1.0, 1.5]}, 1000)
    assert names(result) == ["stalled", "undecided", "converged", "periodic", "diverged"] * 18


def test_algorithm_1_stalls_off_the_quartics_minimum(dtype):
    make_run = lambda k: TOY_PROBLEMS["quartic"].run(cgd(0.5, k, k))
    result = sweep(make_run, {"k": [0.0, 0.01, 0.1, 0.2]}, 5000, observe={"theta": lambda run: run.params})
    assert names(result) == ["periodic", "stalled", "stalled", "stalled"]
    np.testing.assert_allclose(np.abs(result.theta[2:, 0]), [0.171107, 0.25], atol=1e-6)


def test_a_cycle_beside_a_decaying_coordinate_is_periodic(dtype):
    result = sweep(lambda eta: TOY_PROBLEMS["ellipse"].run(optax.sgd(eta)), {"eta": [0.4, 0.5, 0.4999]}, 100)
    assert names(result) == ["converged", "periodic", "undecided"]


def test_a_large_parameter_at_rest_does_not_hide_a_cycle(dtype):
    make_run = lambda eta: Run(lambda x: (x[0] - 1e6) ** 2 + x[1] ** 2, jnp.array([1e6, 1.0]), optax.sgd(eta))
    assert names(sweep(make_run, {"eta": [0.5, 1.0]}, 200)) == ["converged", "periodic"]


@pytest.mark.parametrize("far", [1e3, 1e4, 1e7])
def test_a_parameter_that_travels_far_does_not_hide_the_cycle_of_another(dtype, far):
    def make_run(a, center):  # The first cycle is that of the double well, and the second is neutral.
        cycling = lambda w: jnp.where(a > 0, (w**2 - a) ** 2 / 4, (w - 0.01) ** 2)
        return Run(lambda w: cycling(w[0]) + (w[1] - center) ** 2 / 4, jnp.array([a, 0.0]) / 2, optax.sgd(1.0))

    result = sweep(make_run, {"a": [1.1, 0.0], "center": [far]}, 1000, observe={"period": Period()})
    # A cycle that is smaller than the rounding of the other parameter could be an effect of it.
    is_visible = far * np.finfo(dtype).eps < 1e-3 / 4
    assert set(names(result)) <= ({"periodic"} if is_visible else {"periodic", "undecided"})
    assert ((result.period == 2) | (result.period.isnull() & (not is_visible))).all()


def test_a_parameter_that_travels_far_does_not_hide_that_another_is_still_on_its_way():
    loss = lambda w: 1e-4 * (w[0] - 0.01) ** 2 + (w[1] - 1e3) ** 2 / 4
    assert names(sweep(lambda eta: Run(loss, jnp.zeros(2), optax.sgd(eta)), {"eta": [1.0]}, 1000)) == ["undecided"]


def test_weights_that_start_and_end_at_zero_have_converged(dtype):
    x = np.random.default_rng(0).normal(size=(200, 12))
    y = x[:, :3].sum(1)
    make_run = lambda eta: Run(lambda w: jnp.mean((x @ w - y) ** 2) / 2, jnp.zeros(12), optax.sgd(eta))
    result = sweep(make_run, {"eta": np.linspace(0.1, 1.2, 12)}, 1000, observe={"period": Period()})
    assert names(result) == ["converged"] * 12
    assert (result.period.fillna(1) == 1).all()


def test_a_minibatch_run_whose_loss_has_grown_a_millionfold_has_diverged(dtype):
    def make_run(eta, seed):  # Each step multiplies x by 1 or by 1 − 4η, and three batches in four have no loss.
        batch_fn = minibatches(jnp.array([0.0, 0.0, 0.0, 4.0]), 1)
        return Run(lambda x, b: b[0] * x**2 / 2, 1.0, optax.sgd(eta), batch_fn=batch_fn, key=jax.random.key(seed))

    result = sweep(make_run, {"eta": [0.51, 0.55, 0.6], "seed": range(20)}, 400, observe={"x": lambda run: run.params})
    assert (abs(result.x) > 1e10).any() and (abs(result.x) < 1e2).any()
    assert (result.outcome == "diverged").where(abs(result.x) > 1.1e3).mean() > 0.9
    assert not ((result.outcome == "diverged") & (abs(result.x) < 1e3)).any()


def test_a_loss_that_soars_while_the_weights_stay_small_has_diverged():
    make_run = lambda eta: Run(lambda x: jnp.exp(x) + jnp.exp(-x), 1.0, optax.sign_sgd(eta))
    assert names(sweep(make_run, {"eta": [60.0]}, 101)) == ["diverged"]


@pytest.mark.full
def test_chaos_in_float32_is_not_periodic():
    a = np.unique(np.random.default_rng(0).uniform(1.3, 2, 50_000).astype(np.float32))
    make_run = lambda a: Run(lambda w: (w**2 - a) ** 2 / 4, 0.5, optax.sgd(1.0))
    result = sweep(make_run, {"a": a}, 3000, observe={"w": lambda run: run.params})
    cycles = result.sel(a=result.outcome == "periodic")
    a, w, exponent = cycles.a.values.astype(float), cycles.w.values.astype(float), 0
    for _ in range(3000):
        exponent, w = exponent + np.log(abs(1 - 3 * w**2 + a)) / 3000, w - (w**2 - a) * w
    assert len(a) > 3000
    assert exponent.max() < 0.12 and (exponent > 0.02).sum() <= 10  # These few stay in narrow bands around a cycle.


def test_cycles_of_the_logistic_map_end_in_the_phase_of_a_full_run(float64):
    def make_run(r):  # a step of 1 on this loss is x -> r x (1 - x)
        return Run(lambda x: (1 - r) * x**2 / 2 + r * x**3 / 3, 0.4, optax.sgd(1.0))

    rates = np.array([2.5, 3.2, 3.5, 3.55, 3.74, 3.835, 3.9])  # periods 1, 2, 4, 8, 5, 3 and chaos
    for steps in (3000, 3001, 3007):
        result = sweep(make_run, {"r": rates}, steps, observe={"x": lambda run: run.params})
        assert names(result) == ["converged", *["periodic"] * 5, "undecided"]
        x = np.full(len(rates), 0.4)
        for _ in range(steps):
            x = rates * x * (1 - x)
        np.testing.assert_allclose(result.x[:-1], x[:-1], rtol=1e-9)
        assert (result.steps[:4] < steps).all()


def test_a_plateau_is_not_convergence(dtype):
    grid = {"eta": [0.1], "alpha": [1e-12, 1e-30]}
    assert names(sweep(diagonal, grid, 150)) == ["undecided"] * 2
    assert names(sweep(diagonal, grid, 3000)) == ["converged"] * 2


def test_a_cycle_with_a_tiny_growing_weight_is_not_periodic(float64):
    grid = {"eta": [1.1], "alpha": [1e-30]}
    assert names(sweep(diagonal, grid, 1000)) == ["undecided"]
    assert names(sweep(diagonal, grid, 8000)) == ["converged"]


def test_a_saddle_is_left_however_small_the_gradient_gets(float64):
    make_run = lambda eta: Run(lambda x: x[0] ** 2 - x[1] ** 2, jnp.array([1.0, 1e-100]), optax.sgd(eta))
    assert names(sweep(make_run, {"eta": [0.1]}, 1000)) == ["undecided"]
    assert names(sweep(make_run, {"eta": [0.1]}, 2000)) == ["diverged"]


def test_a_distant_minimiser_is_not_divergence(dtype):
    make_run = lambda c: Run(lambda x: x * (x - 2 * c), 0.0, optax.sgd(0.01))
    assert names(sweep(make_run, {"c": [1.0, 1e9]}, 4000)) == ["converged"] * 2


def test_a_run_that_starts_at_its_minimum_has_converged(dtype):
    make_run = lambda ulps: Run(lambda x: (x - 3) ** 2, 3 * (1 + ulps * jnp.finfo(dtype).eps), optax.sgd(0.01))
    assert names(sweep(make_run, {"ulps": [0.0, 4.0]}, 200)) == ["converged"] * 2


def test_a_pause_between_moves_is_not_a_stall():
    make_run = lambda eta: Run(lambda x: x**2, 1.0, optax.MultiSteps(optax.sgd(eta), 4))
    assert names(sweep(make_run, {"eta": [0.0, 0.25, 1.0]}, 1001)) == ["stalled", "converged", "periodic"]


def test_a_run_at_rest_is_not_periodic_because_a_perturbed_copy_swings_for_a_while(float64):
    rate = lambda high: lambda count: jnp.where((count >= 1000) & (count < 1010), high, 0.25)
    result = sweep(lambda high: Run(lambda x: (x - 1) ** 2, 0.0, optax.sgd(rate(high))), {"high": [3.0]}, 1000)
    assert names(result) == ["undecided"]


def test_a_warm_up_is_not_a_stall():
    schedule = lambda eta: lambda count: jnp.where(count < 1000, 0.0, eta)
    result = sweep(lambda eta: Run(lambda x: x**2, 1.0, optax.sgd(schedule(eta))), {"eta": [0.25, 1.0, 2.0]}, 2000)
    assert names(result) == ["converged", "periodic", "diverged"]
    assert result.steps.values[:2].tolist() == [2000, 2000]
    assert result.steps[2] < 2000


@pytest.mark.parametrize("optimizer", [optax.adam, lambda eta: optax.rmsprop(eta, decay=0.999)], ids=["adam", "rms"])
def test_adaptive_runs_that_burst_later_are_not_stopped(float64, optimizer):
    make_run = lambda eta: TOY_PROBLEMS["ellipse"].run(optimizer(eta))
    assert sweep(make_run, {"eta": [0.1]}, 3000).grad_norm.item() < 1e-20
    late = sweep(make_run, {"eta": [0.1]}, 30000)
    assert late.steps.item() > 10000
    assert names(late) != ["converged"]


@pytest.mark.parametrize("eta", [2e-7, 1e-9])
def test_a_stiff_problem_has_not_converged_when_its_fast_direction_has(dtype, eta):
    rotations = jnp.array([[[1, 0], [0, 1]], [[0.8, 0.6], [-0.6, 0.8]]])

    def make_run(rotated):
        loss = lambda w: jnp.sum(jnp.array([1e6, 10]) * (rotations[rotated] @ (w - 2)) ** 2)
        return Run(loss, jnp.zeros(2), optax.sgd(eta))

    assert names(sweep(make_run, {"rotated": [0, 1]}, 10_000)) == ["undecided"] * 2


@pytest.mark.parametrize(
    "loss", [lambda x: 1 - jnp.exp(-(x**2)), lambda x: jnp.log1p(x**2), lambda x: jnp.tanh(x) ** 2]
)
def test_a_run_thrown_onto_a_plateau_has_not_converged(dtype, loss):
    result = sweep(lambda eta: Run(loss, 1.0, optax.sgd(eta)), {"eta": [0.1, 1e3, 1e6]}, 300)
    assert names(result)[0] == "converged"
    assert not {"converged", "stalled"} & set(names(result)[1:])


def test_a_loss_that_reaches_zero_and_stays_flat_has_converged(dtype):
    make_run = lambda eta: Run(lambda x: jax.nn.relu(1 - x), 0.0, optax.sgd(eta))
    assert names(sweep(make_run, {"eta": [0.3]}, 100)) == ["converged"]


def test_rounding_is_not_dynamics():
    def near_the_edge(x):  # The minimum's sharpness is just under 2/η, where rounding sustains a small 2-cycle.
        return Run(lambda p: (1 - jnp.prod(p)) ** 2 / 2, jnp.array([x, 1.01 / x, x, 1.01 / x]), optax.sgd(0.1))

    assert set(names(sweep(near_the_edge, {"x": np.linspace(3.2, 3.45, 50)}, 50_000))) == {"converged"}
    # Steps too small to change a float32 freeze the first near its minimum, and the second far from it.
    assert names(sweep(lambda eta: parabola(eta, center=3.0), {"eta": [1e-3, 1e-9]}, 20_000)) == [
        "converged",
        "undecided",
    ]


def test_chaos_that_rounding_traps_on_a_fixed_point_is_undecided(dtype):
    # A step is the tent map, which is chaotic, but shifts a float's digits out until it is zero.
    make_run = lambda x: Run(lambda x: x**2 / 2 - x + (2 * x - 1) * jnp.abs(2 * x - 1) / 4, x, optax.sgd(1.0))
    result = sweep(make_run, {"x": np.random.default_rng(0).uniform(0.1, 0.9, 20)}, 1000)
    assert (result.grad_norm == 0).all()
    assert set(names(result)) == {"undecided"}


def test_contracting_minibatch_runs_neither_stall_nor_cycle(dtype):
    def make_run(eta, seed):  # Each step multiplies x by 1 or by 1 − 4η.
        batch_fn = minibatches(jnp.array([0.0, 0.0, 0.0, 4.0]), 1)
        return Run(lambda x, b: b[0] * x**2 / 2, 1.0, optax.sgd(eta), batch_fn=batch_fn, key=jax.random.key(seed))

    counts = count_labels(sweep(make_run, {"eta": [0.1, 0.3], "seed": range(100)}, 400).outcome)
    assert set(counts) <= {"converged", "undecided"}
    assert counts["converged"] > 180


def test_a_run_that_a_schedule_brings_back_has_not_diverged(float64):
    make_run = lambda eta: Run(lambda x: x**2, 1.0, optax.sgd(lambda count: jnp.where(count < 30, eta, 0.25)))
    assert names(sweep(make_run, {"eta": [2.0]}, 500)) == ["converged"]


def test_stopping_early_changes_no_label(dtype):
    def make_run(eta, momentum, k, center):
        optimizer = optax.chain(cgd(eta, k, k), optax.trace(momentum))
        return TOY_PROBLEMS["ellipse"].run(optimizer, center)

    rng = np.random.default_rng(0)
    grid = {"eta": rng.uniform(0.01, 1, 40), "momentum": [0.0, 0.5, 0.9], "k": [0.0, 0.05, 0.2], "center": [0.0, 1.0]}
    early, full = (sweep(make_run, grid, 3000, stop_early=stop) for stop in (None, False))
    np.testing.assert_array_equal(early.outcome, full.outcome)
    assert {"converged", "stalled", "diverged"} <= set(names(early))
    assert early.steps.mean() < full.steps.mean() / 2


def test_outcomes_follow_the_critical_rate_on_random_quadratics(dtype):
    def make_run(seed, ratio):
        rotation = jnp.linalg.qr(jax.random.normal(jax.random.key(seed), (12, 12)))[0]
        hessian = (rotation * jnp.linspace(0.2, 1, 12)) @ rotation.T
        return Run(lambda x: (x - 1) @ hessian @ (x - 1) / 2, jnp.zeros(12), optax.sgd(2 * ratio))

    result = sweep(make_run, {"seed": range(8), "ratio": [0.2, 0.95, 1.05]}, 2000)
    assert names(result) == ["converged", "converged", "diverged"] * 8


@pytest.mark.parametrize("steps", [0, 1, 2, 3, 17, 96, 100, 481, 5000, 10**6])
def test_rounds_cover_the_steps_and_are_few(steps):
    ends = round_ends(steps, last_span(steps))
    assert ends[-1] == steps
    assert (np.diff(ends) > 0).all()
    assert len(ends) <= 2 * steps.bit_length() + 1
