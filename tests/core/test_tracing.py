import functools
import gc

import jax
import jax.experimental
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from cgd_jax._core import memory
from cgd_jax._core.tracing import trace


def digests(function):
    traced, _ = trace(function, jnp.ones(3))
    return traced.digest, traced.result_digest


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jax.nn.relu(x).at[jnp.array([0, 0])].add(1.0),
        lambda x: jnp.linalg.solve(jnp.diag(x), jnp.sort(x)),
        lambda x: jax.checkpoint(jnp.sin, policy=jax.checkpoint_policies.dots_saveable)(x).argmax(),
        lambda x: jax.lax.reduce_window(x, 0.0, jax.lax.add, (2,), (1,), "VALID") @ jnp.convolve(x, x[:2], "valid"),
        lambda x: jax.random.normal(jax.random.key(0, impl="rbg")) * jax.random.normal(jax.random.key(0)),
        lambda x: optax.lbfgs().update(x, optax.lbfgs().init(x), x, value=1.0, grad=x, value_fn=jnp.sum)[0],
    ],
)
def test_a_function_without_callbacks_equals_itself(function):
    first, second = digests(function), digests(function)
    assert first == second
    assert first[0] == first[1]


@pytest.mark.parametrize("callback", [jax.pure_callback, jax.experimental.io_callback])
def test_a_callback_that_returns_values_equals_nothing(callback):
    shifted = functools.partial(np.add, np.zeros(3, "f"))
    first, second = (digests(jax.jit(lambda x: callback(shifted, jax.typeof(x), x))) for _ in range(2))
    assert first[0] != second[0]
    assert first[1] is None


def test_debug_callbacks_share_results_but_no_code():
    first, second = (digests(lambda x: (jax.debug.callback([].append, x), x)) for _ in range(2))
    assert first[0] != second[0]
    assert first[1] == second[1] is not None


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", {"memory.max": "1000"}),
        ("0::/slurm/job", {"slurm/memory.max": "1000", "slurm/job/memory.max": "max"}),
        ("5:cpu:/\n4:memory:/docker/hidden", {"memory/memory.limit_in_bytes": "1000"}),
    ],
)
def test_a_containers_memory_limit_is_found(membership, files, tmp_path, monkeypatch):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(memory, "_CONTROL_GROUPS", tmp_path)
    assert memory.memory_limit.__wrapped__() == 1000


def test_a_kept_trace_does_not_fix_the_precision_of_its_data():
    data = np.arange(3.0)
    with jax.enable_x64(True):
        kept = trace(lambda x: data * x, jnp.ones(3))[0]
    gc.collect()
    traced, closure = trace(lambda x: data * x, jnp.ones(3))
    assert traced != kept
    assert traced(closure, jnp.ones(3)).dtype == jnp.float32
