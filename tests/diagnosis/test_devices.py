"""The stability functions on parameters that are sharded over two devices."""

import subprocess
import sys

import pytest

SCRIPT = """
import jax
jax.config.update("jax_num_cpu_devices", 2)
import jax.numpy as jnp, numpy as np, optax, cgd_jax

jax.set_mesh(jax.make_mesh((2,), ("model",)))
params = {"w": jax.device_put(np.ones((40, 2), np.float32), jax.P(None, "model")), "b": jnp.ones(2)}
loss = lambda p: 2 * jnp.sum(p["w"] ** 2) + jnp.sum(p["b"] ** 2)
optimizer = cgd_jax.track_edge(optax.sgd(0.3, 0.5))
_, state = jax.jit(lambda p: optimizer.update(jax.grad(loss)(p), optimizer.init(p), p, value_fn=loss))(params)
assert not state.memory.last_edge.mode["w"].is_fully_replicated
print(state.edge_ratio, cgd_jax.diagnose(cgd_jax.Run(loss, params, optimizer)).edge_ratio)
print(cgd_jax.critical_learning_rate(optax.sgd, loss, params))
"""


@pytest.mark.full
def test_an_explicit_mesh_changes_no_answer():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert [round(float(word), 4) for word in done.stdout.split()] == [0.4, 0.4, 0.5]
