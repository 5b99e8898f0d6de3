"""Stability analysis, control and fast sweeps for optax training runs."""

import lazy_loader

from cgd_jax._core.version import __version__ as __version__

# The public names are listed once, in __init__.pyi. Each loads on first use, so that importing the
# package, or asking the command for its help, does not wait for JAX, xarray or matplotlib.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
