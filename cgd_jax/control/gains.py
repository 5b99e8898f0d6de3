"""The forms that a gain and a setpoint can take, and how each acts on a pytree."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from cgd_jax._core.precision import widen
from cgd_jax._core.trees import flatten, unflatten
from cgd_jax.run import PyTree

Gain = Any  # a number, a schedule, a pytree like the parameters, or a MatrixGain


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class MatrixGain:
    """A gain that couples parameters: an (n, n) matrix over the flattened parameters.

    The order is that of `jax.flatten_util.ravel_pytree`, the same as `hessian`'s.

    Example:
        >>> import jax.numpy as jnp, cgd_jax
        >>> swap = cgd_jax.MatrixGain(jnp.array([[0.0, 1.0], [1.0, 0.0]]))
        >>> control, params = cgd_jax.add_control(0.0, swap), jnp.array([1.0, 2.0])
        >>> control.update(jnp.zeros(2), control.init(params), params)[0].tolist()
        [-2.0, -1.0]
    """

    matrix: Any


def is_function(value: Any, params: PyTree) -> bool:
    """Is this a schedule or a mask function? A tree shaped like an equinox model is callable, too."""
    return callable(value) and type(value) is not type(params)


def per_leaf(name: str, value: PyTree, params: PyTree) -> PyTree:
    """Spread a number, or a tree that is a prefix of `params`, so that each leaf has an entry."""
    if any(isinstance(node, MatrixGain) for node in jax.tree.leaves(value, lambda node: isinstance(node, MatrixGain))):
        raise TypeError(f"{name} has a MatrixGain inside it. Only a whole gain, over all parameters, can be one.")
    if not _is_prefix(jax.tree.structure(value), jax.tree.structure(params)):
        raise ValueError(
            f"{name} must be one value or a pytree like the parameters. Its structure is "
            f"{jax.tree.structure(value)}, and theirs is {jax.tree.structure(params)}."
        )
    spread = jax.tree.broadcast(value, params)
    for (path, leaf), entry in zip(jax.tree.leaves_with_path(params), jax.tree.leaves(spread), strict=True):
        if callable(entry):
            raise TypeError(
                f"{name} holds a function for params{jax.tree_util.keystr(path)}. Only a whole gain can be a "
                "schedule, which may return a pytree."
            )
        shape, wanted = jnp.shape(entry), jnp.shape(leaf)
        if len(shape) > len(wanted) or any(a not in (1, b) for a, b in zip(shape[::-1], wanted[::-1], strict=False)):
            hint = " Wrap a matrix gain in MatrixGain." if len(shape) == 2 and name in ("k1", "k2") else ""
            raise ValueError(
                f"{name} has shape {shape}, which does not fit params{jax.tree_util.keystr(path)} "
                f"of shape {wanted}.{hint}"
            )
    return spread


def _is_prefix(outer: Any, whole: Any) -> bool:
    """Is the tree structure `outer` that of `whole`, with leaves in place of some subtrees?"""
    if outer.node_data() is None:
        return True
    same_node = outer.node_data() == whole.node_data() and len(outer.children()) == len(whole.children())
    return same_node and all(map(_is_prefix, outer.children(), whole.children()))


def offset_from(setpoint: PyTree, params: PyTree) -> PyTree:
    """`params - setpoint`, in at least float32. A setpoint of None is the origin."""
    wide = widen(params)
    if setpoint is None:
        return wide
    return jax.tree.map(lambda x, s: x - jnp.asarray(s, x.dtype), wide, per_leaf("setpoint", setpoint, params))


def apply_gain(name: str, gain: Gain, vector: PyTree, *, squared: bool = False) -> PyTree:
    """K v, or K v² with the square taken element-wise, for a gain that is not a schedule."""
    if not isinstance(gain, MatrixGain):
        scaled = jax.tree.map(lambda k, v: jnp.asarray(k, v.dtype) * v, per_leaf(name, gain, vector), vector)
        # (k v) v, because k (v v) turns a zero gain into NaN once the square overflows.
        return jax.tree.map(jnp.multiply, scaled, vector) if squared else scaled
    flat = flatten(vector)
    matrix = jnp.asarray(gain.matrix, flat.dtype)
    if matrix.shape != (flat.size, flat.size):
        raise ValueError(
            f"{name} is a MatrixGain of shape {matrix.shape}, "
            f"but {flat.size} parameters need shape {(flat.size, flat.size)}."
        )
    return unflatten(jnp.matmul(matrix, flat * flat if squared else flat, precision="highest"), vector)
