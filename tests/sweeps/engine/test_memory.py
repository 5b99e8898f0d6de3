"""A sweep fits the memory of its device, or finds that out before it trains, or recovers."""

import gc
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray as xr
from sweep_process import fail_at_write

from cgd_jax import History, Run, Static, dataset_loss, sweep
from cgd_jax._core import jax_internals
from cgd_jax.problems import init_mlp, minibatches, mlp
from cgd_jax.sweeps import resources
from cgd_jax.sweeps.engine import blocks, job, running
from cgd_jax.sweeps.engine.cells import Cells
from cgd_jax.sweeps.engine.kernels import Kernels
from cgd_jax.sweeps.engine.sizes import ACCELERATOR, imposed_sizes


@pytest.fixture
def device_of(monkeypatch):
    """Makes the device one with an accelerator's sizes, one thread, and this much memory."""
    for module in job, running:
        monkeypatch.setattr(module, "workers", lambda devices: devices[:1])
    with imposed_sizes(ACCELERATOR):
        yield lambda limit: monkeypatch.setattr(resources, "free_bytes", lambda device: limit)


def live_bytes():
    arrays = [array for array in jax.live_arrays() if not jax_internals.is_key(array)]
    return sum(array.nbytes for array in arrays)


def test_reviews_and_outcomes_stay_within_the_memory(device_of, monkeypatch):
    limit, peaks, call = 2**24, [], Kernels.call

    def measured(self, function, hints, *args):
        results = call(self, function, hints, *args)
        if not self.is_rehearsing:
            working = self._kernels[function].compiled.result().memory_analysis().temp_size_in_bytes
            peaks.append(live_bytes() - others + working)
        return results

    device_of(limit)
    monkeypatch.setattr(Kernels, "call", measured)
    curvatures = np.linspace(0.5, 1, 120)
    make_run = lambda eta: Run(lambda x: jnp.sum(curvatures * (x - 1) ** 2), jnp.zeros(120), optax.sgd(eta))
    gc.collect()
    others = live_bytes()
    result = sweep(make_run, {"eta": np.linspace(0.05, 1.2, 2**11)}, 500)
    assert (result.outcome.sel(eta=slice(0.1, 0.9)) == "converged").all()
    assert limit / 4 < max(peaks) < limit


DATA = np.ones((8192, 16), "f4"), np.ones((8192, 1), "f4")


def squared_error(layers, batch):
    return jnp.mean((mlp(layers, batch[0]) - batch[1]) ** 2)


class NoTrainingError(Exception):
    pass


@pytest.mark.parametrize("hidden_in", ["observer", pytest.param("scan", marks=pytest.mark.full)])
def test_memory_that_the_step_does_not_show_is_counted_before_any_training(hidden_in, device_of, monkeypatch):
    def make_run(eta):
        layers = init_mlp(jax.random.key(0), [16, 64, 1])
        if hidden_in == "scan":
            return Run(dataset_loss(squared_error, DATA, 4096), layers, optax.sgd(eta))
        return Run(squared_error, layers, optax.sgd(eta), batch_fn=minibatches(DATA, 4))

    def stop(block, *args):
        kernels = block.kernels._kernels.values()
        raise NoTrainingError(max(each.compiled.result().memory_analysis().temp_size_in_bytes for each in kernels))

    device_of(limit := 10**9)
    monkeypatch.setattr(blocks.Block, "begin", stop)
    observe = {"full": lambda run: squared_error(run.params, DATA)} if hidden_in == "observer" else None
    with pytest.raises(NoTrainingError) as stopped:
        sweep(make_run, {"eta": np.linspace(0.1, 1, 4096)}, 100, observe=observe)
    assert limit / 8 < stopped.value.args[0] < limit


def parabola(eta, size=2):
    return Run(lambda x: jnp.sum((x - 5) ** 2), jnp.ones(size), optax.sgd(eta))


def test_a_run_that_cannot_fit_is_refused_before_any_other_trains(device_of, monkeypatch):
    device_of(10**6)
    monkeypatch.setattr(blocks.Block, "begin", None)
    with pytest.raises(ValueError, match=r"One run needs .* GB free beside"):
        sweep(parabola, {"eta": [0.1], "size": Static([2, 10**6])}, 10)


def test_data_that_is_on_the_device_already_is_not_counted_again(device_of):
    def loss_on(data):
        return sweep(
            lambda eta: Run(lambda x: (x - jnp.max(data)) ** 2, 0.0, optax.sgd(eta)), {"eta": [0.25]}, 1
        ).loss.item()

    device_of(10**6)
    assert loss_on(jnp.ones(10**6)) == 0.25
    with pytest.raises(ValueError, match="beside the data"):
        loss_on(np.ones(10**6, "f4"))


def out_of_memory(patch, name, at_call):
    """Fail this kernel once, as a device does when some other process has taken its memory."""
    call, calls = Kernels.call, itertools.count(1)

    def failing(self, function, hints, *args):
        if not self.is_rehearsing and function.__name__ == name and next(calls) == at_call:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate")
        return call(self, function, hints, *args)

    patch.setattr(Kernels, "call", failing)


def parabolas(**options):
    observe = {"x": History(lambda run: run.params[0], every=50)}
    return sweep(parabola, {"eta": np.linspace(1e-3, 1.2, 50)}, 500, observe=observe, **options)


@pytest.mark.parametrize(("kernel", "at_call"), [("start", 1), ("advance", 4), ("_compare", 3), ("_begin", 1)])
def test_a_device_that_runs_out_goes_on_with_half_the_tile(kernel, at_call, float64, device_of, monkeypatch):
    expected, taken, advance = parabolas(), [], Cells.advance

    def noted(cells, first, last):
        after = advance(cells, first, last)
        taken.append((len(cells.mask), first, last))
        return after

    out_of_memory(monkeypatch, kernel, at_call)
    monkeypatch.setattr(Cells, "advance", noted)
    xr.testing.assert_allclose(parabolas(), expected, rtol=1e-12)
    whole, halves = ([(first, last) for size, first, last in taken if size == each and last > 1] for each in (64, 32))
    # Only the chunk that failed is taken again.
    assert halves and halves[0][0] >= min(500, whole[-1][0] if whole else 0)


def test_a_checkpoint_keeps_the_halves_of_a_block(float64, device_of, tmp_path, monkeypatch):
    expected = parabolas()
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        out_of_memory(patch, "advance", 3)
        fail_at_write(patch, 6)
        parabolas(checkpoint=tmp_path)
    assert sorted(path.name for path in tmp_path.glob("block*")) == ["block-0-0-1.npz", "block-0-0-2.npz"]
    xr.testing.assert_allclose(parabolas(checkpoint=tmp_path), expected, rtol=1e-12)


def test_a_real_lack_of_memory_is_told_from_other_errors():
    with pytest.raises(jax.errors.JaxRuntimeError) as lack:
        jax.jit(lambda x: jnp.sin(x + jnp.zeros((2**30, 2**20))))(1.0).block_until_ready()
    assert jax_internals.is_out_of_memory(lack.value)
    assert not jax_internals.is_out_of_memory(jax.errors.JaxRuntimeError("INVALID_ARGUMENT: shapes differ"))
