"""`stabilize` on other platforms, on several devices, and in memory."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import optax
import pytest

from cgd_jax import stabilize

SHARDED = """
import re
import jax, jax.numpy as jnp, numpy as np, optax, cgd_jax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

tx = cgd_jax.stabilize(optax.adam(1000.0))

def loss(x):
    return jnp.sum((x - 1) ** 4 + (x - 1) ** 2)

def step(x, state):
    updates, state = tx.update(jax.grad(loss)(x), state, x, value_fn=loss)
    return x + updates, state

for axis_type in (AxisType.Auto, AxisType.Explicit):
    mesh = jax.make_mesh((2,), ("rows",), axis_types=(axis_type,))
    x = jax.device_put(jnp.linspace(-2, 3, 24).reshape(8, 3), NamedSharding(mesh, PartitionSpec("rows")))
    state = tx.init(x)
    compiled = jax.jit(step).lower(x, state).compile()
    assert not re.search("all-gather|all-to-all", compiled.as_text())
    for _ in range(60):
        x, state = jax.block_until_ready(compiled(x, state))  # queued steps can starve CPU collectives of threads
    np.testing.assert_allclose(x, 1, atol=1e-4)
    large = [leaf for leaf in jax.tree.leaves(state) if leaf.ndim >= x.ndim]
    assert large and all(leaf.addressable_shards[0].data.size == leaf.size // 2 for leaf in large)

    restored = jax.device_get(optax.adam(1000.0).init(x))
    moved_in = cgd_jax.take_over(tx, restored, x)
    assert moved_in.base_state[0].mu.sharding.is_equivalent_to(x.sharding, 2)
    assert np.isfinite(jax.jit(step)(x, moved_in)[0]).all()

    for spec in (PartitionSpec("rows"), PartitionSpec(None, "rows")):
        x = jax.device_put(jnp.full((400, 200), 2.0), NamedSharding(mesh, spec))
        compiled = jax.jit(step).lower(x, tx.init(x)).compile()
        assert "[400,200]" not in compiled.as_text()
        report = cgd_jax.stabilize_report(compiled(x, tx.init(x))[1])
        np.testing.assert_allclose(report.effective_rate, report.scale * 1000 / 6, rtol=1e-3)

rng = np.random.default_rng(0)
rows = rng.normal(size=(2, 16, 8)).astype("f4")
targets = rows.sum(-1) + rng.normal(size=(2, 16)).astype("f4")
solution = np.linalg.lstsq(rows.reshape(32, 8), targets.ravel())[0]
mean = lambda x: jax.lax.pmean(x, "rows")

def replica(rows, targets, averaged, **options):
    tx = cgd_jax.stabilize(optax.sgd(10.0), **options)
    local = lambda w: jnp.mean((rows @ w - targets) ** 2)
    slope = lambda w: mean(2 * (rows @ w - targets) @ rows / 16)
    def step(_, carry):
        value_fn = (lambda w: mean(local(w))) if averaged else local
        updates, state = tx.update(slope(carry[0]), carry[1], carry[0], value_fn=value_fn)
        return carry[0] + updates, state
    return jax.lax.fori_loop(0, 60, step, (jnp.zeros(8), tx.init(jnp.zeros(8))))[0]

ends = np.asarray(jax.pmap(lambda *data: replica(*data, True), "rows")(rows, targets))
assert (ends[0] == ends[1]).all()
np.testing.assert_allclose(ends[0], solution, atol=1e-3)
mesh = jax.make_mesh((2,), ("rows",), axis_types=(AxisType.Auto,))
run = lambda rows, targets: replica(rows[0], targets[0], False, axis_name="rows")
# shard_map itself checks that the result is the same on both devices.
mapped = jax.shard_map(run, mesh=mesh, in_specs=PartitionSpec("rows"), out_specs=PartitionSpec())
np.testing.assert_allclose(jax.jit(mapped)(rows, targets), solution, atol=1e-3)
try:
    jax.pmap(lambda *data: replica(*data, False), "rows")(rows, targets)
except ValueError as error:
    assert "axis_name" in str(error)
else:
    raise AssertionError("A loss of each device's own was not refused.")
"""


@pytest.mark.parametrize(("platform", "memory"), [("cuda", 0), ("cuda", 4), ("tpu", 4)])
def test_it_lowers_with_no_float64_or_host_call_and_branches_only_with_memory(platform, memory):
    tx, x = stabilize(optax.adam(1.0), memory=memory), {"w": jnp.ones((4, 3)), "b": jnp.ones(3, jnp.bfloat16)}
    loss = lambda x: jnp.sum((x["w"] * x["b"]) ** 2)
    update = jax.jit(lambda x, state: jax.tree.leaves(tx.update(jax.grad(loss)(x), state, x, value_fn=loss)))
    leaves, structure = jax.tree.flatten((x, tx.init(x)))
    flat_update = jax.jit(lambda leaves: update(*jax.tree.unflatten(structure, leaves)))
    text = jax.export.export(flat_update, platforms=[platform])(leaves).mlir_module()
    assert any(f"stablehlo.{branch}" in text for branch in ("while", "case", "if")) == (memory > 0)
    assert not [word for word in ("xf64>", "<f64>", "dot_general", "custom_call") if word in text]


@pytest.mark.full
def test_shards_are_never_gathered_and_replicas_never_drift():
    devices = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    done = subprocess.run(
        [sys.executable, "-c", SHARDED], env=os.environ | devices, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("size", "options", "copies"),
    [
        (10_000, {}, 10),
        (10_000, {"full_batch": False}, 2),
        (10_000, {"memory": 0}, 2),
        (50_000, {}, 2),
        (50_000, {"full_batch": True}, 10),
        (50_000, {"memory": 1}, 4),
    ],
)
def test_the_state_holds_the_stated_copies_of_the_parameters(size, options, copies):
    x = jnp.ones(size, jnp.bfloat16)
    held = sum(leaf.nbytes for leaf in jax.tree.leaves(stabilize(optax.sgd(1.0), **options).init(x)))
    assert 0 < held - copies * x.nbytes < 256
