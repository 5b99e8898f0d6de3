"""The scalar back end computes what vmap computes, and gives way to it where it cannot."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

from cgd_jax import Max, Run, add_control, sweep, trajectory
from cgd_jax._core import jax_internals
from cgd_jax._core.tracing import trace
from cgd_jax.sweeps.engine import job, lanes, vectorising
from cgd_jax.sweeps.engine.scalars import expand

MATRIX = np.arange(6.0).reshape(3, 2) - 2
LOSSES = {
    "index": lambda w: w[0, 1] * w[1, -1] ** 3,
    "strided slice": lambda w: jnp.sum(w[:, ::2] ** 3) + jnp.sum(w[::-1] * w),
    "products": lambda w: jnp.sum((w @ MATRIX) ** 2 * (MATRIX.T @ w.T)),
    "batched product": lambda w: jnp.sum(jnp.einsum("bi,bj,bj->bij", w, jnp.sin(w), w) ** 2 * jnp.arange(3)),
    "row products": lambda w: jnp.sum(jnp.einsum("ij,ij->i", w, jnp.exp(w)) ** 2),
    "reductions": lambda w: jnp.sum(jnp.max(w, axis=1) * jnp.mean(w, axis=1)) + jnp.min(w) + jnp.linalg.norm(w),
    "stack and split": lambda w: jnp.sum(jnp.stack([*w, w[0] * w[1]], 1) ** 2) * jnp.split(w.ravel(), [2])[1][0],
    "concatenate and pad": lambda w: jnp.sum(jnp.concatenate([w, w**2], 1) * lax.pad(w, 0.5, [(0, 0, 0), (1, 0, 1)])),
    "activations": lambda w: jnp.sum(jax.nn.relu(w) * jnp.tanh(w) + jax.nn.softplus(w) + jax.nn.sigmoid(w)),
    "select": lambda w: jnp.sum(jnp.where(w > 0, w**2, jnp.abs(w)) * jnp.clip(w, -0.5, 0.5) * lax.stop_gradient(w)),
    "softmax": lambda w: jnp.sum(jax.nn.log_softmax(w)[:, 0]),
}


@pytest.mark.parametrize("name", LOSSES)
def test_values_and_gradients_equal_jaxs_own(float64, name):
    function = jax.value_and_grad(LOSSES[name])
    points = np.random.default_rng(0).normal(size=(5, 2, 3))
    traced, closure = trace(function, points[0])
    scalar = lanes.Lanes(expand(traced), store_cost=4)

    @jax.jit
    def expanded(points):
        outputs = scalar.evaluate(lanes.split([*closure, points], scalar.graph.inputs, scalar.graph.needed))
        return lanes.join(outputs, scalar.graph.outputs, [(5,), (5,)])

    for actual, expected in zip(expanded(points), jax.jit(jax.vmap(function))(points), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-12, atol=1e-13)


@pytest.mark.parametrize("function", [jnp.sort, lambda x: jnp.outer(x, jnp.ones(99)).sum()], ids=["sort", "large"])
def test_other_functions_are_left_to_vmap(function):
    assert expand(trace(function, jnp.ones(3))[0]) is None


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda eta: optax.set_to_zero(),
        lambda eta: optax.adamw(optax.cosine_decay_schedule(0.1, 50), weight_decay=eta),
        lambda eta: optax.chain(optax.clip_by_global_norm(1.0), add_control(0.1, eta), optax.sgd(eta, 0.5, True)),
        lambda eta: optax.inject_hyperparams(optax.sgd)(eta),
        lambda eta: optax.polyak_sgd(eta),
    ],
    ids=["no step", "adamw", "clipped nesterov", "injected", "polyak"],
)
def test_fused_kernels_take_the_same_steps_as_a_trajectory(float64, optimizer):
    def make_run(eta, unused):
        loss = lambda p: jnp.sum(jnp.logaddexp(p["w"], -2 * p["w"]))
        return Run(loss, {"w": jnp.array([1.0, -2.0]), "idle": unused * 1.0}, optimizer(eta))

    observe = {"w": lambda run: run.params["w"], "constant": Max(lambda run: 1.0)}
    result = sweep(make_run, {"eta": [0.05, 0.1], "unused": range(40)}, 30, observe=observe, tile_size=2)
    _, final = trajectory(make_run(0.1, 3), 30)
    np.testing.assert_allclose(result.w.sel(eta=0.1, unused=3), final.params["w"], rtol=1e-10)


def random_loss(seed):
    """A few operations, each on earlier results, of two 3 × 3 matrices."""
    rng = np.random.default_rng(seed)
    operations = [
        lambda a, b: jnp.tanh(a @ b),
        lambda a, b: a * jnp.sin(b.T),
        lambda a, b: jnp.where(a > b, a, b**2) / (1 + jnp.abs(b)),
        lambda a, b: jnp.concatenate([a[1:], b[:1, ::-1]]),
        lambda a, b: jax.nn.softmax(a) + jnp.max(b, 0),
        lambda a, b: jnp.outer(a[0], b.mean(1)),
        lambda a, b: jnp.pad(a.ravel()[2:], 1).reshape(3, 3) - jax.nn.relu(b),
        lambda a, b: jnp.einsum("ij,ij->i", a, b)[:, None] * jnp.clip(a, -1, 0.5),
        lambda a, b: a * jnp.any(b > 0, 1) + (b > 0).astype(int).sum() / 9,
    ]
    plan = [(operations[rng.integers(len(operations))], *rng.integers(2 + n, size=2)) for n in range(3)]
    start = rng.normal(size=(2, 3, 3))

    def loss(params):
        values = list(params)
        for operation, first, second in plan:
            values.append(operation(values[first], values[second]))
        return sum(jnp.mean(value**2) for value in values[2:])

    return loss, tuple(start)


@pytest.fixture
def used(monkeypatch):
    """The back ends that sweeps have chosen."""
    chosen, choose = [], job.choose_backend
    monkeypatch.setattr(job, "choose_backend", lambda *args: chosen.append(choose(*args)) or chosen[-1])
    return chosen


def ends_of(loss, start, backend):
    make_run = lambda eta: Run(loss, start, optax.sgd(eta, 0.5))
    observe = {"end": lambda run: jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(run.params)])}
    return sweep(make_run, {"eta": [0.002, 0.01]}, 10, observe=observe, backend=backend).end


@pytest.mark.full
@pytest.mark.parametrize("seed", range(6))
def test_the_back_ends_agree_on_random_programs(seed, used):
    with jax.enable_x64(seed % 2):
        scalar, vmapped = (ends_of(*random_loss(seed), backend) for backend in ("scalar", "vmap"))
    assert used == ["scalar" if jax_internals.can_steer_xla() else "vmap", "vmap"]
    np.testing.assert_allclose(scalar, vmapped, atol=1e-12 if seed % 2 else 1e-5)


def assert_evaluated_as_by_vmap(function, args, varies, size, axis):
    rng, tile = np.random.default_rng(0), vectorising.Tile(size, axis, lays_out_products=True)
    traced, closure = trace(function, *args)
    pairs = zip(args, varies, strict=True)
    inputs = [rng.normal(size=tile.with_cells(arg.shape, size)) if flag else arg for arg, flag in pairs]

    @jax.jit
    def both(inputs):
        found = vectorising.evaluate_on_tile(traced, [*closure, *inputs], tile)
        whole = map(tile.in_every_cell, found, [like.shape for like in jax.tree.leaves(traced.out_shapes)])
        return list(whole), jax.vmap(function, [axis if flag else None for flag in varies], axis)(*inputs)

    for actual, expected in zip(*map(jax.tree.leaves, both(inputs)), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-11, atol=1e-12, equal_nan=False, strict=True)


TILES = [(5, vectorising.LAST), (5, vectorising.FIRST), (1, vectorising.FIRST)]


@pytest.mark.parametrize("seed", range(18))
def test_random_programs_are_evaluated_as_by_vmap(float64, seed):
    loss, start = random_loss(100 + seed)
    function = jax.value_and_grad(lambda *params: loss(params), (0, 1))
    assert_evaluated_as_by_vmap(function, start, (True, seed % 4 == 0), *TILES[seed % 3])


@pytest.mark.parametrize("tile", TILES, ids=["cells last", "cells first", "one cell"])
@pytest.mark.parametrize("varies", [(True, True), (True, False), (False, True)], ids=["both", "left", "right"])
def test_products_and_slices_of_every_form_are_evaluated_as_by_vmap(float64, tile, varies):
    def forms(a, b):
        wide, long, at = jnp.tile(b, (1, 20)), jnp.tile(a, (10, 1)), jnp.int32(1)
        products = a @ b, (a @ b).T, (b.T @ a.T).T, a[0] @ b, a @ b[:, 0], a[0] @ b[:, 0], a @ wide, (long @ wide).T
        summed_first = jnp.einsum("ki,kj->ij", long, wide.T[:40]), jnp.einsum("ki,k->i", long, wide[0])
        batched = jnp.einsum("bi,ib->b", a[:2], b), jnp.einsum("bi,ij,ik->bjk", a, b, b)
        slices = lax.dynamic_update_slice(a, b.T[:1], (at, at - 1)), lax.dynamic_slice(b, (at, at), (2, 1))
        return products, summed_first, batched, slices

    rng = np.random.default_rng(1)
    assert_evaluated_as_by_vmap(forms, (rng.normal(size=(4, 3)), rng.normal(size=(3, 2))), varies, *tile)


@pytest.mark.parametrize(
    ("shape", "axis"), [((8, 8), vectorising.LAST), ((64, 64), vectorising.FIRST)], ids=["small", "large"]
)
def test_the_cells_come_last_only_for_small_matrices(shape, axis):
    traced, _ = trace(jax.grad(lambda w: jnp.sum((w @ w @ w @ w) ** 2)), jnp.ones(shape))
    assert vectorising.cell_axis(vectorising.varying_operations(traced, [True]), 64) == axis


@pytest.mark.parametrize(
    "factor",
    [lambda x: jnp.where(jnp.dot(x > 0, x < 0.5), 1.0, 0.5), lambda x: jnp.sort(x)[0], lambda x: 1 + x[:0].sum()],
    ids=["boolean product", "sort", "empty"],
)
def test_what_the_scalar_back_end_cannot_express_falls_back_and_says_so(factor, used):
    loss, start = lambda x: jnp.sum(x**2) * factor(x), jnp.array([1.0, 0.3, 2.0])
    _, final = trajectory(Run(loss, start, optax.sgd(0.01, 0.5)), 10)
    with pytest.warns(UserWarning, match='"scalar" cannot be had') as caught:
        np.testing.assert_allclose(ends_of(loss, start, "scalar")[1], final.params, rtol=1e-4)
    assert (used, caught[0].filename) == (["vmap"], __file__)


@pytest.mark.parametrize("tile_size", [2**16, pytest.param(2**19, marks=pytest.mark.full)])
def test_a_tile_of_an_accelerators_size_compiles_anywhere(tile_size):
    make_run = lambda eta: Run(lambda x: (x - 5) ** 2, 1.0, optax.sgd(eta))
    assert sweep(make_run, {"eta": [0.25, 0.5]}, 2, tile_size=tile_size).loss.values.tolist() == [1, 0]


def test_a_patch_release_keeps_the_scalar_back_end(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (*jax_internals.STEERED_JAX_VERSIONS[0], 99))
    assert jax_internals.can_steer_xla()


def test_an_untested_jax_gets_plain_vmap_and_no_compiler_option(monkeypatch, used):
    options, tiles, evaluate, compile = [], [], vectorising.evaluate_on_tile, jax.stages.Lowered.compile
    monkeypatch.setattr(jax, "__version_info__", (9, 9, 9))
    monkeypatch.setattr(
        jax.stages.Lowered, "compile", lambda lowered, *given: options.append(given) or compile(lowered)
    )
    monkeypatch.setattr(vectorising, "evaluate_on_tile", lambda *args: tiles.append(args[-1]) or evaluate(*args))
    with pytest.warns(UserWarning, match="has not been tested with JAX"):
        ends_of(lambda x: jnp.sum((x @ x) ** 6), jnp.eye(2) / 2, "scalar")
    assert (used, set(options)) == (["vmap"], {()})
    assert {(tile.axis, tile.lays_out_products) for tile in tiles} == {(vectorising.FIRST, False)}
