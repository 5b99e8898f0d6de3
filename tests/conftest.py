import contextlib
import functools
import gc
from pathlib import Path

import jax
import numpy as np
import pytest

from cgd_jax.sweeps.engine.sizes import ACCELERATOR, CPU, imposed_sizes


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="Also run the long tests, which are marked `full`.")
    parser.addoption(
        "--accelerator-sizes", action="store_true", help="Sweep with an accelerator's sizes on any device."
    )


def pytest_runtest_setup(item):
    if item.get_closest_marker("full") and not item.config.getoption("full"):
        pytest.skip("a long test: pass --full")


def count_mappings():
    maps = Path("/proc/self/maps")
    return maps.read_bytes().count(b"\n") if maps.exists() else 0


@pytest.fixture(scope="session")
def _mappings_when_cleared():
    return {"count": 0}


@pytest.fixture(autouse=True)
def _bounded_caches(_mappings_when_cleared):
    """JAX keeps all the code that it has compiled. XLA crashes once that fills Linux's 65,530 memory mappings."""
    yield
    if count_mappings() > _mappings_when_cleared["count"] + 15_000:
        jax.clear_caches()
        gc.collect()
        _mappings_when_cleared["count"] = count_mappings()


@pytest.fixture(autouse=True)
def nan_is_close_to_nothing(monkeypatch):
    """By default `assert_allclose` passes when both sides are NaN. A test that means that says `equal_nan=True`."""
    monkeypatch.setattr(np.testing, "assert_allclose", functools.partial(np.testing.assert_allclose, equal_nan=False))


@pytest.fixture(params=[np.float32, np.float64], ids=["float32", "float64"])
def dtype(request):
    """Run the test once in each precision, with that precision as JAX's default."""
    with jax.enable_x64(request.param is np.float64):
        yield request.param


@pytest.fixture(autouse=True)
def _sizes_on_request(request):
    with imposed_sizes(ACCELERATOR) if request.config.getoption("accelerator_sizes") else contextlib.nullcontext():
        yield


@pytest.fixture(params=[CPU, ACCELERATOR], ids=["a CPU's sizes", "an accelerator's sizes"])
def sizes(request):
    """Run the test once with each platform's sizes, on whatever device there is."""
    with imposed_sizes(request.param):
        yield request.param


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield
