"""`take_over`: move a run in progress, or a saved one, into `stabilize`."""

import jax
import jax.numpy as jnp
import optax

from cgd_jax._core.jax_internals import is_traced
from cgd_jax.control.stabilizer import StabilizeState
from cgd_jax.run import PyTree

Name = tuple[str, ...]


def take_over(optimizer: optax.GradientTransformation, opt_state: PyTree, params: PyTree) -> optax.OptState:
    """The state with which `optimizer`, which is or holds `stabilize(base)`, continues a run in progress.

    `opt_state` is the state of the same optimiser without `stabilize`, or with any version of it. It may be an
    `nnx.Optimizer`'s, the nested dictionaries that a checkpoint library restores, or a flat list of leaves. Moments
    and the place in the schedule carry over, sharded as `optimizer.init` has them. `stabilize` itself starts afresh.

    Example:
        >>> import optax, cgd_jax
        >>> base = optax.adam(0.1)
        >>> _, run = cgd_jax.trajectory(cgd_jax.Run(lambda x: x**2, 1.0, base), steps=3)
        >>> print(optax.tree.get(cgd_jax.take_over(cgd_jax.stabilize(base), run.opt_state, run.params), "count"))
        3
    """
    fresh = optimizer.init(params)
    if not any(map(_is_stabilize, jax.tree.leaves(fresh, is_leaf=_is_stabilize))):
        raise TypeError("take_over needs the wrapped optimiser: call take_over(stabilize(base), opt_state, params).")
    names, wanted = _plain_names(fresh), _plain_leaves(fresh)
    is_flat = isinstance(opt_state, list) and jax.tree_util.all_leaves(opt_state)
    saved = _named(opt_state, list(wanted), params) if is_flat else _plain_leaves(opt_state)
    found, needed = ({name: jnp.shape(leaf) for name, leaf in leaves.items()} for leaves in (saved, wanted))
    if differences := found.items() ^ needed.items():
        raise ValueError(f"opt_state is not this base's: they differ at {'/'.join(min(differences)[0])}.")
    leaves, structure = jax.tree.flatten(fresh)
    pairs = zip(names, leaves, strict=True)
    return structure.unflatten(leaf if name is None else _placed(saved[name], leaf) for name, leaf in pairs)


def _is_stabilize(node: PyTree) -> bool:
    return isinstance(node, StabilizeState)


def _plain_leaves(state: PyTree) -> dict[Name, jax.Array]:
    pairs = zip(_plain_names(state), jax.tree.leaves(state), strict=True)
    return {name: leaf for name, leaf in pairs if name is not None}


def _plain_names(state: PyTree) -> list[Name | None]:
    """The name that each leaf would have without `stabilize`, or None if it is that wrapper's own.

    Checkpoint libraries turn attributes and positions into keys, and nnx adds "value", so only bare names count.
    """
    paths = [tuple(map(_bare, path)) for path, _ in jax.tree.leaves_with_path(state)]
    nodes = {path[: depth + 1] for path in paths for depth in range(len(path))}
    limiters = {node[:-1] for node in nodes if node[-1] in ("limiter", "governor")}  # the second is version 0.1.0's
    wrappers = {node for node in limiters if (*node, "report") in nodes}

    def plain(path: Name) -> Name | None:
        if any(path[:depth] in wrappers and key != "base_state" for depth, key in enumerate(path)):
            return None
        keys = [key for depth, key in enumerate(path) if path[:depth] not in wrappers]
        while keys[-1:] == ["value"]:
            keys.pop()
        return tuple(keys)

    return list(map(plain, paths))


def _bare(key: object) -> str:
    return jax.tree_util.keystr((key,), simple=True)


def _named(leaves: list[jax.Array], names: list[Name], params: PyTree) -> dict[Name, jax.Array]:
    """A flat list has the base's leaves first. Only those of a version of `stabilize` may follow."""
    rest = [jnp.shape(leaf) for leaf in leaves[len(names) :]]
    copy = [jnp.shape(leaf) for leaf in jax.tree.leaves(params)]
    openings = [*copy, *copy, ()], [(29,), *copy, *copy]  # the second is version 0.1.0's
    if rest and not any(rest[: len(shapes)] == shapes and len(rest) >= len(shapes) + 3 for shapes in openings):
        raise ValueError(f"opt_state is not this base's: it has {len(leaves)} leaves, and the base has {len(names)}.")
    return dict(zip(names, leaves, strict=False))


def _placed(saved: jax.Array, fresh: jax.Array) -> jax.Array:
    """`saved` on the devices of `fresh`. A counter is tied to none, or it could not join sharded arrays."""
    is_tied = isinstance(fresh, jax.Array) and not is_traced(fresh) and fresh.committed
    return jax.device_put(saved, fresh.sharding) if is_tied else jnp.asarray(saved)
