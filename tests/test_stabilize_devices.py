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
"""


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_it_lowers_with_no_float64_matrix_product_or_host_call(platform):
    tx, x = stabilize(optax.adam(1.0)), {"w": jnp.ones((4, 3)), "b": jnp.ones(3, jnp.bfloat16)}
    loss = lambda x: jnp.sum((x["w"] * x["b"]) ** 2)
    update = jax.jit(lambda x, state: jax.tree.leaves(tx.update(jax.grad(loss)(x), state, x, value_fn=loss)))
    leaves, structure = jax.tree.flatten((x, tx.init(x)))
    flat_update = jax.jit(lambda leaves: update(*jax.tree.unflatten(structure, leaves)))
    text = jax.export.export(flat_update, platforms=[platform])(leaves).mlir_module()
    assert "stablehlo.while" in text
    assert not [word for word in ("xf64>", "<f64>", "dot_general", "custom_call") if word in text]


def test_sharded_parameters_are_never_gathered():
    devices = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    done = subprocess.run([sys.executable, "-c", SHARDED], env=os.environ | devices, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(("options", "copies"), [({}, 8), ({"memory": 1}, 2), ({"memory": 0}, 2)])
def test_the_state_holds_the_stated_copies_of_the_parameters(options, copies):
    x = jnp.ones(10_000, jnp.bfloat16)
    held = sum(leaf.nbytes for leaf in jax.tree.leaves(stabilize(optax.sgd(1.0), **options).init(x)))
    assert 0 < held - copies * x.nbytes < 256
