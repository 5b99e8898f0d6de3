"""The compiled functions that act on a block, and the memory that they need."""

import dataclasses
import functools
import math
import os
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from cgd_jax._core import PyTree
from cgd_jax._core.jax_internals import compile_with_hints
from cgd_jax._core.precision import full_precision

# XLA compiles without holding the interpreter, so one kernel compiles while the next is traced.
_COMPILER = ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="cgd_jax_compiler")


@dataclasses.dataclass(frozen=True, eq=False)
class _Placeholder:
    """Stands for an array in a rehearsal. It lives exactly as long as that array would."""

    shape: tuple[int, ...]
    dtype: np.dtype


class _Kernel(NamedTuple):
    compiled: Future
    out_shapes: PyTree


class Kernels:
    """The kernels of one device, for blocks of one size.

    They begin in a rehearsal, in which the code that will run a block is run on placeholders. Each call then starts
    a compilation, and notes the bytes that are held at that moment. So no kernel can be left out of `peak_bytes`.
    """

    def __init__(self, device: Any) -> None:
        self.device = device
        self.is_rehearsing = True
        self._kernels: dict[Callable[..., PyTree], _Kernel] = {}
        self._bytes_held: dict[Callable[..., PyTree], int] = {}
        self._placeholders: weakref.WeakSet[_Placeholder] = weakref.WeakSet()

    def call(self, function: Callable[..., PyTree], hints: tuple[str, ...], *args: PyTree) -> PyTree:
        """`function(*args)`, compiled with these hints. All calls of one function must have the same shapes."""
        if not self.is_rehearsing:
            return self._kernels[function].compiled.result()(*args)
        if function not in self._kernels:
            self._kernels[function] = _compile(function, signature(args), self.device, hints)
        results = self.put(self._kernels[function].out_shapes)
        held = sum(math.prod(each.shape) * each.dtype.itemsize for each in self._placeholders)
        self._bytes_held[function] = max(held, self._bytes_held.get(function, 0))
        return results

    def put(self, tree: PyTree) -> PyTree:
        """The arrays on the device."""
        if not self.is_rehearsing:
            return jax.device_put(tree, self.device)
        placeholders = jax.tree.map(lambda leaf: _Placeholder(leaf.shape, leaf.dtype), tree)
        self._placeholders.update(jax.tree.leaves(placeholders))
        return placeholders

    def fetch(self, tree: PyTree) -> PyTree:
        """The arrays in NumPy. This waits for the device."""
        return jax.tree.map(
            lambda leaf: np.ones(leaf.shape, leaf.dtype) if self.is_rehearsing else np.asarray(leaf), tree
        )

    def peak_bytes(self) -> int:
        """The most that a block holds at once, with XLA's working memory. This waits for the compiler."""
        analyses = {function: kernel.compiled.result().memory_analysis() for function, kernel in self._kernels.items()}
        return max(self._bytes_held[function] + each.temp_size_in_bytes for function, each in analyses.items())


def signature(tree: PyTree) -> tuple[Any, ...]:
    """The structure and the shapes of `tree`, and the precision that JAX is set to, as a key for a cache."""
    leaves, structure = jax.tree.flatten(tree)
    types = [leaf if isinstance(leaf, _Placeholder | jax.ShapeDtypeStruct) else jax.typeof(leaf) for leaf in leaves]
    shapes = [
        jax.ShapeDtypeStruct(each.shape, each.dtype, weak_type=getattr(each, "weak_type", False)) for each in types
    ]
    return structure, tuple(shapes), jax.enable_x64.value


def from_signature(key: tuple[Any, ...]) -> PyTree:
    structure, shapes, _ = key
    return structure.unflatten(shapes)


@functools.lru_cache(maxsize=512)
def _compile(function: Callable[..., PyTree], key: tuple[Any, ...], device: Any, hints: tuple[str, ...]) -> _Kernel:
    # JAX's constructor for this sharding has a different name in each supported version.
    here = jax.device_put(np.int32(0), device).sharding
    with full_precision(unless_chosen=True):
        lowered = jax.jit(function, in_shardings=here, out_shardings=here).lower(*from_signature(key))
    return _Kernel(_COMPILER.submit(compile_with_hints, lowered, device.platform, hints), lowered.out_info)
