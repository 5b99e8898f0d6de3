"""Curvature on two devices. The number of devices is fixed at start-up, so the checks run in their own process."""

import functools
import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

import cgd_jax


def nothing_is_gathered(axis_type):
    mesh = jax.make_mesh((2,), ("model",), axis_types=(axis_type,))
    diagonal = np.linspace(0, 1, 14 * 22, dtype="f4").reshape(14, 22)
    diagonal[3, 20] = 3
    w = jax.device_put(diagonal, NamedSharding(mesh, jax.P(None, "model")))
    # The parameters are the curvatures too, so that no other array suggests a sharding.
    params, loss = {"w": w, "b": jnp.ones(())}, lambda p: jnp.sum(p["w"] ** 3) / 6 + p["b"] ** 2

    def read(params):
        matvec, key = cgd_jax.hessian_operator(loss, params), jax.random.key(0)
        monitor = cgd_jax.track_sharpness(every=2, k=2, loss_fn=loss)
        state = monitor.update(params, monitor.init(params), params)[1]
        density = cgd_jax.spectral_density(matvec, params, key=key, depth=12, samples=1)
        trace = cgd_jax.estimate_trace(matvec, params, key=key, samples=2)
        entries = cgd_jax.estimate_diagonal(matvec, params, key=key, samples=2).value
        found = [cgd_jax.sharpness(loss, params), state.sharpness, density.nodes[-1], trace.value]
        return found, state.guesses, entries

    with jax.set_mesh(mesh):
        program = jax.jit(read).lower(params).compile()
        found, guesses, entries = program(params)
        small = jax.device_put(diagonal[2:4, 18:], w.sharding)
        assert cgd_jax.eigenpairs(lambda w: jnp.sum(w**3) / 6, small).values[0] == pytest.approx(3)
    np.testing.assert_allclose(found, [3, 3, 3, diagonal.sum() + 2], rtol=1e-5)
    text = program.as_text()
    whole = re.findall(r"^.*(?:all-gather|all-to-all|14,22\]|[\[,]30[89]\]).*$", text, re.MULTILINE)
    assert "14,11]" in text and not whole, whole
    assert guesses[0][0]["w"].sharding.is_equivalent_to(w.sharding, 2)
    assert entries["w"].sharding.is_equivalent_to(w.sharding, 2)
    np.testing.assert_allclose(entries["w"], diagonal, rtol=1e-5)


def mapped(wrap):
    """Each device has one row. The mean loss has the curvature 5, and the devices' own have 1 and 9."""

    def read(w, x):
        loss = lambda w: jax.lax.pmean(jnp.sum((x * w) ** 2) / 2, "devices")
        monitor = cgd_jax.track_sharpness(loss_fn=loss)
        tracked = monitor.update(w, monitor.init(w), w)[1].sharpness
        return jnp.stack([tracked, cgd_jax.sharpness(loss, w, method="matrix_free")])[None]

    return functools.partial(wrap(read), np.array([[1.0], [3.0]], "f4"))


def pmap_is_right_or_nan():
    read = mapped(lambda read: jax.pmap(lambda x, w: read(w, x), "devices"))
    np.testing.assert_allclose(read(np.ones((2, 1), "f4")), 5, rtol=1e-6)
    assert np.isnan(read(np.array([[1.0], [2.0]], "f4"))).all()


def shard_map_is_right_or_refused():
    mesh, rows = jax.make_mesh((2,), ("devices",), axis_types=(AxisType.Auto,)), jax.P("devices")

    def over(spec, function, check_vma=True):
        return jax.jit(
            jax.shard_map(
                lambda x, w: function(w, x), mesh=mesh, in_specs=(rows, spec), out_specs=rows, check_vma=check_vma
            )
        )

    for check_vma in (True, False):
        read = mapped(functools.partial(over, jax.P(), check_vma=check_vma))
        np.testing.assert_allclose(read(np.ones((1, 1), "f4")), 5, rtol=1e-6)
    with pytest.raises(ValueError, match="same on every device"):
        mapped(functools.partial(over, rows))(np.ones((2, 1), "f4"))
    with pytest.raises(ValueError, match="pmean"):
        over(jax.P(), lambda w, x: cgd_jax.sharpness(lambda w: jnp.sum((x * w) ** 2), w)[None])(np.ones(2), 1.0)


@pytest.mark.full
def test_on_two_devices():
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    done = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    nothing_is_gathered(AxisType.Auto)
    nothing_is_gathered(AxisType.Explicit)
    pmap_is_right_or_nan()
    shard_map_is_right_or_refused()
