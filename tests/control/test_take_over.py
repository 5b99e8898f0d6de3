"""`take_over` continues a run from whatever form its state was saved in, and refuses another optimiser's."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from stabilize_runs import train

from cgd_jax import Run, stabilize, take_over

X = {"key": jnp.array([1.0, 2.0]), "value": jnp.array([3.0]), "report": jnp.ones(())}
WRAPPERS = {
    "outermost": lambda tx: tx,
    "in a chain": lambda tx: optax.chain(optax.trace(0.5), tx),
    "in two wrappers": lambda tx: optax.apply_if_finite(optax.MultiSteps(tx, 2), 3),
}
FORMS = {
    "tree": lambda state: state,
    "dictionaries": lambda state: serialization.msgpack_restore(serialization.to_bytes(state)),
}


def distinct(state):
    """A state in which no two leaves are equal."""
    leaves, structure = jax.tree.flatten(state)
    return structure.unflatten(jnp.full_like(leaf, place + 1) for place, leaf in enumerate(leaves))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_plain_state_and_a_stabilized_one_carry_over(wrapper, form):
    base, wrap = optax.adam(0.1), WRAPPERS[wrapper]
    tx, plain = wrap(stabilize(base)), distinct(wrap(base).init(X))
    state = take_over(tx, FORMS[form](plain), X)
    again = take_over(tx, FORMS[form](state), X)
    assert jax.tree.structure(again) == jax.tree.structure(tx.init(X))
    is_ours = lambda node: hasattr(node, "limiter")
    unwrapped = jax.tree.map(lambda node: node.base_state if is_ours(node) else node, again, is_leaf=is_ours)
    jax.tree.map(np.testing.assert_array_equal, unwrapped, plain)


def test_a_flat_list_carries_over_and_accumulation_can_move_inside():
    base = optax.MultiSteps(optax.adam(0.1), 2)
    tx, plain = stabilize(base), distinct(base.init(X))
    outside = take_over(optax.MultiSteps(stabilize(optax.adam(0.1)), 2), plain, X)
    for saved in (jax.tree.leaves(plain), jax.tree.leaves(take_over(tx, plain, X)), outside):
        jax.tree.map(np.testing.assert_array_equal, take_over(tx, saved, X).base_state, plain)


@pytest.mark.parametrize("form", [lambda state: state, jax.tree.leaves], ids=["tree", "leaves"])
def test_another_optimisers_state_is_refused(form):
    tx = stabilize(optax.sgd(0.1, momentum=0.9))
    others = optax.rmsprop(0.1, momentum=0.9), optax.sgd(0.1), optax.sgd(lambda _: 0.1, momentum=0.9), optax.adam(0.1)
    states = [other.init(X) for other in (*others, stabilize(others[0]))] + [tx.init(X | {"key": jnp.ones(3)})]
    for state in states:
        with pytest.raises(ValueError, match="not this base's"):
            take_over(tx, form(state), X)
    with pytest.raises(TypeError, match="wrapped optimiser"):
        take_over(others[0], states[0], X)


@pytest.mark.parametrize("version", ["0.1.0", "0.2.0"])
def test_a_state_saved_by_a_release_carries_over(version):
    file = Path(__file__).parents[1] / f"data/stabilize_state_{version}.msgpack"
    saved = serialization.msgpack_restore(file.read_bytes())
    tx = stabilize(optax.chain(optax.clip_by_global_norm(10.0), optax.adam(100.0)))
    state = take_over(tx, saved["opt_state"], saved["params"])
    adam = saved["opt_state"]["base_state"]["1"]["0"]
    assert optax.tree.get(state, "count") == 5
    for moment in ("mu", "nu"):
        jax.tree.map(np.testing.assert_array_equal, optax.tree.get(state, moment), adam[moment])

    def leaves_in_saved_order(node):
        return (
            [leaf for child in node.values() for leaf in leaves_in_saved_order(child)] if type(node) is dict else [node]
        )

    flat = [leaf for leaf in leaves_in_saved_order(saved["opt_state"]) if leaf is not None]
    jax.tree.map(np.testing.assert_array_equal, take_over(tx, flat, saved["params"]), state)


@pytest.mark.full
def test_a_run_of_the_last_release_trains_on():
    saved = serialization.msgpack_restore(
        (Path(__file__).parents[1] / "data/stabilize_state_0.2.0.msgpack").read_bytes()
    )
    tx = stabilize(optax.chain(optax.clip_by_global_norm(10.0), optax.adam(100.0)))
    loss = lambda p: jnp.sum(jnp.array([1.0, 10.0, 100.0]) * (p["w"] - 2) ** 4) + (p["b"] + 1) ** 2
    state = take_over(tx, saved["opt_state"], saved["params"])
    end, _ = train(lambda _: Run(loss, saved["params"], tx, opt_state=state), [0], 60)
    assert loss(end) < 1e-3 < 0.05 < loss(saved["params"])


@pytest.mark.parametrize("restored", [False, True])
def test_an_nnx_optimizer_is_continued(restored):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    model, base = nnx.Linear(2, 3, rngs=nnx.Rngs(0)), optax.adam(0.1)
    old, new = (nnx.Optimizer(model, tx, wrt=nnx.Param) for tx in (base, stabilize(base)))
    old.update(model, nnx.state(model, nnx.Param))
    saved = nnx.to_pure_dict(nnx.state(old))["opt_state"] if restored else old.opt_state
    nnx.update(new.opt_state, nnx.state(take_over(new.tx, saved, nnx.state(model, nnx.Param))))
    assert new.opt_state.base_state[0].count[...] == 1
    jax.tree.map(np.testing.assert_array_equal, new.opt_state.base_state, old.opt_state)
