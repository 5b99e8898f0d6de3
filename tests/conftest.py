import jax
import numpy as np
import pytest


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="Also run the long tests, which are marked `full`.")


def pytest_runtest_setup(item):
    if item.get_closest_marker("full") and not item.config.getoption("full"):
        pytest.skip("a long test: pass --full")


@pytest.fixture(params=[np.float32, np.float64], ids=["float32", "float64"])
def dtype(request):
    """Run the test once in each precision, with that precision as JAX's default."""
    with jax.enable_x64(request.param is np.float64):
        yield request.param


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield
